/** Who is looking, and what they may do. A page offers nothing else. */

import { el, render } from "../lib/dom.js";
import { address } from "../lib/requests.js";

const node = /** @type {HTMLElement} */ (document.getElementById("viewer"));

/**
 * Any change needs `is_admin`, and one to what all projects share needs `is_server_admin`.
 * @type {import("../api.d.ts").SignedIn}
 */
export const viewer = JSON.parse(node.dataset.viewer ?? "");

/** Acknowledge and mute. @param {{owner: string | null}} run */
export const mayTriage = (run) => viewer.is_admin || viewer.name === run.owner;

const isOnLoopback = /^(localhost|127\.[\d.]+|\[::1\])$/.test(location.hostname);

/** For an address that leaves this browser. It has no slash at its end. */
export const sharedRoot = (isOnLoopback && viewer.public_url) || address("./").href.slice(0, -1);

export function showViewer() {
  if (viewer.name === null) return;
  const leave = el(
    "button.quiet",
    { title: `Signed in as ${viewer.name} (${viewer.role})` },
    "Sign out",
  );
  render(node, el("form", { method: "post", action: "sign-out" }, leave));
}

/** Who is looking, and what they may do. A page offers nothing else. */

import { el, render } from "../lib/dom.js";

const node = /** @type {HTMLElement} */ (document.getElementById("viewer"));

/**
 * Any change needs `is_admin`, and one to what all projects share needs `is_server_admin`.
 * @type {import("../api.d.ts").SignedIn}
 */
export const viewer = JSON.parse(node.dataset.viewer ?? "");

/** Acknowledge and mute. @param {{owner: string | null}} run */
export const mayTriage = (run) => viewer.is_admin || viewer.name === run.owner;

export function showViewer() {
  if (viewer.name === null) return;
  const leave = el(
    "button.quiet",
    { title: `Signed in as ${viewer.name} (${viewer.role})` },
    "Sign out",
  );
  render(node, el("form", { method: "post", action: "sign-out" }, leave));
}

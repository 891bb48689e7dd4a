/** How long each restart took, from the fault to the next step. */

import { el, table } from "../lib/dom.js";
import { duration, moment } from "../lib/format.js";
import { findingPath } from "./badges.js";

const HEADINGS = ["Attempt", "Fault", "At", "Found after", "Restarted after", "Fault to next step"];

/** @param {import("../api.d.ts").RunDetail} page */
export function restartsView({ run, restarts, now }) {
  const isLive = run.state === "running" || run.state === "hung";
  const rows = restarts.map((restart) => {
    const after = (/** @type {number} */ at) => duration(Math.max(at - restart.fault_at, 0));
    const pending = isLive ? `No step yet, after ${after(now)}` : "No step followed";
    return [
      `${restart.attempt}`,
      el("a", { href: findingPath(run.id, restart.finding_id) }, restart.title),
      moment(restart.fault_at),
      after(restart.found_at),
      after(restart.started_at),
      el("strong", {}, restart.next_step_at === null ? pending : after(restart.next_step_at)),
    ];
  });
  return (
    rows.length > 0 &&
    el(
      "section.card",
      { id: "restarts" },
      el("h2", {}, "Latest restarts"),
      table("Restarts", HEADINGS, rows),
    )
  );
}

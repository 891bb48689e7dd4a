/** A run's name and facts, on its own page and on those of its findings. */

import { el, emptyState } from "../lib/dom.js";
import { ago, counted, duration, moment, sentence, words } from "../lib/format.js";
import { setTitle } from "../lib/page.js";
import { stateBadge, tag } from "./badges.js";
import { tagLinks } from "./housekeeping.js";
import { withTimes } from "./places.js";
import { viewer } from "./viewer.js";

/** @typedef {import("../api.d.ts").RunDetail} RunDetail */

/** @param {RunDetail} page */
export function titleRun({ run, verdict }) {
  const troubled = verdict.tone === "critical" || verdict.tone === "warning";
  const what = ["hung", "failed", "no_contact"].includes(run.state) ? run.state : verdict.tone;
  setTitle(run.name, troubled ? sentence(words(what)) : "");
}

/** @param {RunDetail} page @param {boolean} linked @param {...import("../lib/dom.js").Child} actions */
export function runHeader(
  { run, now, gpus, layout, lost_batches, failing_rules },
  linked,
  ...actions
) {
  const live = run.state === "running" || run.state === "hung";
  const used = gpus.filter((gpu) => gpu.used).length;
  const facts = [
    run.project,
    run.owner,
    run.world_size && counted(run.world_size, "rank"),
    layout && withTimes(layout.summary),
    used && counted(used, gpus.some((gpu) => gpu.simulated) ? "simulated GPU" : "GPU"),
    counted(run.steps, "step"),
    live
      ? `started ${ago(run.started_at, now)}`
      : `ran for ${duration(run.heard_at - run.started_at)}, until ${moment(run.heard_at)}`,
  ];
  const name = linked ? el("a", { href: `runs/${run.id}` }, run.name) : run.name;
  return el(
    "div.page-head",
    {},
    el(
      "div",
      {},
      el(
        "div.title",
        {},
        el("h1", {}, name),
        stateBadge(run.state),
        run.muted && tag("Muted"),
        tagLinks(run),
      ),
      el("p.muted", {}, facts.filter(Boolean).join(" · ")),
      run.note && el("p.run-note", { tabindex: 0 }, run.note),
      failing_rules.length > 0 &&
        el(
          "p.muted",
          { id: "failing-rules" },
          `Rules that raised an error on this run: ${failing_rules.join(", ")}. ` +
            "Stallwatch may miss what they look for.",
        ),
      lost_batches > 0 &&
        el(
          "p.muted",
          {},
          `The charts have a gap: ${counted(lost_batches, "report")} of about a second each did ` +
            "not arrive. A rank's spool overflowed, or could not be written.",
        ),
    ),
    el("div.actions", {}, ...actions),
  );
}

export function unknownRun() {
  setTitle("Unknown run");
  return [
    el("div.page-head", {}, el("h1", {}, "Unknown run")),
    emptyState(
      "No run with this id has reported yet",
      el(
        "p",
        {},
        "If its job is starting, it will appear here. Otherwise it may have been deleted.",
        viewer.projects && ` Your token shows only the runs of ${viewer.projects.join(", ")}.`,
      ),
      el("a", { href: "./" }, "See all runs"),
    ),
  ];
}

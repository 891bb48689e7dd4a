/** A run's name and facts, on its own page and on those of its findings. */

import { el, emptyState } from "../lib/dom.js";
import { ago, counted, duration, moment, sentence, words } from "../lib/format.js";
import { setTitle } from "../lib/page.js";
import { stateBadge, tag } from "./badges.js";
import { tagLinks } from "./housekeeping.js";
import { withTimes } from "./places.js";
import { viewer } from "./viewer.js";

/** @typedef {import("../api.d.ts").RunDetail} RunDetail */

/** Of several attempts, a page is about the one that it shows. @param {RunDetail} page */
export const shownPart = ({ run, attempt, attempts }) => (attempt && attempts > 1 ? attempt : run);

/** @param {RunDetail} page */
export function titleRun(page) {
  const [{ run, verdict }, { state }] = [page, shownPart(page)];
  const troubled = verdict.tone === "critical" || verdict.tone === "warning";
  const what = ["hung", "failed", "no_contact"].includes(state) ? state : verdict.tone;
  setTitle(run.name, troubled ? sentence(words(what)) : "");
}

/** @param {RunDetail} page @param {boolean} linked @param {...import("../lib/dom.js").Child} actions */
export function runHeader(page, linked, ...actions) {
  const { run, now, gpus, layout, lost_batches, failing_rules, attempt, attempts } = page;
  const shown = shownPart(page);
  const live = shown.state === "running" || shown.state === "hung";
  const used = gpus.filter((gpu) => gpu.used).length;
  const facts = [
    run.project,
    run.owner,
    shown.world_size && counted(shown.world_size, "rank"),
    layout && withTimes(layout.summary),
    used && counted(used, gpus.some((gpu) => gpu.simulated) ? "simulated GPU" : "GPU"),
    counted(shown.steps, "step"),
    live
      ? `started ${ago(shown.started_at, now)}`
      : `ran for ${duration(shown.heard_at - shown.started_at)}, until ${moment(shown.heard_at)}`,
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
        stateBadge(shown.state, page.verdict),
        run.muted && tag("Muted"),
        tagLinks(run),
      ),
      el("p.muted", {}, facts.filter(Boolean).join(" · ")),
      attempt &&
        attempts > 1 &&
        el(
          "p.muted",
          { id: "whole-run" },
          `This is attempt ${attempt.number}. All ${attempts} attempts made ` +
            `${counted(run.steps, "step")} in ${duration(run.heard_at - run.started_at)}`,
          attempt.number < attempts - 1 ? `. The run's state now: ${words(run.state)}.` : ".",
        ),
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

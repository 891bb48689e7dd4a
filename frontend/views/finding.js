import { chartBoard } from "../charts/board.js";
import { lifetime } from "../charts/period.js";
import { earlierAttempt } from "../lib/attempt.js";
import { button, el, emptyState, render } from "../lib/dom.js";
import { keepFold } from "../lib/folds.js";
import { follow } from "../lib/live.js";
import { address } from "../lib/requests.js";
import { liveStacks } from "../parts/live-stacks.js";
import { runHeader, titleRun, unknownRun } from "../parts/run-header.js";
import { findingCard, otherFindings } from "../parts/verdict.js";
import { viewer } from "../parts/viewer.js";

const BEFORE_S = 300;
const AFTER_S = 60;

/** @param {HTMLElement} main @param {string} runId @param {string} findingId */
export function showFinding(main, runId, findingId) {
  const [top, bottom] = [el("div"), el("div")];
  const stacks = liveStacks();
  const board = chartBoard("The minutes before it");
  main.replaceChildren(top, stacks.node, bottom, board.node);

  /** @param {import("../api.d.ts").RunDetail} page */
  function show(page) {
    const finding = page.run && page.findings.find(({ id }) => id === findingId);
    board.node.hidden = !finding;
    render(bottom, page.run && otherFindings(page, findingId));
    if (!page.run) return render(top, unknownRun());
    titleRun(page);
    const live = page.run.state === "running" || page.run.state === "hung";
    const header = runHeader(
      page,
      true,
      live &&
        viewer.is_admin &&
        button("Show stacks now", () => stacks.ask(page), { "data-key": "stacks" }),
      el(
        "a.button",
        { href: address(`runs/${page.run.id}`, { attempt: earlierAttempt(page) }) },
        "Open the run",
      ),
    );
    if (!finding) return render(top, header, emptyState("This run has no such finding"));
    render(top, header, findingCard(page, finding, true));
    keepFold("details", "#verdict details.further", true);
    const [start, end] = lifetime(page);
    const until = Math.min(end, finding.opened_at + AFTER_S);
    const since = Math.max(start, Math.min(finding.opened_at, until) - BEFORE_S);
    board.update(page, since < until ? [since, until] : null);
  }
  follow(`api/ui/live/runs/${runId}`, { finding: findingId }, show);
}

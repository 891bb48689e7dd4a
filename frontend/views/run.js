import { chartBoard } from "../charts/board.js";
import { attemptQuery, chooseAttempt, confirmAttempt, earlierAttempt } from "../lib/attempt.js";
import { button, el, render, select } from "../lib/dom.js";
import { keepFold } from "../lib/folds.js";
import { followAddress } from "../lib/live.js";
import { address } from "../lib/requests.js";
import { leadingAlarms, rolesIn } from "../parts/evidence.js";
import { runHours } from "../parts/hours.js";
import { housekeepingButtons } from "../parts/housekeeping.js";
import { liveStacks } from "../parts/live-stacks.js";
import { outputView } from "../parts/output.js";
import { restartsView } from "../parts/restarts.js";
import { runHeader, titleRun, unknownRun } from "../parts/run-header.js";
import { traces } from "../parts/traces.js";
import { trainingFigures } from "../parts/training.js";
import { otherFindings, toggle, verdictCard } from "../parts/verdict.js";
import { mayTriage, viewer } from "../parts/viewer.js";
import { workersView } from "../parts/workers.js";

/** @typedef {import("../api.d.ts").RunDetail} RunDetail */

/** @param {RunDetail} page */
function attemptChoice(page) {
  const { attempts } = page;
  /** @type {[string, string][]} */
  const options = Array.from({ length: attempts }, (_, number) =>
    number === attempts - 1
      ? ["", `Attempt ${number} (latest)`]
      : [`${number}`, `Attempt ${number}`],
  );
  return select("Attempt", options, `${earlierAttempt(page) ?? ""}`, chooseAttempt);
}

/** @param {RunDetail} page */
function setup({ run, facts }) {
  const pairs = (/** @type {object | undefined} */ record, /** @type {string} */ between) =>
    Object.entries(record ?? {}).map((pair) => pair.join(between));
  const rows = [
    ["Run id", run.id],
    ["Command", facts?.command?.join(" ")],
    ["Directory", facts?.directory],
    ["Commit", facts?.git_commit],
    ["Versions", pairs(facts?.versions, " ").join(", ")],
    ["Variables", pairs(facts?.variables, "=").join("\n")],
  ].filter(([, value]) => value);
  const list = rows.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]);
  return el("details.card.setup", {}, el("summary", {}, "Setup"), el("dl", {}, list));
}

/** @param {HTMLElement} main @param {string} runId */
export function showRun(main, runId) {
  const [top, middle, bottom] = [el("div"), el("div"), el("div")];
  const stacks = liveStacks();
  const traced = traces(runId);
  const hours = runHours(runId);
  let isKnown = false;
  const board = chartBoard("Training");
  main.replaceChildren(top, stacks.node, traced.node, middle, board.node, hours.node, bottom);
  const output = outputView(runId);
  // Charts that load above it would push it out of sight.
  (output.isWanted ? middle : bottom).before(output.node);

  followAddress(`api/ui/live/runs/${runId}`, attemptQuery, (/** @type {RunDetail} */ page) => {
    const { run } = page;
    for (const part of [middle, board.node, hours.node, output.node, bottom]) part.hidden = !run;
    if (!run) return render(top, unknownRun());
    titleRun(page);
    if (!isKnown) traced.refresh();
    isKnown = true;
    const live = run.state === "running" || run.state === "hung";
    if (!live) traced.withdraw();
    const mayAsk = live && viewer.is_admin;
    const actions = [
      page.attempts > 1 && attemptChoice(page),
      mayAsk && button("Show stacks now", () => stacks.ask(page), { "data-key": "stacks" }),
      mayAsk &&
        button("Record a trace", () => traced.offer([...rolesIn(leadingAlarms(page)).suspects]), {
          "data-key": "trace",
        }),
      button("Output", () => output.node.scrollIntoView()),
      mayTriage(run) && toggle(`api/ui/runs/${run.id}/mute`, run.muted, "Mute run", "Unmute run"),
      el(
        "a.button",
        { href: address("compare", { a: run.id, attempt_a: earlierAttempt(page) }) },
        "Compare",
      ),
      el("a.button", { href: `api/v1/runs/${run.id}/steps.csv` }, "Export steps"),
      page.series.logged &&
        el("a.button", { href: `api/v1/runs/${run.id}/logged.csv` }, "Export logged values"),
      viewer.is_admin && housekeepingButtons(run),
    ];
    render(top, runHeader(page, false, actions), verdictCard(page), trainingFigures(page));
    render(
      middle,
      restartsView(page),
      el("div", {}, workersView(page)),
      otherFindings(page, page.verdict.finding_id),
    );
    render(bottom, setup(page));
    output.update(page);
    board.update(page);
    hours.update(run, page.now);
    keepFold("details", "#verdict details.further");
    keepFold("setup", "details.setup");
    confirmAttempt(page);
  });
}

import { phaseBars } from "../charts/phases.js";
import { twoLosses } from "../charts/two-losses.js";
import { el, emptyState, render, table } from "../lib/dom.js";
import { sentence, UNKNOWN } from "../lib/format.js";
import { pollAddress } from "../lib/live.js";
import { parameter, setTitle } from "../lib/page.js";
import { address } from "../lib/requests.js";
import { stateBadge } from "../parts/badges.js";
import { runPicker } from "../parts/run-picker.js";

/** @typedef {import("../api.d.ts").Comparison} Comparison */

const REFRESH_MS = 5000;

const choice = () =>
  Object.fromEntries(
    ["a", "b", "attempt_a", "attempt_b"].map((name) => [name, parameter(name) || null]),
  );

/** @param {string} title @param {string} note */
const sectionHead = (title, note) =>
  el("div.section-head", {}, el("h2", {}, title), el("span.muted", {}, note));

/** @param {string} label @param {string} heading @param {import("../api.d.ts").Measure[]} measures */
const measureTable = (label, heading, measures) =>
  table(
    label,
    [heading, "#A", "#B", "#Change"],
    measures.map(({ name, a, b, change }) => [name, a ?? UNKNOWN, b ?? UNKNOWN, change ?? UNKNOWN]),
  );

/** @param {Comparison} comparison */
function answer({ a, b, speed }) {
  const bases = [a, b].map(({ run, basis, attempt, attempts }, at) => [
    el("dt", {}, "AB"[at]),
    el(
      "dd",
      {},
      el(
        "a",
        { href: address(`runs/${run.id}`, attempt === attempts - 1 ? {} : { attempt }) },
        run.name,
      ),
      stateBadge(run.state),
      el("span.muted", {}, basis),
    ),
  ]);
  return el(
    `section.card.verdict.${speed.winner ? "info" : "neutral"}`,
    { id: "verdict" },
    el(
      "div.summary",
      {},
      el("h2", {}, speed.title),
      el("p", {}, speed.notes.join(" ")),
      el("dl.bases", {}, bases),
    ),
  );
}

/** @param {Comparison} comparison */
function whatDiffers({ differences, setup_note }) {
  const rows = differences.map(({ section, name, a, b }, at) => [
    differences[at - 1]?.section !== section && el("strong", {}, section),
    name,
    ...[a, b].map((value) => (value === null ? UNKNOWN : el("code", {}, value))),
  ]);
  return el(
    "section.card.flush.differences",
    { id: "differences" },
    sectionHead("What differs", rows.length ? "" : "nothing that was reported"),
    rows.length > 0 && table("Differences in the set-up", ["In", "What", "A", "B"], rows),
    el("p.muted", {}, setup_note),
  );
}

/** @param {Comparison} comparison */
function whereAStepGoes({ a, b, measures }) {
  const bars = [a, b]
    .map(({ run, phases }, at) => ({ name: `${"AB"[at]}: ${run.name}`, phases }))
    .filter(({ phases }) => Object.keys(phases).length);
  return [
    sectionHead("Where a step goes", "mean over ranks, of the steps named above"),
    bars.length > 0 && phaseBars(bars),
    measureTable("Speed of both runs", "Measure", measures),
  ];
}

/** @param {HTMLElement} main */
export function showCompare(main) {
  setTitle("Compare");
  const subtitle = el("p.muted", {}, "What changed, which run is faster, and how do they learn?");
  const head = el("div.page-head", {}, el("div", {}, el("h1", {}, "Compare"), subtitle));
  const pickers = [runPicker("a"), runPicker("b")];
  const [top, lossTable, steps, chart] = [el("div"), el("div"), el("section.card"), twoLosses()];
  const lossHead = sectionHead("Loss", "mean over ranks");
  const losses = el("section.card", { id: "loss" }, lossHead, chart.node, lossTable);
  const halves = el("div.halves", { hidden: true }, losses, steps);
  main.replaceChildren(head, el("div.halves", {}, ...pickers.map(({ node }) => node)), top, halves);

  /** @param {Comparison} comparison */
  function show(comparison) {
    const { a, b } = comparison;
    pickers[0].show(a);
    pickers[1].show(b);
    halves.hidden = false;
    render(top, answer(comparison), whatDiffers(comparison));
    render(steps, ...whereAStepGoes(comparison));
    render(
      lossTable,
      comparison.losses.length
        ? measureTable("Both losses", "Mean over", comparison.losses)
        : el("p.notice-empty", {}, "Neither run has reported a loss."),
    );
    chart.draw([a, b]);
  }

  /** @param {string} title @param {string} text */
  function showNothing(title, text) {
    halves.hidden = true;
    render(top, emptyState(title, text));
  }

  function query() {
    if (parameter("a") && parameter("b")) return choice();
    showNothing("Choose two runs", "For example, yesterday's run and today's.");
    return null;
  }

  pollAddress("api/ui/compare", {
    choice,
    query,
    everyMs: REFRESH_MS,
    onData: show,
    onNoData: (reason) => showNothing("These runs cannot be compared", sentence(reason)),
  });
}

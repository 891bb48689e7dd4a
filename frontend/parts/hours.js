/** Where the hours went: a bar, the parts in a list, and the card on a run's page. */

import { el, render, table } from "../lib/dom.js";
import { counted, number, numbered, UNKNOWN } from "../lib/format.js";
import { get } from "../lib/requests.js";

/** @typedef {import("../api.d.ts").Tally} Tally */
/** @typedef {{gpu_hours: Tally, cpu_rank_hours: Tally}} Hours */
/** @typedef {{tally: Tally, device: string}} Spent */

const REFRESH_MS = 3000;
const MAX_ATTEMPTS = 20;
/** The heading, and each part's key, name and meaning. @type {[string, string[][]][]} */
const GROUPS = [
  [
    "Used",
    [
      ["training", "Training", "forward, backward and the optimizer"],
      ["evaluation", "Evaluation", "passes without gradients"],
      ["communication", "Communication", "waiting for other ranks, with no straggler"],
      ["other", "Rest of the steps", "logging, copies, compiled or captured code"],
    ],
  ],
  [
    "Lost",
    [
      ["start_up", "Start-up", "until the first step is done"],
      ["restarts", "Restarts", "the same, after a failure or a stop"],
      ["repeated_steps", "Repeated steps", "done before, and not saved"],
      ["hangs", "Hangs", "no rank made progress"],
      ["stragglers", "Stragglers", "steps held up by a slow worker"],
      ["input", "Input", "waiting for batches"],
      ["checkpoints", "Checkpoints", "saving, and waiting for a save"],
    ],
  ],
  ["Neither", [["unknown", "Not known", "outside any measured step"]]],
];
const PARTS = GROUPS.flatMap(([, parts]) => parts);

/** GPUs first, and only what was used. @param {Hours} hours @returns {Spent[]} */
export const spentOf = ({ gpu_hours, cpu_rank_hours }) =>
  [
    { tally: gpu_hours, device: "GPU" },
    { tally: cpu_rank_hours, device: "rank" },
  ].filter(({ tally }) => tally.total > 0);

/** In the unit that suits the whole, so that its parts visibly add up. @param {Spent} spent */
function unitOf({ tally, device }) {
  if (tally.total >= 1) return { scale: 1, name: `${device}-hours` };
  const isShort = tally.total < 1 / 6;
  return { scale: isShort ? 3600 : 60, name: `${device}-${isShort ? "seconds" : "minutes"}` };
}

/** @param {number} value */
const amount = (value) => (value > 0 && value < 0.01 ? "<0.01" : number(+value.toFixed(2)));

/** @param {Spent} spent @param {number} hours */
export const inUnit = (spent, hours) =>
  `${amount(hours * unitOf(spent).scale)} ${unitOf(spent).name}`;

/** @param {number} hours @param {Tally} tally */
export function percent(hours, { total }) {
  const share = (100 * hours) / total;
  return share > 0 && share < 0.5 ? "<1%" : `${Math.round(share)}%`;
}

/** @param {Tally} tally */
export function largestLoss({ parts }) {
  const [key, name] = GROUPS[1][1].reduce((a, b) => (parts[b[0]] > parts[a[0]] ? b : a));
  return parts[key] > 0 ? name : UNKNOWN;
}

/** @param {Tally} tally */
export function hoursBar(tally) {
  const present = PARTS.filter(([key]) => tally.parts[key] > 0);
  const said = (/** @type {string[]} */ [key, name]) =>
    `${name} ${percent(tally.parts[key], tally)}`;
  const pieces = present.map((part) => {
    const width = ((100 * tally.parts[part[0]]) / tally.total).toFixed(2);
    return el("span.slice", { "data-part": part[0], style: `width: ${width}%`, title: said(part) });
  });
  return el("div.track", { role: "img", "aria-label": present.map(said).join(", ") }, pieces);
}

/** @param {Spent} spent */
export function breakdown(spent) {
  const { tally, device } = spent;
  const { scale, name: unit } = unitOf(spent);
  const row = (/** @type {string[]} */ [key, name, meaning]) =>
    el(
      `li${tally.parts[key] > 0 ? "" : ".muted"}`,
      {},
      el("i.slice", { "data-part": key }),
      el("span", {}, name, " ", el("span.muted.meaning", {}, meaning)),
      el("span.amount", {}, amount(tally.parts[key] * scale)),
      el("span.amount.muted", {}, percent(tally.parts[key], tally)),
    );
  const [used, lost, neither] = GROUPS.map(([heading, parts]) => [
    el("p.group", {}, el("strong", {}, heading), el("span.muted", {}, unit)),
    el("ul", {}, parts.map(row)),
  ]);
  return el(
    "div.breakdown",
    {},
    el(
      "p.whole",
      {},
      el("strong", {}, inUnit(spent, tally.total)),
      device === "rank" && " without GPUs",
      `: ${percent(tally.parts.training, tally)} training, ${percent(tally.lost, tally)} lost`,
    ),
    hoursBar(tally),
    el("div.parts", {}, el("div", {}, used, neither), el("div", {}, lost)),
  );
}

/** @param {import("../api.d.ts").RunHours} hours */
function attemptsOf({ attempts }) {
  if (attempts.length < 2) return null;
  const unsure = attempts.filter((one) => one.repeated_steps === null).map((one) => one.attempt);
  const rows = attempts
    .slice(-MAX_ATTEMPTS)
    .flatMap((one) =>
      spentOf(one).map((spent) => [
        `Attempt ${one.attempt}`,
        inUnit(spent, spent.tally.total),
        one.resumed_from_step === null ? UNKNOWN : number(one.resumed_from_step),
        one.repeated_steps === null ? "not known" : number(one.repeated_steps),
        hoursBar(spent.tally),
      ]),
    );
  const headings = ["Attempt", "#Time", "#Resumed from step", "#Repeated steps", "Where it went"];
  return [
    table("Hours by attempt", headings, rows),
    attempts.length > MAX_ATTEMPTS && el("p.muted", {}, `The last ${MAX_ATTEMPTS} are listed.`),
    unsure.length > 0 &&
      el(
        "p.muted",
        {},
        `Stallwatch saw no restored step count in ${numbered("attempt", unsure)}, `,
        "so any steps that were repeated there count as new ones.",
      ),
  ];
}

/** Call `update` with each push: it asks again less often once the run is quiet. @param {string} runId */
export function runHours(runId) {
  const node = el("section.hours", { id: "hours" });
  let askedAt = -Infinity;
  /** @param {import("../api.d.ts").Run} run @param {number} now */
  async function update(run, now) {
    const isQuiet = now - run.heard_at > 120;
    if (performance.now() - askedAt < REFRESH_MS * (isQuiet ? 20 : 1)) return;
    askedAt = Infinity; // one request at a time, however long it is retried
    /** @type {import("../api.d.ts").RunHours | null} */
    const hours = await get(`api/v1/runs/${runId}/hours`).catch(() => null);
    askedAt = performance.now();
    if (!hours || !spentOf(hours).length) return;
    const count = hours.attempts.length;
    const project = `hours?${new URLSearchParams({ project: run.project })}`;
    render(
      node,
      el(
        "div.section-head",
        {},
        el("h2", {}, "Where the hours went"),
        count > 1 && el("span.muted", {}, `all ${counted(count, "attempt")}`),
        el("a.last", { href: project }, "The project's hours"),
      ),
      el("div.card", {}, spentOf(hours).map(breakdown), attemptsOf(hours)),
    );
  }
  return { node, update };
}

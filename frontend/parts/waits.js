/** Who waits for whom, as boxes and arrows. Arrows are placed in percent, so nothing is measured. */

import { el } from "../lib/dom.js";
import { counted, ranks, sentence } from "../lib/format.js";
import { sharedPlace, unbroken } from "./places.js";
import { framePlace, isUsers, workingThreads } from "./stacks.js";
import { rowsOf } from "./wait-graph.js";

/** @typedef {import("../api.d.ts").RunFinding} Finding */
/** @typedef {import("./wait-graph.js").Wait} Wait */
/** @typedef {import("./wait-graph.js").Box} Box */

const WORLD_GROUP = "0";
const MAX_NAME_CHARS = 26;
const HEIGHT = 30; // of the strip of arrows between two rows
const HEAD = 8;
const LANDING = 0.88; // where across its column an arrow of a circle comes down on a box

/** @param {Finding} finding */
const suspectsOf = (finding) => new Set(finding.suspects.flatMap(({ rank }) => rank ?? []));

/** @param {Finding} finding */
export const isPast = (finding) =>
  finding.kind === "crash" || finding.state !== "open" || !!finding.closed_as;

/** @param {Finding} finding @returns {Wait[]} */
export function waitsOf(finding) {
  const { waits = [], sides = [], waiting_ranks = [] } = finding.evidence;
  if (sides.length > 1 && waits.every((wait) => !wait.for_ranks?.length)) {
    // Nobody is missing from a mismatch: each side waits for the others.
    return sides.map((side) => ({
      ranks: side.ranks,
      for_ranks: sides.flatMap((other) => (other === side ? [] : other.ranks)),
      operation: side.operation,
    }));
  }
  if (waits.length) return waits;
  const suspects = suspectsOf(finding);
  const waiting = waiting_ranks.filter((rank) => !suspects.has(rank));
  return waiting.length ? [{ ranks: waiting, for_ranks: [...suspects] }] : [];
}

/** Megatron describes its groups in capitals. @param {Wait} wait */
function groupOf({ group, group_description: words }) {
  if (!words) return group && group !== WORLD_GROUP ? `group ${group}` : "";
  return words === words.toUpperCase() ? words.toLowerCase().replaceAll("_", " ") : words;
}

/** @param {Finding} finding @param {Wait} wait */
export function waitInWords(finding, wait) {
  const { ranks: members, for_ranks: needed = [], operation, indirectly } = wait;
  const mutual = members.length > 1 && `${needed}` === `${members}`;
  return [
    sentence(ranks(members)),
    isPast(finding) ? "waited" : `wait${members.length === 1 ? "s" : ""}`,
    operation && `in ${operation}`,
    groupOf(wait) && `(${groupOf(wait)})`,
    needed.length > 0 && `for ${mutual ? "each other" : ranks(needed)}`,
    indirectly && "or for ranks that wait in turn",
  ]
    .filter(Boolean)
    .join(" ");
}

/** The user's line that all of these ranks are at, if there is one. @param {Finding} finding @param {number[]} members */
function sharedLine(finding, members) {
  const wanted = new Set(members);
  const side = finding.evidence.sides?.find((each) => `${each.ranks}` === `${members}`);
  if (side?.location) return side.location;
  if (finding.location && finding.suspects[0]?.rank === members[0] && members.length === 1) {
    return finding.location;
  }
  const groups = (finding.evidence.stacks ?? []).filter((g) => g.ranks.some((r) => wanted.has(r)));
  const lines = groups.map(({ threads }) =>
    workingThreads(threads)
      .flatMap((thread) => thread.frames?.findLast(isUsers) ?? [])
      .at(0),
  );
  const same = lines.every(
    (line) => line?.file === lines[0]?.file && line?.line === lines[0]?.line,
  );
  const seen = new Set(groups.flatMap((group) => group.ranks));
  return same && members.every((rank) => seen.has(rank)) ? lines[0] : undefined;
}

/** @param {Finding} finding @param {import("./places.js").Layout} layout @param {Box} box */
function party(finding, layout, { ranks: members, wait, inCircle }) {
  const suspects = suspectsOf(finding);
  const among = members.filter((rank) => suspects.has(rank));
  const blamed = among.length === members.length;
  const [name, count] = [sentence(ranks(members)), counted(members.length, "rank")];
  const [line, where] = [sharedLine(finding, members), sharedPlace(layout, members)];
  const listed = name.length <= MAX_NAME_CHARS;
  return el(
    `div.party${blamed ? ".suspect" : ""}${wait ? "" : ".root"}${inCircle ? ".circling" : ""}`,
    { title: name },
    el("strong", {}, listed ? name : count),
    listed && members.length > 3 && el("span.tag", {}, count),
    among.length > 0 && el("span.tag.blamed", {}, blamed ? "Suspect" : `Suspect: ${ranks(among)}`),
    where && el("span.where", {}, unbroken(where)),
    !wait && !among.length && el("small", {}, "not seen to wait"),
    line && framePlace(line),
  );
}

/** @param {string} x @param {string} y of its tip @param {number} turn from pointing up */
const head = (x, y, turn) =>
  el("svg", { x, y }, el("path.head", { d: `M0 0l5 ${HEAD}h-10z`, transform: `rotate(${turn})` }));

/** On the tail of its arrows. @param {Finding} finding @param {Box} box */
function operation(finding, { wait, needs, inCircle }) {
  if (!wait) return el("div");
  const words = el(
    "span.operation",
    {},
    wait.operation ? el("code", {}, wait.operation) : isPast(finding) ? "waited" : "waiting",
    groupOf(wait) && el("small", {}, groupOf(wait)),
    wait.indirectly && el("small", {}, "directly or through others"),
    !needs.length && el("small", {}, "for no known rank"),
  );
  const x = `${100 * LANDING}%`;
  const landing = [el("line.shaft", { x1: x, x2: x, y2: "90%" }), head(x, "100%", 180)];
  return el(
    `div.tail${needs.length ? "" : ".loose"}`,
    {},
    words,
    inCircle && el("svg.arrows.around.landing", {}, landing),
  );
}

/** @param {Box[]} row @param {Box} box */
const middleOf = (row, box) => (100 * (row.indexOf(box) + 0.5)) / row.length;

/** @param {string} kind @param {string[]} paths whose x is in percent @param {HTMLElement[]} heads */
function strip(kind, paths, heads = []) {
  const stretched = { viewBox: `0 0 100 ${HEIGHT}`, preserveAspectRatio: "none" };
  const shafts = paths.map((d) => el("path.shaft", { d }));
  return el(`svg.arrows.${kind}`, { height: HEIGHT }, el("svg", stretched, shafts), heads);
}

/** @param {Box[]} row @param {Box[]} above */
function arrowsUp(row, above) {
  const bend = (HEIGHT + HEAD) / 2;
  const paths = row.flatMap((box) =>
    box.needs.map((needed) => {
      const [from, to] = [middleOf(row, box), middleOf(above, needed)];
      return `M${from} ${HEIGHT}C${from} ${bend} ${to} ${bend} ${to} ${HEAD}`;
    }),
  );
  const needed = above.filter((box) => row.some(({ needs }) => needs.includes(box)));
  return strip(
    "up",
    paths,
    needed.map((box) => head(`${middleOf(above, box)}%`, "0", 0)),
  );
}

/** Each arcs from a box's operation to where it comes down on another box, or on its own. @param {Box[]} row */
function arrowsAround(row) {
  const paths = row.flatMap((box) =>
    box.needs.map((needed) => {
      const [from, to] = [middleOf(row, box), (100 * (row.indexOf(needed) + LANDING)) / row.length];
      // Those that run to the right pass over those that run to the left.
      const top = to > from ? -6 : 10;
      return `M${from} ${HEIGHT}C${from} ${top} ${to} ${top} ${to} ${HEIGHT}`;
    }),
  );
  return strip("around", paths);
}

/** @param {Finding} finding @param {import("./places.js").Layout} layout */
export function waitGraph(finding, layout) {
  const waits = waitsOf(finding);
  if (!waits.length) return null;
  const rows = rowsOf(waits, suspectsOf(finding));
  const circling = rows[0].filter((box) => box.inCircle).flatMap((box) => box.ranks);
  const drawn = rows.map((row, at) => [
    at > 0 ? arrowsUp(row, rows[at - 1]) : circling.length > 0 && arrowsAround(row),
    el(
      `div.abreast${at === 0 && circling.length ? ".circle" : ""}`,
      {},
      row.map((box) => [operation(finding, box), party(finding, layout, box)]),
    ),
  ]);
  const said = rows.flat().flatMap(({ ranks: members, wait }) => {
    const where = sharedPlace(layout, members);
    if (wait) return waitInWords(finding, wait);
    return `At the end of the chain: ${ranks(members)}${where && ` (${where})`}`;
  });
  const widest = Math.max(...rows.map((row) => row.length));
  return [
    circling.length > 0 &&
      el(
        "p.deadlock",
        {},
        `A circle: ${ranks(circling)} wait${isPast(finding) ? "ed" : ""} for each other`,
      ),
    el(
      "div.scrolls.waits",
      { tabindex: 0, role: "group", "aria-label": "Graph of the waits" },
      el("div.graph", { "aria-hidden": "true", style: `--abreast: ${widest}` }, drawn),
      el(
        "ul.unseen",
        {},
        said.map((words) => el("li", {}, words)),
      ),
    ),
  ];
}

/** A tile for each worker. In a large job, tiles for those that matter. A map shows all of them. */

import { el } from "../lib/dom.js";
import { counted, duration, number, numbered, sentence, words } from "../lib/format.js";
import { simulatedTag } from "./badges.js";
import { leadingAlarms, rolesIn } from "./evidence.js";
import { grouped, layoutTables, whoArePeers } from "./layout-map.js";
import { placeOf, unbroken, withTimes } from "./places.js";

/** @typedef {import("../api.d.ts").Worker} Worker */
/** @typedef {import("../api.d.ts").RunDetail} RunDetail */

const MAX_TILES = 16;
const MAX_NOTABLE_TILES = 6;
const MAX_NUMBERED = 64;
const MAX_CELLS = 1024; // of single workers; a larger job gets one for each host
const LONG_PHASE_S = 3; // a shorter stay is only where the last glance happened to fall
const ACTIVITIES = new Map([
  ["other", "Between phases"],
  ["graph", "In a CUDA graph"],
  ["wait", "Waiting"],
  ["data", "Loading data"],
  ["joining", "Joining"],
]);
const ROLES = ["suspect", "failed", "absent", "silent", "waiting", "working", "ended"];

/** @param {RunDetail} page @returns {(worker: Worker) => string} */
function roleFinder(page) {
  const alarms = leadingAlarms(page);
  const { waiting } = rolesIn(alarms);
  const named = new Set(alarms.flatMap((f) => f.suspects.map((s) => `${s.rank}/${s.replica}`)));
  return ({ rank, replica, condition, heard_at, phase, phase_s }) => {
    if (named.has(`${rank}/${replica}`) || named.has(`${rank}/null`)) return "suspect";
    if (condition === "absent" || condition === "failed") return condition;
    if (condition === "finished" || condition === "stopped") return "ended";
    const isUnheard = page.now - (heard_at ?? 0) > page.silent_after_s;
    if (condition === "suspended" || isUnheard) return "silent";
    return waiting.has(rank) || (phase === "wait" && phase_s >= LONG_PHASE_S)
      ? "waiting"
      : "working";
  };
}

/** @param {Worker} worker */
const nameOf = ({ rank, replica }) =>
  replica === null ? `Rank ${rank}` : `${rank ? `Rank ${rank}, replica` : "Replica"} ${replica}`;

/** @param {Worker} worker */
const whereIs = ({ host, gpus }) =>
  [gpus.length && numbered("GPU", gpus), host].filter(Boolean).join(" · ");

/** @param {Worker} worker */
function activity({ condition, phase, phase_s }) {
  if (condition) return condition === "absent" ? "Has not reported" : sentence(condition);
  const doing = ACTIVITIES.get(phase ?? "") ?? `In ${phase}`;
  return phase_s >= LONG_PHASE_S ? `${doing} for ${duration(phase_s)}` : doing;
}

/** @param {Worker} worker @param {string} role @param {RunDetail} page */
function tile(worker, role, { now, layout }) {
  const place = placeOf(layout, worker.rank)?.name;
  const { step, heard_at } = worker;
  const flag = !["working", "ended", "failed"].includes(role) && sentence(role);
  return el(
    `li.tile.${role}`,
    {},
    el(
      "p.who",
      {},
      el("i.swatch", { style: `background: var(--worker-${(worker.replica ?? worker.rank) % 8})` }),
      el("strong", {}, nameOf(worker)),
      flag && el(`span.tag${role === "suspect" ? ".blamed" : ""}`, {}, flag),
    ),
    el("p.doing", {}, activity(worker)),
    place && el("p.muted.where", {}, unbroken(place)),
    el("p.muted", { title: whereIs(worker) }, whereIs(worker)),
    heard_at &&
      el("p.muted", {}, `${counted(step ?? 0, "step")} · ${duration(now - heard_at)} ago`),
  );
}

/** @typedef {{worker: Worker, role: string}[]} Cast */

/** @param {Cast} all */
const rolesOf = (all) =>
  ROLES.map((role) => ({ role, count: all.filter((w) => w.role === role).length })).filter(
    ({ count }) => count,
  );

/** @param {{role: string, count: number}} each */
const tally = ({ role, count }) => `${number(count)} ${words(role)}`;

/** @param {Cast} all @param {RunDetail["layout"]} layout */
function workerCells(all, layout) {
  const isNumbered = layout && all.length <= MAX_NUMBERED;
  const cells = all.map(({ worker, role }) => {
    const title = [nameOf(worker), placeOf(layout, worker.rank)?.name, whereIs(worker), role];
    const [cell, about] = [`i.cell.${role}`, { title: title.filter(Boolean).join(" · ") }];
    const node = isNumbered ? el("span", about, el(cell), worker.rank) : el(cell, about);
    return { rank: worker.rank, node };
  });
  return {
    kind: `${all.length > 256 ? ".dense" : isNumbered ? ".numbered" : ""}${layout ? ".by-place" : ""}`,
    nodes: layout ? layoutTables(layout, cells) : cells.map(({ node }) => node),
  };
}

/** Each looks like its most troubled worker. @param {Cast} all */
function hostCells(all) {
  const hosts = grouped(all, ({ worker }) => worker.host ?? "No known host");
  const nodes = [...hosts].map(([host, own]) => {
    const roles = rolesOf(own);
    return el(`i.cell.${roles[0].role}`, { title: `${host} · ${roles.map(tally).join(", ")}` });
  });
  return { kind: hosts.size > 256 ? ".dense" : "", nodes };
}

/** @param {Cast} all @param {RunDetail["layout"]} layout */
function map(all, layout) {
  const present = rolesOf(all);
  const isByHost = all.length > MAX_CELLS;
  const { kind, nodes } = isByHost ? hostCells(all) : workerCells(all, layout);
  return [
    layout &&
      el(
        "div.section-head",
        {},
        el("h3", {}, withTimes(layout.summary)),
        el("span.muted", {}, whoArePeers(layout)),
      ),
    el(
      `div.map${kind}`,
      { role: "img", "aria-label": `Every worker: ${present.map(tally).join(", ")}` },
      nodes,
    ),
    el(
      "p.legend",
      {},
      present.map((each) => el("span", {}, el(`i.cell.${each.role}`), tally(each))),
      isByHost && el("span.muted", {}, "Each cell is a host, and shows its most troubled worker."),
    ),
  ];
}

/** @param {RunDetail} page */
export function workersView(page) {
  if (!page.workers.length) return null;
  const roleOf = roleFinder(page);
  const all = page.workers.map((worker) => ({ worker, role: roleOf(worker) }));
  const many = all.length > MAX_TILES;
  const tiled = many
    ? all
        .toSorted((a, b) => ROLES.indexOf(a.role) - ROLES.indexOf(b.role))
        .slice(0, MAX_NOTABLE_TILES)
    : all;
  const tiles = tiled.map(({ worker, role }) => tile(worker, role, page));
  return el(
    "section",
    { id: "workers" },
    el(
      "div.section-head",
      {},
      el("h2", {}, "Workers"),
      many && el("span.muted", {}, `${tiled.length} of ${number(all.length)}, troubled ones first`),
      page.gpus.some((gpu) => gpu.simulated) && [el("span.muted", {}, "GPUs:"), simulatedTag()],
    ),
    el("ul.tiles", {}, tiles),
    (many || page.layout) && el("div.card", { id: page.layout && "layout" }, map(all, page.layout)),
  );
}

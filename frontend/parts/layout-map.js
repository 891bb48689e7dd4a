/** Every worker by its place: a table for each role, along that role's first two axes. */

import { el } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { AXES, indicesIn, nounOf, placeOf } from "./places.js";

/** @typedef {import("./places.js").Place} Place */
/** @typedef {{rank: number, node: HTMLElement}} Cell */

const MAX_ROWS = 32;
const MAX_COLUMNS = 16;
const FEW_COLUMNS = 4; // on a phone, more leave no room for the ranks' numbers
const MAX_ROLES = 8;
const CELLS_ACROSS = 96;

/** @template T, K @param {T[]} items @param {(item: T) => K} keyOf */
export function grouped(items, keyOf) {
  /** @type {Map<K, T[]>} */
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.get(key)?.push(item)) groups.set(key, [item]);
  }
  return groups;
}

/** In lines of equal length. @param {Cell[]} cells @param {number} columns of its table */
function box(cells = [], columns = 1) {
  const lines = Math.ceil(cells.length / Math.floor(CELLS_ACROSS / columns)) || 1;
  const style = `--across: ${Math.ceil(cells.length / lines)}`;
  return el(
    "div.cells",
    { style },
    cells.map(({ node }) => node),
  );
}

/** @param {string} name @param {(Cell & {place?: Place})[]} cells */
function roleTable(name, cells) {
  const places = [...new Set(cells.flatMap(({ place }) => place ?? []))];
  const fits = (/** @type {import("./places.js").Axis} */ axis, /** @type {number} */ most) =>
    places.length > 0 &&
    places.every((place) => place[axis] !== null) &&
    indicesIn(places, axis).length <= most;
  const down = AXES.find((axis) => fits(axis, MAX_ROWS));
  const across = AXES.find((axis) => axis !== down && fits(axis, MAX_COLUMNS));
  const title = name && el("strong", {}, name);
  if (!down) return el("div.role", {}, title, box(cells));
  const columns = across ? indicesIn(places, across) : [undefined];
  const at = grouped(cells, ({ place }) => `${place?.[down]} ${across && place?.[across]}`);
  const rows = indicesIn(places, down).flatMap((row) => [
    el("span.side", {}, `${sentence(nounOf(down))} ${row}`),
    columns.map((column) => box(at.get(`${row} ${column}`), columns.length)),
  ]);
  const head = across && [
    el("span.side", {}, sentence(nounOf(across))),
    columns.map((column) => el("span", {}, column)),
  ];
  const grid = el(
    `div.places${columns.length > FEW_COLUMNS ? ".crowded" : ""}`,
    { style: `--columns: ${columns.length}` },
    head,
    rows,
  );
  return el("div.role", {}, title, grid);
}

/** @param {import("../api.d.ts").JobLayout} layout @param {Cell[]} cells */
export function layoutTables(layout, cells) {
  const roles = [...new Set(layout.places.map(({ role }) => role))].slice(0, MAX_ROLES);
  const placed = cells.map((cell) => ({ ...cell, place: placeOf(layout, cell.rank) }));
  const byRole = grouped(placed, ({ place }) => (place ? roles.indexOf(place.role) : -2));
  const [others, unknown] = [byRole.get(-1), byRole.get(-2)];
  return [
    ...roles.map((role, at) => roleTable(role ?? "", byRole.get(at) ?? [])),
    others && el("div.role", {}, el("strong", {}, "Other roles"), box(others)),
    unknown && el("div.role", {}, el("strong", {}, "No known place"), box(unknown)),
  ];
}

/** @param {import("../api.d.ts").JobLayout} layout */
export function whoArePeers({ places }) {
  const [roles, stages] = [new Set(places.map(({ role }) => role)), indicesIn(places, "stage")];
  const sets = new Set(places.map(({ role, stage }) => `${stage} ${role}`));
  if (sets.size === places.flatMap(({ ranks }) => ranks).length) {
    return "No two ranks do the same work.";
  }
  const shared = [roles.size > 1 && "role", stages.length > 1 && "stage"].filter(Boolean);
  const who = shared.length ? `The ranks of one ${shared.join(" and ")}` : "All ranks";
  return `${who} are peers: they do the same work.`;
}

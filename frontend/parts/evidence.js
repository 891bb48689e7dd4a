/** A finding's evidence. Keys that this file does not know are shown too, by their names. */

import { el, table } from "../lib/dom.js";
import {
  label,
  memory,
  number,
  quantity,
  ranks,
  sentence,
  UNKNOWN,
  workerName,
} from "../lib/format.js";
import { flameGraphs } from "./flames.js";
import { errorText, framePlace, stackGroups, traceback } from "./stacks.js";
import { isPast, waitGraph } from "./waits.js";

/** @typedef {import("../api.d.ts").RunFinding} Finding */

const IN_CLOSING = ["stalled_s", "ended_by", "ended_with_attempt"];
const IN_LINES = ["lines", "unattributed_mib"];
const DRAWN = ["waits", "waiting_ranks", "sides", "counts", "stacks", "error", "profiles"];
const MAX_FIGURE_CHARS = 32;

/** @param {Finding[]} findings */
export function rolesIn(findings) {
  const suspects = new Set(findings.flatMap((f) => f.suspects.flatMap(({ rank }) => rank ?? [])));
  const waiting = findings.flatMap(({ evidence }) => [
    ...(evidence.waiting_ranks ?? []),
    ...(evidence.waits ?? []).flatMap((wait) => wait.ranks),
  ]);
  return { suspects, waiting: new Set(waiting.filter((rank) => !suspects.has(rank))) };
}

/**
 * The alarms whose suspects are marked on tiles and charts. A hang or a crash outranks the rest:
 * an earlier straggler may be merely waiting now.
 * @param {import("../api.d.ts").RunDetail} page
 */
export function leadingAlarms({ findings }) {
  const standing = findings.filter((f) => f.current);
  const worst = standing.some((f) => f.severity === "critical") ? "critical" : "warning";
  return standing.filter((finding) => finding.severity === worst);
}

/**
 * A row for each set of ranks. Cells that differ from those of the largest innocent set are marked.
 * @param {Finding} finding @param {string} title @param {Record<string, any>[] | undefined} rows
 * @param {Record<string, string>} headings by key
 */
function comparison(finding, title, rows, headings) {
  if (!rows?.length) return null;
  const { suspects } = rolesIn([finding]);
  const blamed = (/** @type {any} */ row) => row.ranks.some(suspects.has, suspects);
  const [usual] = rows.toSorted((a, b) => blamed(a) - blamed(b) || b.ranks.length - a.ranks.length);
  const keys = Object.keys(headings).filter((key) => rows.some((row) => row[key] != null));
  /** @param {Record<string, any>} row @param {string} key */
  function cell(row, key) {
    const value = row[key];
    if (value == null) return UNKNOWN;
    if (key === "location") return call(value);
    const shown = typeof value === "string" ? el("code", {}, value) : number(value);
    if (value === usual[key] || usual[key] == null) return shown;
    const gap = key !== "elements" && typeof value === "number" && value - usual[key];
    const note = gap ? ` (${gap > 0 ? "+" : "−"}${number(Math.abs(gap))})` : " ≠";
    return el("mark", { title: `Differs from ${ranks(usual.ranks)}` }, shown, note);
  }
  const cells = rows.map((row) => [
    [sentence(ranks(row.ranks)), blamed(row) && el("span.tag.blamed", {}, "Suspect")],
    ...keys.map((key) => cell(row, key)),
  ]);
  return part(title, table(title, ["Who", ...keys.map((key) => headings[key])], cells));
}

/** @param {import("../api.d.ts").Frame} frame */
const call = (frame) =>
  el("div.call", {}, framePlace(frame), frame.source && el("code", {}, frame.source));

/** The lines that allocated a GPU's memory. @param {Finding} finding */
function allocations({ kind, evidence: { lines, unattributed_mib } }) {
  if (!lines?.length) return null;
  const title = kind === "crash" ? "Lines that hold the most" : "Lines whose memory grows";
  const grows = lines.some((line) => line.growth_mib_per_min);
  /** @param {import("../lib/dom.js").Child} what @param {number} mib @param {number} [rate] */
  const row = (what, mib, rate) =>
    [what, memory(mib), quantity("growth_mib_per_min", rate)].slice(0, grows ? 3 : 2);
  const rows = lines.map((l) => row(call(l.location), l.held_mib, l.growth_mib_per_min));
  if (unattributed_mib) {
    const why = "Unattributed: not recorded, or from backward";
    rows.push(row(el("span.muted", {}, why), unattributed_mib));
  }
  return part(
    title,
    table(title, ["Allocated at", "#Held", "#Growth"].slice(0, rows[0].length), rows),
  );
}

/** @param {string} title @param {...import("../lib/dom.js").Child} children */
const part = (title, ...children) =>
  el("div.part", { "data-key": title }, el("h3", {}, title), ...children);

/** @param {unknown} value */
const isRecords = (value) =>
  Array.isArray(value) && value.length > 0 && value.every((row) => row?.constructor === Object);

/** The entries with no drawing of their own. @param {Finding} finding */
export function plainEntries(finding) {
  const told = finding.closing ? [...DRAWN, ...IN_CLOSING] : DRAWN;
  return Object.entries(finding.evidence).filter(
    ([key, value]) => !told.includes(key) && value != null,
  );
}

/** Numbers by stage, worker or part, as in work_ms_by_stage. @param {[string, any]} entry */
const isAmounts = ([key, value]) =>
  /_by_(stage|worker|part)$/.test(key) &&
  value.constructor === Object &&
  Object.values(value).every((each) => typeof each === "number" && each >= 0);

/** @param {[string, any]} entry */
function amounts([key, value]) {
  const most = Math.max(...Object.values(value)) || 1;
  const nameOf = (/** @type {string} */ name) =>
    key.endsWith("worker") ? workerName(name) : key.endsWith("stage") ? `stage ${name}` : name;
  const rows = Object.entries(value).flatMap(([name, each]) => [
    el("span.name", {}, sentence(nameOf(name))),
    el("div.track", {}, el("span", { style: `width: ${((100 * each) / most).toFixed(1)}%` })),
    el("span.number", {}, quantity(key, each)),
  ]);
  return part(label(key), el("div.bars.amounts", {}, rows));
}

/** @param {[string, any]} entry */
const isFigure = ([key, value]) =>
  !isRecords(value) && !isAmounts([key, value]) && quantity(key, value).length <= MAX_FIGURE_CHARS;

/** @param {[string, string][]} pairs names and values */
export const figures = (pairs) =>
  pairs.length > 0 &&
  el(
    "dl.figures",
    {},
    pairs.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))),
  );

/** @param {Finding} finding */
export const figuresOf = (finding) =>
  figures(
    plainEntries(finding)
      .filter((entry) => isFigure(entry) && !IN_LINES.includes(entry[0]))
      .map(([key, value]) => [label(key), quantity(key, value)]),
  );

/** @param {[string, any]} entry */
function otherEntry([key, value]) {
  if (!isRecords(value)) {
    const text = quantity(key, value);
    return part(
      label(key),
      text.includes("\n") ? el("pre", { tabindex: 0 }, text) : el("p", {}, text),
    );
  }
  const records = /** @type {Record<string, any>[]} */ (value);
  const keys = [...new Set(records.flatMap(Object.keys))];
  const rows = records.map((record) => keys.map((name) => quantity(name, record[name])));
  return part(label(key), table(label(key), keys.map(label), rows));
}

/** What explains a verdict at a glance. @param {Finding} finding @param {import("./places.js").Layout} layout */
export function keyEvidence(finding, layout) {
  const graph = waitGraph(finding, layout);
  const { sides, counts, error } = finding.evidence;
  const tallies = { steps: "#Steps", batches: "#Batches", forwards: "#Forwards" };
  const called = { operation: "Collective", elements: "#Elements", location: "Called at" };
  return [
    error && part("The error", errorText(error)),
    graph && part(`Who ${isPast(finding) ? "waited" : "waits"} for whom`, graph),
    comparison(finding, "What each side called", sides, called),
    (counts?.length ?? 0) > 1 &&
      comparison(finding, "How far each rank got", counts, { ...tallies, backwards: "#Backwards" }),
    ...plainEntries(finding).filter(isAmounts).map(amounts),
    allocations(finding),
  ].filter(Boolean);
}

/** These need the card's whole width. @param {Finding} finding */
export const profilesOf = ({ evidence: { profiles } }) =>
  profiles && el("div.profiles", {}, part("Where the time goes", flameGraphs(profiles)));

/** The rest of it. @param {Finding} finding */
export function furtherEvidence(finding) {
  const { stacks, error } = finding.evidence;
  return [
    error &&
      !!(error.frames?.length || error.cause) &&
      part("Traceback, innermost call first", traceback(error, finding.location)),
    !!stacks?.length &&
      part(
        "Stacks, innermost call first",
        stackGroups(stacks, rolesIn([finding]), finding.location),
      ),
    ...plainEntries(finding)
      .filter((entry) => !isFigure(entry) && !isAmounts(entry) && !IN_LINES.includes(entry[0]))
      .map(otherEntry),
  ].filter(Boolean);
}

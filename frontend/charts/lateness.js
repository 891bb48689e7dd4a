/** The heatmap of who is late: workers by time, in bands by their places. */

import { el, select } from "../lib/dom.js";
import { workerName } from "../lib/format.js";
import { colour } from "../lib/theme.js";
import { placeOf } from "../parts/places.js";
import { HEIGHT, MARGIN, plain } from "./plot.js";

/** @typedef {import("../api.d.ts").Lateness} Lateness */
/** @typedef {Lateness["rows"][number]["percent"]} Values */

const FULL_SCALE_PERCENT = 40; // fixed, so that the noise of a healthy run stays pale
const MAX_TICKS = 8;
const MAX_BAND_TICKS = 16;
const STOPS = [0, 0.15, 0.5, 1];
const ROW_PX = 9;
const MAX_HEIGHT = 380;
const MAX_LABEL_CHARS = 18;
const CHAR_PX = 6.4;
const ORDERS = {
  rank: "By rank",
  stage: "By stage",
  context: "By context rank",
  tensor: "By tensor rank",
  expert: "By expert rank",
  role: "By role",
  host: "By host",
};

/** @param {string} name of the colours */
const scaleOf = (name) => STOPS.map((stop, at) => ({ stop, tint: colour(`${name}-${at}`) }));

/** @param {string} name @param {string} from @param {string} to */
function ramp(name, from, to) {
  const stops = scaleOf(name).map(({ stop, tint }) => `${tint} ${100 * stop}%`);
  const style = `background: linear-gradient(90deg, ${stops})`;
  return el("span", {}, from, el("i.ramp", { style }), to);
}

/** The row that is worst over the period, if it is bad enough to name. @template {{percent: Values}} T @param {T[]} rows */
function worstOf(rows) {
  const sums = rows.map(({ percent }) => percent.reduce((sum, p) => Number(sum) + Number(p), 0));
  const row = rows[sums.indexOf(Math.max(...sums.map(Number)))];
  const peak = Math.max(...(row?.percent ?? []).map(Number));
  return peak >= FULL_SCALE_PERCENT / 2 ? { row, at: row.percent.indexOf(peak) } : null;
}

/** Names differ at their ends. @param {string} text */
const shortened = (text) =>
  text.length > MAX_LABEL_CHARS ? `…${text.slice(1 - MAX_LABEL_CHARS)}` : text;

/** From top to bottom. A stage as a whole comes before its ranks. @param {Lateness} lateness */
function linesOf({ rows, bands }) {
  const left = [...rows];
  return bands.flatMap((band) => [
    ...(band.stage_percent ? [{ band, percent: band.stage_percent, row: null }] : []),
    ...left.splice(0, band.rows).map((row) => ({ band, percent: row.percent, row })),
  ]);
}

/** @param {Lateness} lateness @param {ReturnType<typeof linesOf>} lines */
function ticksOf({ order, rows, bands }, lines) {
  const ticks =
    order === "rank"
      ? rows.map((row, at) => ({ at, text: row.first }))
      : bands.map((band) => {
          const own = lines.flatMap((line, at) => (line.band === band ? at : []));
          const text =
            shortened(band.label.split(" to ")[0]) + (band.label.includes(" to ") ? "…" : "");
          return { at: own[0] + (own.length - 1) / 2, text };
        });
  const every = Math.ceil(ticks.length / (order === "rank" ? MAX_TICKS : MAX_BAND_TICKS));
  return ticks.filter((_, at) => at % every === 0);
}

/** @param {Lateness} lateness @param {import("./plot.js").Scene} scene @param {(order: string) => void} onOrder */
export function latenessContent(lateness, { page, axis }, onOrder) {
  const { layout, workers } = page;
  const { times, rows, order, orders } = lateness;
  const lines = linesOf(lateness);
  const stages = lines.filter(({ row }) => !row);
  const hosts = new Map(order === "host" ? workers.map(({ rank, host }) => [rank, host]) : []);
  /** @param {string} lane */
  function named(lane) {
    const rank = Number.parseInt(lane, 10);
    const where = [placeOf(layout, rank)?.name, hosts.get(rank)].filter(Boolean).join(", ");
    return workerName(lane) + (where && ` (${where})`);
  }
  /** @param {string} colours @param {typeof lines} own @param {string} says */
  const trace = (colours, own, says) => ({
    type: "heatmap",
    name: colours,
    x: times.map(axis.x),
    z: lines.map((line) => (own.includes(line) ? line.percent : times.map(() => null))),
    text: lines.map(({ band, row }) =>
      times.map((_, at) => plain(row ? named(row.latest[at]) : band.label)),
    ),
    hovertemplate: `%{text}${says}<extra></extra>`,
    hoverongaps: false,
    zmin: 0,
    zmax: FULL_SCALE_PERCENT,
    ygap: lines.length <= 20 ? 2 : 0,
    colorscale: scaleOf(colours).map(({ stop, tint }) => [stop, tint]),
    showscale: false,
  });
  const borders = lines.flatMap(({ band }, at) =>
    at && lateness.bands.length <= MAX_BAND_TICKS && band !== lines[at - 1].band ? at - 0.5 : [],
  );
  const ticks = ticksOf(lateness, lines);
  const labelPx = CHAR_PX * Math.max(...ticks.map(({ text }) => text.length)) + 6;
  const [worst, heaviest] = [worstOf(rows), worstOf(stages)];
  const shared = rows.some(({ first, last }) => first !== last);
  const options = orders.map((each) => /** @type {[string, string]} */ ([each, ORDERS[each]]));
  const roomy = Math.min(MARGIN.t + MARGIN.b + ROW_PX * lines.length, MAX_HEIGHT);
  return {
    traces: [
      trace(
        "heat",
        lines.filter(({ row }) => row),
        ": late by %{z}% of the step",
      ),
      ...(stages.length
        ? [trace("load", stages, " as a whole: more work, by %{z}% of the step")]
        : []),
    ],
    layout: {
      hovermode: "closest",
      height: layout || order !== "rank" ? Math.max(roomy, HEIGHT) : HEIGHT,
      margin: { ...MARGIN, l: Math.max(Math.round(labelPx), MARGIN.l) },
      yaxis: {
        range: [lines.length - 0.5, -0.5],
        showgrid: false,
        tickvals: ticks.map(({ at }) => at),
        ticktext: ticks.map(({ text }) => plain(text)),
      },
      shapes: borders.map((y) => ({
        type: "line",
        xref: "paper",
        x0: 0,
        x1: 1,
        y0: y,
        y1: y,
        line: { width: 1, color: colour("band") },
      })),
    },
    notes: [
      orders.length > 1 && select("Order of the heatmap", options, order, onOrder),
      el(
        "span.muted",
        {},
        shared
          ? "each row shows the worst of its ranks"
          : orders.length > 1
            ? ""
            : `by ${stages.length ? "stage" : "worker"}`,
      ),
    ],
    legend: [
      rows.length > 0 &&
        ramp(
          "heat",
          layout ? "level with its peers" : "on time",
          `late by ${FULL_SCALE_PERCENT}% of a step`,
        ),
      stages.length > 0 &&
        ramp("load", "a typical stage", `${FULL_SCALE_PERCENT}% of a step more work`),
      worst && el("strong", {}, `Furthest behind: ${named(worst.row.latest[worst.at])}`),
      heaviest && el("strong", {}, `Most work: ${heaviest.row.band.label}`),
    ],
  };
}

/** The heatmap's CSV. @param {Lateness | null} lateness */
export function latenessRows(lateness) {
  const head = ["time", "worker", "late_percent", "step", "last_step"];
  if (!lateness) return [head];
  const rows = linesOf(lateness).flatMap(({ band, row, percent }) =>
    lateness.times.map((time, at) => [
      time,
      row ? workerName(row.latest[at]) : band.label,
      percent[at],
      ...(lateness.step_ranges[at] ?? [null, null]),
    ]),
  );
  return [head, ...rows];
}

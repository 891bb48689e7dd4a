/** A line for each lane, or for many lanes a band with the outliers drawn over it. */

import { el } from "../lib/dom.js";
import { number, stepRange } from "../lib/format.js";
import { colour, faded, workerColour } from "../lib/theme.js";
import { simulatedTag } from "../parts/badges.js";
import { middle } from "./axis.js";
import { lanesOf, scaleOf, TOKEN_RATE } from "./catalog.js";
import { MARKS_AXIS, nonFiniteLegend, nonFiniteRows, nonFiniteTrace } from "./non-finite.js";
import { plain } from "./plot.js";

/** @typedef {import("../api.d.ts").Series} Series */
/** @typedef {import("../api.d.ts").Chart} Chart */
/** @typedef {{name: string, tint: string, width: number, spread: Omit<import("../api.d.ts").Line, "lane">}} Line */

const GAP_FACTOR = 1.5;
const FEW_POINTS = 12;
const FLAT_WITHIN = 1e-6; // of the value: the means of a constant differ in their last digits
const DASHES = ["solid", "dash", "dot", "dashdot"];

/**
 * The buckets that hold a value, split wherever more are missing than is usual for this lane.
 * @param {(number | null)[]} values @param {Series} series
 */
function stretches(values, { steps }) {
  const known = values.flatMap((value, at) => (value === null ? [] : at));
  const distances = known.slice(1).map((at, index) => at - known[index]);
  const usual = distances.toSorted((a, b) => a - b)[Math.floor((distances.length - 1) / 2)];
  // A sample that is a little late leaves a bucket of time empty; steps are never late.
  const longest = GAP_FACTOR * usual + (steps ? 0 : 1);
  /** @type {number[][]} */
  const found = [];
  known.forEach((at, index) => {
    if (!index || distances[index - 1] > longest) found.push([]);
    found.at(-1)?.push(at);
  });
  return found;
}

/** The mean as a line, and each bucket's extremes shaded, so that a spike survives. @param {Line} line @param {Series} series @param {Chart} spec @param {string} dash @param {import("./axis.js").Axis} axis */
function tracesOf({ name, tint, width, spread }, series, spec, dash, axis) {
  const scale = scaleOf(spec);
  const parts = stretches(spread.mean, series);
  const ranges = series.step_ranges;
  const x = (/** @type {number} */ at) =>
    axis.byStep && ranges ? middle(ranges[at]) : axis.x(series.times[at] ?? 0);
  /** @param {"low" | "mean" | "high"} which */
  const value = (which) => (/** @type {number} */ at) => (spread[which][at] ?? Number.NaN) * scale;
  const joined = (/** @type {(part: number[]) => unknown[]} */ each) =>
    parts.flatMap((part) => [...each(part), null]);
  /** @param {number} at */
  function hover(at) {
    const [low, mean, high] = [value("low")(at), value("mean")(at), value("high")(at)];
    const extremes = low === high ? "" : ` (${number(low)} to ${number(high)})`;
    const step = ranges ? `, ${stepRange(ranges[at])}` : "";
    return plain(`${name}: ${[number(mean), spec.unit].join(" ").trim()}${extremes}${step}`);
  }
  const shade = {
    x: joined((part) => [...part, ...part.toReversed()].map(x)),
    y: joined((part) => [...part.map(value("high")), ...part.toReversed().map(value("low"))]),
    mode: "lines",
    fill: "toself",
    // Every rank's loss is noisy, and their shades would add up to hide the lines.
    fillcolor: faded(tint, spec.kind === "logged" ? 0.07 : 0.16),
    line: { width: 0.5, color: faded(tint, 0.3) },
    hoverinfo: "skip",
  };
  const sparse = parts.flat().length < FEW_POINTS || parts.some((part) => part.length === 1);
  const mean = {
    name: plain(name),
    x: joined((part) => part.map(x)),
    y: joined((part) => part.map(value("mean"))),
    text: joined((part) => part.map(hover)),
    hovertemplate: "%{text}<extra></extra>",
    mode: sparse ? "lines+markers" : "lines",
    marker: { size: 4 },
    line: { width, color: tint, dash },
  };
  return spread.low.some((low, at) => low !== spread.high[at]) ? [shade, mean] : [mean];
}

/** The lowest ceiling among the lanes, which is the first to be hit. @param {Chart} spec @param {Series} series @param {import("../api.d.ts").RunDetail} page */
function ceiling(spec, series, { gpus }) {
  const { lines = [], band = null } = series.columns[spec.limit ?? ""] ?? {};
  const own = gpus.some((gpu) => gpu.used) ? gpus.filter((gpu) => gpu.used) : gpus;
  const limits =
    spec.id === "gpu-memory"
      ? own.map((gpu) => gpu.memory_total_mib)
      : (band ? [band] : lines).map(({ low }) => low.findLast((value) => value !== null));
  const known = limits.flatMap((value) => value ?? []);
  return known.length ? Math.min(...known) * scaleOf(spec) : null;
}

/** Plotly would draw a constant between -1 and 1, where 3e-4 reads as zero. @param {Line[]} lines @param {boolean} hasMarks */
function loggedAxis(lines, hasMarks) {
  const known = lines
    .flatMap(({ spread }) => [...spread.low, ...spread.high])
    .flatMap((v) => v ?? []);
  if (!known.length) return { visible: false, range: [0, 1] };
  const [low, high] = [Math.min(...known), Math.max(...known)];
  const isFlat = high - low <= FLAT_WITHIN * Math.abs(high);
  const room = isFlat ? Math.abs(high) / 2 || 1 : (high - low) * 0.06;
  const range = [low - room, high + room * (hasMarks && !isFlat ? 3 : 1)];
  return { range, exponentformat: "e", ...(isFlat && high ? { tick0: high, dtick: room } : {}) };
}

/** @param {Chart} spec @param {Series} series @param {import("../api.d.ts").RunDetail} page */
function linesOf(spec, series, page) {
  const { lines: found = [], band = null } = series.columns[spec.column] ?? {};
  const { identify, flagged } = lanesOf(page, spec.id === TOKEN_RATE ? "job" : spec.kind);
  /** @param {string} lane */
  const nameOf = (lane) => identify(lane).name + (flagged.includes(lane) ? " (suspect)" : "");
  /** @type {Line[]} */
  const lines = found
    .toSorted((a, b) => identify(a.lane).number - identify(b.lane).number)
    .map((spread) => ({
      name: nameOf(spread.lane),
      tint: workerColour(identify(spread.lane).number),
      width: flagged.includes(spread.lane) ? 3 : 1.4,
      spread,
    }));
  if (band) {
    const name = `median and range of ${number(band.lanes)}`;
    lines.unshift({ name, tint: colour("band"), width: 1.4, spread: band });
  }
  return { lines, nameOf };
}

/** The chart's CSV: each lane in the order of time. @param {Chart} spec @param {Series} series @param {import("../api.d.ts").RunDetail} page */
export function lineRows(spec, series, page) {
  const { lines, nameOf } = linesOf(spec, series, page);
  const rows = lines.flatMap(({ name, spread: { low, mean, high } }) =>
    stretches(mean, series)
      .flat()
      .map((at) => {
        const [step = null, lastStep = null] = series.step_ranges?.[at] ?? [];
        return [series.times[at], step, name, low[at], mean[at], high[at], lastStep];
      }),
  );
  const all = rows.concat(nonFiniteRows(series.columns[spec.column], nameOf));
  const column = spec.id === TOKEN_RATE ? "tokens_per_s" : spec.column;
  const values = ["min", "mean", "max"].map((of) => `${column} ${of}`);
  const lanes = [...new Set(all.map((row) => row[2]))];
  const byLane = lanes.map((lane) => all.filter((row) => row[2] === lane));
  return [
    ["time", "step", "lane", ...values, "last_step"],
    ...byLane.flatMap((own) => own.sort((a, b) => Number(a[1] ?? a[0]) - Number(b[1] ?? b[0]))),
  ];
}

/** What a chart's frame draws, or null if there is nothing. @param {Chart} spec @param {Series} series @param {import("./plot.js").Scene} scene */
export function lineContent(spec, series, { page, axis }) {
  const { lines } = linesOf(spec, series, page);
  const non_finite = series.columns[spec.column]?.non_finite ?? [];
  const hasMarks = non_finite.length > 0;
  if (!lines.length && !hasMarks) return null;
  // Lanes that share a colour differ in their dashes.
  const dashOf = (/** @type {Line} */ line) =>
    DASHES[lines.filter(({ tint }) => tint === line.tint).indexOf(line) % DASHES.length];
  const limit = ceiling(spec, series, page);
  const limitName = spec.unit === "GiB" ? "capacity" : "limit";
  const top = spec.unit === "%" ? 100 : limit;
  const highest = Math.max(...lines.flatMap((l) => l.spread.high.map(Number))) * scaleOf(spec);
  const brokenAt = spec.kind === "logged" && Object.hasOwn(page.non_finite, spec.column);
  const rule = { type: "line", xref: "paper", x0: 0, x1: 1, y0: limit, y1: limit };
  return {
    traces: [
      ...lines
        .toSorted((a, b) => a.width - b.width)
        .flatMap((line) => tracesOf(line, series, spec, dashOf(line), axis)),
      ...(hasMarks ? [nonFiniteTrace(non_finite, axis)] : []),
    ],
    layout: {
      yaxis:
        spec.kind === "logged"
          ? loggedAxis(lines, hasMarks)
          : {
              rangemode: "tozero",
              exponentformat: "SI",
              ...(top ? { range: [0, Math.max(top, highest) * 1.05] } : {}),
            },
      ...(hasMarks ? { yaxis2: MARKS_AXIS } : {}),
      shapes: limit ? [{ ...rule, line: { width: 1, dash: "dash", color: colour("muted") } }] : [],
    },
    notes: [
      el("span.muted", {}, spec.unit),
      spec.kind === "gpu" && page.gpus.some((gpu) => gpu.simulated) && simulatedTag(),
      brokenAt &&
        el(
          "span.tag.blamed",
          {},
          `First NaN or infinite at step ${number(page.non_finite[spec.column])}`,
        ),
    ],
    legend: [
      lines.map((line) => {
        const style = `border-top: 3px ${dashOf(line) === "solid" ? "solid" : "dotted"} ${line.tint}`;
        return el(line.width > 2 ? "strong" : "span", {}, el("i.stroke", { style }), line.name);
      }),
      hasMarks && nonFiniteLegend(),
      limit && el("span", {}, el("i.stroke.limit"), `${limitName} ${number(limit)} ${spec.unit}`),
    ],
  };
}

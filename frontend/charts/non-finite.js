/** Marks along the top of a chart, where a logged value was NaN or infinite. */

import { el } from "../lib/dom.js";
import { number, ranks, stepRange } from "../lib/format.js";
import { colour } from "../lib/theme.js";
import { middle } from "./axis.js";

/** @typedef {import("../api.d.ts").NonFinite} NonFinite */

const NAME = "NaN or infinite";

/** The marks have an axis of their own, so that they show whatever the values are. */
export const MARKS_AXIS = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };

/** @param {NonFinite[]} marks @param {import("./axis.js").Axis} axis */
export function nonFiniteTrace(marks, axis) {
  /** @param {NonFinite} mark */
  function hover({ first_step, last_step, lanes, lane_count }) {
    const who =
      lane_count > lanes.length ? `${number(lane_count)} ranks` : ranks(lanes.map(Number));
    return `${NAME} on ${who}, ${stepRange([first_step, last_step])}`;
  }
  return {
    name: NAME,
    x: marks.map((m) => (axis.byStep ? middle([m.first_step, m.last_step]) : axis.x(m.time))),
    y: marks.map(() => 0.96),
    yaxis: "y2",
    text: marks.map(hover),
    hovertemplate: "%{text}<extra></extra>",
    mode: "markers",
    marker: { symbol: "x", size: 8, color: colour("critical") },
    cliponaxis: false,
  };
}

export const nonFiniteLegend = () => el("span", {}, el("b.not-finite", {}, "✕"), NAME);

/**
 * As rows of the chart's CSV. Where the server gives no single values, a mark stands for them.
 * @param {import("../api.d.ts").Lines | undefined} column @param {(lane: string) => string} nameOf
 * @returns {import("./csv.js").Rows}
 */
export function nonFiniteRows(column, nameOf) {
  const { non_finite: marks = [], non_finite_values: values = [] } = column ?? {};
  const steps = new Set(values.map(({ step }) => step));
  const thrice = (/** @type {number} */ value) => [value, value, value];
  return [
    ...values.map(({ time, step, lane, sign }) => {
      const value = sign ? sign * Infinity : Number.NaN;
      return [time, step, nameOf(lane), ...thrice(value), step];
    }),
    ...marks
      .filter(({ first_step, last_step }) => !steps.has(first_step) || !steps.has(last_step))
      .map((mark) => [mark.time, mark.first_step, NAME, ...thrice(Number.NaN), mark.last_step]),
  ];
}

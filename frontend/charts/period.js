/** The period that all charts show. It lives in the URL: `since` and `until`, or else `last`. */

import { earlierAttempt, pushView, zoomInAddress } from "../lib/attempt.js";
import { button, el } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { numberParameter, parameter, pushParameters } from "../lib/page.js";

/** @typedef {import("../api.d.ts").RunDetail} RunDetail */
/** @typedef {{range: [number, number], whole: boolean}} Period */

const PRESETS = { "5 min": "300", "1 h": "3600", All: "all" };
const MIN_SPAN_S = 1;

/** @param {RunDetail} page */
export const isLive = (page) =>
  ["running", "hung"].includes(page.run.state) && earlierAttempt(page) === null;

/** A hung run's charts go on to now, so that its silence shows. @param {RunDetail} page @returns {[number, number]} */
export function lifetime(page) {
  const { run, attempt, now } = page;
  const start = attempt?.started_at ?? run.started_at;
  return [
    start,
    Math.max(isLive(page) ? now : (attempt?.heard_at ?? run.heard_at) + 1, start + MIN_SPAN_S),
  ];
}

/** @param {RunDetail} page @param {[number, number] | null} preferred for when the URL says nothing @returns {Period} */
export function periodOf(page, preferred) {
  const [start, end] = lifetime(page);
  const [zoom, last] = [zoomInAddress(), numberParameter("last")];
  if (zoom) return { range: zoom, whole: false };
  if (last && end - last > start) return { range: [end - last, end], whole: false };
  if (preferred && !parameter("last")) return { range: preferred, whole: false };
  return { range: [start, end], whole: true };
}

/** @param {RunDetail} page @param {number[]} range */
export function zoomTo(page, [from, to]) {
  const since = Math.max(from, 0);
  const until = Math.max(to, since + MIN_SPAN_S);
  pushView(page, { since: since.toFixed(2), until: until.toFixed(2) });
}

/** Back to the period from before any zoom, and from there to the page's own. @param {RunDetail} page */
export const undoZoom = (page) =>
  pushView(page, { since: null, until: null, ...(zoomInAddress() ? {} : { last: null }) });

export const isByStep = () => parameter("x") === "step";

/** Everything that a drag does can be done from here, by keyboard or touch. @param {RunDetail} page @param {Period} period */
export function periodControls(page, { range: [since, until], whole }) {
  const span = until - since;
  /** @param {string} text @param {string} name @param {number} from @param {number} to in spans */
  const move = (text, name, from, to) =>
    button(text, () => zoomTo(page, [since + from * span, since + to * span]), {
      "aria-label": name,
      title: name,
    });
  const chosen = zoomInAddress() ? "" : parameter("last") || (whole ? "all" : "");
  const presets = Object.entries(PRESETS).map(([text, last]) =>
    button(text, () => pushView(page, { since: null, until: null, last }), {
      "aria-pressed": `${chosen === last}`,
    }),
  );
  const axes = Object.entries({ Time: "", Step: "step" }).map(([text, x]) =>
    button(text, () => pushParameters({ x }), { "aria-pressed": `${isByStep() === Boolean(x)}` }),
  );
  return [
    el("span.muted.last", {}, `${moment(since)} to ${moment(until)}`),
    el(
      "div.segmented",
      { role: "group", "aria-label": "Move and zoom" },
      move("‹", "Earlier", -0.5, 0.5),
      move("−", "Zoom out", -0.5, 1.5),
      move("+", "Zoom in", 0.25, 0.75),
      move("›", "Later", 0.5, 1.5),
    ),
    el("div.segmented", { role: "group", "aria-label": "Period" }, presets),
    el("div.segmented", { role: "group", "aria-label": "Horizontal axis" }, axes),
  ];
}

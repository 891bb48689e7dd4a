/** The charts of a board: what each asks the server for, and draws. */

import { el, render } from "../lib/dom.js";
import { parameter, pushParameters } from "../lib/page.js";
import { hasSteps, lanesOf, TOKEN_RATE } from "./catalog.js";
import { latenessContent, latenessRows } from "./lateness.js";
import { lineContent, lineRows } from "./lines.js";
import { anatomyView } from "./phases.js";
import { chartFrame } from "./plot.js";

/** @typedef {import("../api.d.ts").Chart} Chart */
/** @typedef {import("../lib/requests.js").Query} Query */
/** @typedef {(route: string, query?: Query) => Promise<any>} Read of the run, for the attempt and period shown */
/** @typedef {import("./plot.js").Scene & {read: Read, steps: import("./axis.js").Axis | null}} Scene */

/**
 * @typedef {object} Panel
 * @property {HTMLElement} node
 * @property {(scene: Scene) => Promise<void>} draw
 * @property {(text: string) => void} showEmpty
 * @property {() => void} close
 */

/**
 * @typedef {object} Actions what a panel asks of its board
 * @property {(range: number[]) => void} zoom
 * @property {(name: string, rowsOf: (page: Scene["page"], read: Read) => Promise<import("./csv.js").Rows>) => void} save
 */

const MAX_KEPT_LANES = 5;
const MAX_PAIRED_HEIGHT = 260; // a taller heatmap gets a row of its own

/** For a chart that has steps: along them, if the viewer chose that. @param {Scene} scene */
const alongSteps = (scene) => ({ ...scene, axis: scene.steps ?? scene.axis });

/** @param {Chart} spec @param {Actions} actions @returns {Panel} */
export function linePanel(spec, { zoom, save }) {
  /** @param {Scene["page"]} page @param {Read} read @param {Query} more @returns {Promise<import("../api.d.ts").Series>} */
  function load(page, read, more = {}) {
    const { flagged, only } = lanesOf(page, spec.kind);
    return read(spec.id === TOKEN_RATE ? TOKEN_RATE : `series/${spec.kind}`, {
      column: [spec.column].concat(spec.limit ?? []),
      keep: flagged.slice(0, MAX_KEPT_LANES),
      only,
      ...more,
    });
  }
  const frame = chartFrame(spec.id, spec.title, zoom, () =>
    save(spec.kind === "logged" ? spec.column : spec.id, async (page, read) =>
      lineRows(spec, await load(page, read, { each_non_finite: "true" }), page),
    ),
  );
  /** @param {Scene} scene */
  async function draw(scene) {
    const own = hasSteps(spec) ? alongSteps(scene) : scene;
    const content = lineContent(spec, await load(scene.page, scene.read), own);
    if (content) await frame.draw(own, content);
    else if (scene.page.series[spec.kind]) frame.showEmpty("No values in this period.");
    else frame.showEmpty("No step has finished.");
  }
  return { ...frame, draw };
}

/** The phases' bars and the heatmap come from one request. @param {Actions} actions @returns {Panel} */
export function anatomyPanel({ zoom, save }) {
  /** @param {Read} read @returns {Promise<import("../api.d.ts").Anatomy>} */
  const load = (read) => read("anatomy", { order: parameter("order") });
  const bars = el("div.card.chart", { id: "anatomy" });
  const heatmap = chartFrame("lateness", "Who is late", zoom, () =>
    save("who-is-late", async (_, read) => latenessRows((await load(read)).lateness)),
  );
  heatmap.node.hidden = true;
  /** @param {Scene} scene */
  async function draw(scene) {
    const anatomy = await load(scene.read);
    const flagged = ["steps", "replicas"].flatMap((kind) => lanesOf(scene.page, kind).flagged);
    render(bars, anatomyView(anatomy, flagged));
    heatmap.node.hidden = !anatomy.lateness;
    if (!anatomy.lateness) return;
    const onOrder = (/** @type {string} */ order) => pushParameters({ order });
    const content = latenessContent(anatomy.lateness, alongSteps(scene), onOrder);
    heatmap.node.classList.toggle("wide", content.layout.height > MAX_PAIRED_HEIGHT);
    await heatmap.draw(alongSteps(scene), content);
  }
  /** @param {string} text */
  function showEmpty(text) {
    render(bars, el("p.notice-empty", {}, text));
    heatmap.showEmpty(text);
  }
  showEmpty("Loading…");
  return {
    node: el("div.pair", { "data-key": "anatomy" }, bars, heatmap.node),
    draw,
    showEmpty,
    close: heatmap.close,
  };
}

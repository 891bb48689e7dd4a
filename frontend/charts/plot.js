/** Plotly, and what all charts have in common: a frame, a layout and the findings' marks. */

import { button, el, render } from "../lib/dom.js";
import { words } from "../lib/format.js";
import { isPrinting } from "../lib/print.js";
import { pause, retried } from "../lib/retry.js";
import { colour, faded } from "../lib/theme.js";

/**
 * @typedef {object} Scene what every chart of a board is drawn against
 * @property {import("../api.d.ts").RunDetail} page
 * @property {[number, number]} range in seconds
 * @property {import("./axis.js").Axis} axis
 * @property {AbortSignal} signal the viewer has chosen something else
 */

export const MARGIN = { l: 52, r: 12, t: 16, b: 24 };
export const HEIGHT = 190;
const MAX_MARKS = 12;
const PRINTED_WIDTH = 660; // fits A4 and Letter
const DRAG_POLL_MS = 50;
const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };

/** @type {Promise<any> | undefined} */
let plotly;

const addScript = () =>
  new Promise((resolve, reject) => {
    const script = el("script", { src: "static/plotly.min.js" });
    script.onload = () => resolve(Reflect.get(window, "Plotly"));
    script.onerror = () => {
      script.remove();
      reject(new Error("the chart library did not arrive"));
    };
    document.head.append(script);
  });

// Loaded on first use, so that the verdict paints first.
export function loadPlotly() {
  plotly ??= retried(addScript);
  return plotly;
}

/** Before printing, the page is not yet laid out for the paper. @param {HTMLElement} plot */
export const widthOf = (plot) => (isPrinting() ? PRINTED_WIDTH : plot.clientWidth);

/** @param {any} library @param {HTMLElement} plot @param {object[]} traces @param {{width: number, height: number}} layout */
export async function drawPlot(library, plot, traces, layout) {
  await library.react(plot, traces, layout, CONFIG);
  // So that it can shrink to a narrower sheet.
  for (const layer of plot.querySelectorAll(".main-svg")) {
    layer.setAttribute("viewBox", `0 0 ${layout.width} ${layout.height}`);
  }
}

/** Plotly reads markup in labels, and `%{…}` in hover text. @param {string} text */
export const plain = (text) => text.replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);

/**
 * A stall began some time before it was found. An older finding does not say when.
 * @param {import("../api.d.ts").RunFinding} finding @param {import("../api.d.ts").RunDetail} page
 */
function onset({ began_at, opened_at, resolved_at, evidence }, { attempt }) {
  if (began_at !== null) return began_at;
  const measuredAt = resolved_at ?? attempt?.heard_at ?? opened_at;
  return Math.min(opened_at, measuredAt - Number(evidence.stalled_s ?? 0));
}

/** @param {Scene} scene */
function marks({ page, range, axis }) {
  const shown = page.findings
    .filter((f) => f.attempt === page.attempt?.number && f.severity !== "info")
    .slice(0, MAX_MARKS)
    .map((f) => ({
      ...f,
      from: Math.max(range[0], onset(f, page)),
      to: Math.min(range[1], f.closed_at ?? f.resolved_at ?? range[1]),
    }))
    .filter(({ from, to }) => from <= to);
  const tall = { yref: "paper", y0: 0, y1: 1, layer: "below" };
  const shapes = shown.flatMap(({ from, to, severity }) => [
    {
      ...tall,
      type: "rect",
      x0: axis.x(from),
      x1: axis.x(to),
      line: { width: 0 },
      fillcolor: faded(colour(severity), 0.07),
    },
    {
      ...tall,
      type: "line",
      x0: axis.x(from),
      x1: axis.x(from),
      line: { width: 1, dash: "dot", color: colour(severity) },
    },
  ]);
  const [left, right] = range.map((at) => Number(axis.x(at)));
  const share = (/** @type {number} */ at) => (Number(axis.x(at)) - left) / (right - left);
  const annotations = shown
    .filter((f, at) =>
      shown.slice(0, at).every((g) => Math.abs(share(f.from) - share(g.from)) > 0.15),
    )
    .map(({ from, kind, title, severity }) => ({
      x: axis.x(from),
      y: 1,
      yref: "paper",
      xanchor: share(from) > 0.85 ? "right" : "left",
      yanchor: "bottom",
      text: plain(words(kind)),
      hovertext: plain(title),
      showarrow: false,
      borderpad: 0,
      font: { size: 11, color: colour(severity) },
    }));
  return { shapes, annotations };
}

/** @param {Scene} scene @param {Record<string, any>} own @param {number} width */
function layout(scene, { yaxis, shapes = [], ...own }, width) {
  const marked = marks(scene);
  const grid = { gridcolor: colour("grid"), zeroline: false, automargin: false };
  return {
    width,
    height: HEIGHT,
    margin: MARGIN,
    font: { family: colour("sans"), size: 11, color: colour("muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    hovermode: "x unified",
    // On a touch screen, a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    hoverlabel: {
      bgcolor: colour("surface"),
      bordercolor: colour("border"),
      font: { color: colour("text") },
    },
    xaxis: {
      ...grid,
      nticks: Math.floor(width / 90),
      ticks: "",
      ticklabelstandoff: 6,
      showspikes: false,
      ...scene.axis.layout,
    },
    yaxis: { ...grid, fixedrange: true, nticks: 5, ticks: "", ticklabelstandoff: 4, ...yaxis },
    shapes: [...marked.shapes, ...shapes],
    annotations: marked.annotations,
    ...own,
  };
}

/** A card that holds one chart. @param {string} id @param {string} title @param {(range: number[]) => void} onZoom @param {() => void} onSave */
export function chartFrame(id, title, onZoom, onSave) {
  const notes = el("span.notes");
  const plot = el("div.plot", { id, role: "img", "aria-label": `Chart: ${title}` });
  const notice = el("p.notice-empty", {}, "Loading…");
  const legend = el("p.legend");
  const save = button("CSV", onSave, {
    class: "quiet last",
    "aria-label": `CSV of ${title}`,
  });
  const head = el("div.section-head", {}, el("h3", {}, title), notes, save);
  const node = el(
    "div.card.chart",
    { "data-key": id },
    head,
    el("div.canvas", {}, plot, notice),
    legend,
  );
  let listening = false;
  /** @type {import("./axis.js").Axis} */
  let axis;

  return {
    node,
    /** @param {string} text */
    showEmpty(text) {
      node.classList.add("blank");
      render(notice, text);
      render(notes);
    },
    close: () => plotly?.then((library) => library.purge(plot)),
    /**
     * @param {Scene} scene
     * @param {{traces: object[], layout: Record<string, any>, notes: import("../lib/dom.js").Child, legend: import("../lib/dom.js").Child}} content
     */
    async draw(scene, content) {
      const library = await loadPlotly();
      // Redrawing under the pointer would end a drag to zoom.
      while (document.querySelector(".dragcover") && !isPrinting()) await pause(DRAG_POLL_MS);
      if (scene.signal.aborted || !node.isConnected) return;
      node.classList.remove("blank");
      render(notice);
      render(notes, content.notes);
      render(legend, content.legend);
      axis = scene.axis;
      node.classList.toggle("by-step", axis.byStep);
      const { height = HEIGHT, margin = MARGIN } = content.layout;
      node.style.cssText = `--height: ${height}px; --left: ${margin.l}px; --right: ${margin.r}px`;
      await drawPlot(library, plot, content.traces, layout(scene, content.layout, widthOf(plot)));
      if (listening) return;
      listening = true;
      Reflect.get(plot, "on").call(plot, "plotly_relayout", (/** @type {any} */ change) => {
        const ends = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
        if (!ends.includes(undefined)) onZoom(ends.map((end) => axis.seconds(end)));
      });
    },
  };
}

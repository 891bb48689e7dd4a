/** The losses of two runs, by step. */

import { el, render } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { onPrintChange } from "../lib/print.js";
import { colour, workerColour } from "../lib/theme.js";
import { drawPlot, loadPlotly, MARGIN, plain, widthOf } from "./plot.js";

/** @typedef {import("../api.d.ts").ComparedRun} ComparedRun */

const HEIGHT = 260;
const FEW_POINTS = 30;
const DASHES = ["solid", "dot"]; // for those who cannot tell the colours apart

/** @param {number} width */
function layout(width) {
  const axis = { gridcolor: colour("grid"), zeroline: false, ticks: "", fixedrange: true };
  const [clear, text] = ["rgba(0,0,0,0)", { color: colour("text") }];
  return {
    width,
    height: HEIGHT,
    margin: { ...MARGIN, b: 40 },
    font: { family: colour("sans"), size: 11, color: colour("muted") },
    paper_bgcolor: clear,
    plot_bgcolor: clear,
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: colour("surface"), font: text },
    xaxis: { ...axis, title: { text: "step" }, rangemode: "tozero" },
    yaxis: { ...axis, nticks: 6, exponentformat: "e", ticklabelstandoff: 4 },
  };
}

export function twoLosses() {
  const plot = el("div.plot", { id: "losses", role: "img", "aria-label": "Chart: both losses" });
  const legend = el("p.legend");
  const node = el("div", {}, el("div.canvas", { style: `height: ${HEIGHT}px` }, plot), legend);
  /** @type {ComparedRun[]} */
  let shown = [];

  async function draw(sides = shown) {
    shown = sides;
    node.hidden = !sides.some((side) => side.loss?.steps.length);
    if (node.hidden) return;
    const traces = sides.map(({ loss }, at) => ({
      x: loss?.steps ?? [],
      y: loss?.values ?? [],
      mode: (loss?.steps.length ?? 0) < FEW_POINTS ? "lines+markers" : "lines",
      marker: { size: 4 },
      line: { width: 1.8, color: workerColour(at), dash: DASHES[at] },
      hovertemplate: `${"AB"[at]}, ${plain(loss?.name ?? "")}: %{y:.4g} at step %{x:,}<extra></extra>`,
    }));
    const entries = sides.map(({ run, loss }, at) => {
      const style = `border-top: 3px ${at ? "dotted" : "solid"} ${workerColour(at)}`;
      const from = loss?.non_finite_from ?? null;
      return el(
        "span",
        {},
        el("i.stroke", { style }),
        `${"AB"[at]}: ${run.name}${loss ? "" : " (no loss)"}`,
        from !== null && el("span.tag.blamed", {}, `NaN or infinite at step ${number(from)}`),
      );
    });
    render(legend, entries);
    const library = await loadPlotly();
    if (sides === shown) await drawPlot(library, plot, traces, layout(widthOf(plot)));
  }

  for (const event of ["themechange", "resize"]) addEventListener(event, () => draw());
  onPrintChange(draw);
  return { node, draw };
}

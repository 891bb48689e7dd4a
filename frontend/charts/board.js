/** All of a run's charts, over one period. */

import { el, render } from "../lib/dom.js";
import { onAddressChange, parameter, toast } from "../lib/page.js";
import { isPrinting, onPrintChange } from "../lib/print.js";
import { chartsOf } from "./catalog.js";
import { downloadCsv } from "./csv.js";
import { nameSearch } from "./names.js";
import { painter, readerOf } from "./painter.js";
import { anatomyPanel, linePanel } from "./panels.js";
import { periodControls, periodOf, undoZoom, zoomTo } from "./period.js";

/** @typedef {import("../api.d.ts").RunDetail} RunDetail */
/** @typedef {import("./panels.js").Panel} Panel */

const SECTIONS = {
  training: "Training",
  steps: "Steps",
  gpus: "GPUs",
  logged: "Logged values",
  hosts: "Hosts",
};
const CHOICES = ["since", "until", "last", "x", "order"];

/** One cursor for all: the charts share their range. @param {HTMLElement} board */
function shareCursor(board) {
  board.addEventListener("pointermove", ({ target, clientX }) => {
    const area = /** @type {Element} */ (target).closest(".plot")?.querySelector(".nsewdrag");
    const box = area?.getBoundingClientRect();
    const share = box ? (clientX - box.left) / box.width : -1;
    board.classList.toggle("pointing", share >= 0 && share <= 1);
    board.classList.toggle("at-step", Boolean(area?.closest(".by-step")));
    if (box) board.style.setProperty("--cursor", `${share}`);
  });
  board.addEventListener("pointerleave", () => board.classList.remove("pointing"));
}

/** @param {string} title */
export function chartBoard(title) {
  const controls = el("div.section-head.period");
  const names = nameSearch();
  const sections = Object.entries(SECTIONS).map(([key, name]) => {
    const [grid, hint] = [el(`div.panels.${key}`), el("div")];
    const search = key === "logged" ? names : null;
    const heading = el("div.section-head", {}, el("h2", {}, name), search?.field);
    const node = el("section", { hidden: true }, heading, hint, grid, search?.footer);
    return { key, grid, hint, heading, node };
  });
  const node = el("div.board", {}, controls, ...sections.map((section) => section.node));
  const paint = painter();
  /** By the chart's id. @type {Map<string, Panel>} */
  let panels = new Map();
  /** @type {{page: RunDetail, preferred: [number, number] | null} | undefined} */
  let latest;
  /** @type {import("./painter.js").Order} */
  let order;

  /** @type {import("./panels.js").Actions} */
  const actions = {
    zoom: (range) => zoomTo(order.page, range),
    // From the server, since the picture may be a moment behind.
    async save(name, rowsOf) {
      const { page } = order;
      try {
        downloadCsv(page, name, await rowsOf(page, readerOf(order, {})));
      } catch (error) {
        toast(`That did not work: ${/** @type {Error} */ (error).message}`);
      }
    },
  };

  /** @param {RunDetail} page */
  function arrangePanels(page) {
    const charts = chartsOf(page);
    const hasOtherNames = charts.logged.length > 0;
    charts.logged = names.choose(charts.logged);
    const before = panels;
    panels = new Map();
    for (const { key, grid, hint, heading, node } of sections) {
      /** @type {[string, () => Panel][]} */
      const makers = charts[key].map((spec) => [spec.id, () => linePanel(spec, actions)]);
      if (key === "steps") makers.splice(1, 0, ["anatomy", () => anatomyPanel(actions)]);
      const nodes = makers.map(([id, make]) => {
        const panel = before.get(id) ?? make();
        panels.set(id, panel);
        return panel.node;
      });
      render(grid, nodes);
      const noGpus = key === "gpus" && !makers.length;
      const text = "No GPU readings. They need an NVIDIA driver on the job's hosts.";
      render(hint, noGpus && el("p.card.muted", {}, text));
      // The board's own title stands over the first section.
      heading.hidden = key === (charts.training.length ? "training" : "steps");
      node.hidden = !makers.length && !noGpus && !(key === "logged" && hasOtherNames);
    }
    for (const [id, panel] of before) if (!panels.has(id)) panel.close();
  }

  function refresh() {
    if (!latest) return;
    const { page, preferred } = latest;
    const period = periodOf(page, preferred);
    render(controls, el("h2", {}, title), periodControls(page, period));
    arrangePanels(page);
    const attempt = page.attempt?.number;
    if (order && attempt !== order.page.attempt?.number) {
      for (const panel of panels.values()) panel.showEmpty("Loading…");
    }
    const looks = [document.documentElement.dataset.theme, isPrinting() || node.clientWidth];
    const view = JSON.stringify([attempt, CHOICES.map((name) => parameter(name)), looks]);
    const marks = page.findings.map(({ id, state }) => id + state);
    const edition = `${[view, period.range, page.attempt?.heard_at, marks]}`;
    order = { page, period, panels: [...panels.values()], view, edition };
    paint(order);
  }

  shareCursor(node);
  // Plotly covers the page while a button is down, so no "dblclick" reaches a chart.
  node.addEventListener(
    "mousedown",
    ({ target, detail }) => {
      if (detail === 2 && /** @type {Element} */ (target).closest(".canvas")) undoZoom(order.page);
    },
    { capture: true },
  );
  for (const event of ["themechange", "resize", "visibilitychange"])
    addEventListener(event, refresh);
  onAddressChange(refresh);
  onPrintChange(refresh);

  return {
    node,
    /** @param {RunDetail} page @param {[number, number] | null} preferred */
    update(page, preferred = null) {
      latest = { page, preferred };
      refresh();
    },
  };
}

/** Decides which chart to draw when, so that all are current and a live page stays cheap. */

import { sentence } from "../lib/format.js";
import { isPrinting } from "../lib/print.js";
import { get, getAtOnce } from "../lib/requests.js";
import { pause } from "../lib/retry.js";
import { stepAxis, timeAxis } from "./axis.js";
import { isByStep, isLive } from "./period.js";

/** @typedef {import("./panels.js").Panel} Panel */
/** @typedef {import("./panels.js").Scene} Scene */

/**
 * @typedef {object} Order what the board should show
 * @property {import("../api.d.ts").RunDetail} page
 * @property {import("./period.js").Period} period
 * @property {Panel[]} panels
 * @property {string} view changes with the viewer's choices
 * @property {string} edition changes with those, and with the data
 */

const REST_PER_WORK = 2; // so that a slow machine is not kept busy drawing
const MAX_REST_MS = 500;
const PATIENCE_MS = 2000; // then the other charts go ahead of a slow one
const NEARBY_PX = 200;
// Out of sight, charts are drawn a few at a time, and follow a live run at a slower pace.
const UNSEEN_AT_A_TIME = 4;
const AGED_AT_A_TIME = 2;
const AGED_MS = 5000;
const STALE_MS = 15_000;

/** @param {HTMLElement} node */
function isNearView(node) {
  const boxes = [node, ...node.children].map((each) => each.getBoundingClientRect());
  return boxes.some(
    ({ top, bottom, height }) => height && bottom > -NEARBY_PX && top < innerHeight + NEARBY_PX,
  );
}

/** @param {Order} order @param {import("../lib/retry.js").Options} options @returns {import("./panels.js").Read} */
export function readerOf({ page, period }, options) {
  const [since, until] = period.whole ? [] : period.range;
  const span = { attempt: page.attempt?.number, since, until };
  const read = isPrinting() ? getAtOnce : get;
  return (route, query) =>
    read(`api/ui/runs/${page.run.id}/${route}`, { ...span, ...query }, options);
}

export function painter() {
  /** What each panel shows. @type {WeakMap<Panel, {view: string, edition: string, at: number}>} */
  const drawn = new WeakMap();
  /** Those whose data is on its way, or is being asked for again. @type {Set<Panel>} */
  let loading = new Set();
  let viewing = new AbortController();
  /** @type {Order} */
  let order;
  let [isBusy, isWanted] = [false, false];

  const ageOf = (/** @type {Panel} */ panel) => performance.now() - (drawn.get(panel)?.at ?? 0);

  /** One that is not current is dimmed. @param {Panel} panel */
  function mark(panel) {
    const { view = order.view, edition = order.edition } = drawn.get(panel) ?? {};
    const isStale = view !== order.view || (edition !== order.edition && ageOf(panel) > STALE_MS);
    panel.node.classList.toggle("stale", isStale);
  }

  /** Returns at the first failure, and goes on trying by itself. @param {Panel} panel @param {Order} asked @param {Omit<Scene, "read">} scene */
  async function draw(panel, asked, scene) {
    const [{ signal }, own, waiting] = [scene, loading, new AbortController()];
    /** @param {Error} error @param {string} next */
    function fail(error, next = "") {
      waiting.abort();
      if (signal.aborted) return;
      // The last picture is worth having while the server is away.
      const isKept = isPrinting()
        ? drawn.has(panel)
        : next && drawn.get(panel)?.view === asked.view;
      panel.node.classList.toggle("behind", Boolean(isKept));
      if (!isKept) panel.showEmpty(`${sentence(error.message)}. ${next}`);
    }
    const onFailure = (/** @type {Error} */ error) => fail(error, "Trying again…");
    own.add(panel);
    const drawing = panel
      .draw({ ...scene, read: readerOf(asked, { signal, onFailure }) })
      .then(() => panel.node.classList.remove("behind"), fail)
      .then(() => {
        own.delete(panel);
        waiting.abort();
        if (signal.aborted) return;
        drawn.set(panel, { view: asked.view, edition: asked.edition, at: performance.now() });
        mark(panel);
      });
    await Promise.race([drawing, pause(PATIENCE_MS, AbortSignal.any([signal, waiting.signal]))]);
  }

  /** @param {Panel[]} panels */
  async function drawAll(panels) {
    const [asked, { signal }] = [order, viewing];
    const { page, period } = asked;
    const route = `series/${page.series.steps ? "steps" : "logged"}`;
    // If it is refused, each chart is too, and says so.
    const ruler = isByStep() && (await readerOf(asked, { signal })(route).catch(() => null));
    const steps = ruler ? stepAxis(ruler, period.range) : null;
    const scene = { page, signal, steps, range: period.range, axis: timeAxis(period.range) };
    for (const panel of panels) if (!signal.aborted) await draw(panel, asked, scene);
  }

  function due() {
    const { panels, page, view, edition } = order;
    const outdated = panels.filter((p) => drawn.get(p)?.edition !== edition && !loading.has(p));
    const near = outdated.filter(({ node }) => isNearView(node));
    const unseen = outdated.filter((p) => !near.includes(p)).sort((a, b) => ageOf(b) - ageOf(a));
    const urgent = unseen.filter((panel) => !isLive(page) || drawn.get(panel)?.view !== view);
    isWanted = urgent.length > UNSEEN_AT_A_TIME;
    if (urgent.length) return [...near, ...urgent.slice(0, UNSEEN_AT_A_TIME)];
    return [...near, ...unseen.filter((panel) => ageOf(panel) > AGED_MS).slice(0, AGED_AT_A_TIME)];
  }

  async function work() {
    isWanted = true;
    if (isBusy || !order || document.hidden || isPrinting()) return;
    isBusy = true;
    const [started, panels] = [performance.now(), due()];
    if (panels.length) await drawAll(panels);
    await pause(Math.min(REST_PER_WORK * (performance.now() - started), MAX_REST_MS));
    isBusy = false;
    if (isWanted) work();
  }

  addEventListener("scroll", work, { passive: true });

  /** @param {Order} next */
  return function paint(next) {
    const isNewView = next.view !== order?.view;
    order = next;
    if (isNewView) {
      viewing.abort();
      [viewing, loading] = [new AbortController(), new Set()];
    }
    order.panels.forEach(mark);
    if (!isPrinting()) work();
    else if (isNewView) drawAll(order.panels);
  };
}

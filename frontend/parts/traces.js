/** "Record a trace": a few steps of torch's profiler, kept with the run and opened in Perfetto. */

import { button, el, render, table } from "../lib/dom.js";
import { moment, number } from "../lib/format.js";
import { toast } from "../lib/page.js";
import { address, get, post } from "../lib/requests.js";

const POLL_MS = 1000;
const PERFETTO = "https://ui.perfetto.dev";
const [PING_MS, PINGS] = [200, 150];

/** Perfetto runs in the browser: the trace goes from this tab to that one. @param {URL} file @param {string} title */
async function openInPerfetto(file, title) {
  const tab = window.open(PERFETTO);
  if (!tab) throw new Error("the browser blocked the new tab");
  const reply = await fetch(file);
  if (!reply.ok) throw new Error(`error ${reply.status}`);
  const buffer = await reply.arrayBuffer();
  let isReady = false;
  const listen = (/** @type {MessageEvent} */ event) => {
    isReady ||= event.source === tab && event.data === "PONG";
  };
  addEventListener("message", listen);
  for (let ping = 0; ping < PINGS && !isReady; ping += 1) {
    tab.postMessage("PING", "*"); // the tab is still blank at first
    await new Promise((resolve) => setTimeout(resolve, PING_MS));
  }
  removeEventListener("message", listen);
  if (!isReady) throw new Error("Perfetto did not load; download the trace instead");
  tab.postMessage({ perfetto: { buffer, title } }, PERFETTO);
}

/** @param {Error} error */
const complain = (error) => toast(`That did not work: ${error.message}`);

/** @param {string} runId */
export function traces(runId) {
  const path = `api/v1/runs/${runId}/traces`;
  const list = el("div");
  const status = el("span.muted", { role: "status" });
  const ranks = /** @type {HTMLInputElement} */ (el("input", { value: "0" }));
  const steps = /** @type {HTMLInputElement} */ (
    el("input", { type: "number", min: 1, max: 20, value: 3 })
  );
  const order = el(
    "div.trace-order",
    { hidden: true },
    el("label", {}, "Ranks", ranks),
    el("label", {}, "Steps", steps),
    button("Record", record),
    status,
  );
  const node = el(
    "section.card",
    { id: "traces", hidden: true },
    el("h2", {}, "Traces"),
    order,
    list,
  );
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  let timer;

  async function record() {
    const chosen = ranks.value.split(/[\s,]+/).filter(Boolean);
    if (!chosen.length || chosen.length > 8 || !chosen.every((rank) => /^\d{1,6}$/.test(rank))) {
      return render(status, "Give up to eight ranks, as in 0, 3.");
    }
    if (!steps.value || !steps.checkValidity()) return render(status, "Give 1 to 20 steps.");
    try {
      await post(path, { ranks: chosen.map(Number), steps: Number(steps.value) });
      render(status);
      await refresh();
    } catch (error) {
      render(status, `That did not work: ${/** @type {Error} */ (error).message}`);
    }
  }

  /** @param {import("../api.d.ts").Trace} trace @param {import("../api.d.ts").RankTrace} one */
  function outcome(trace, one) {
    if (one.state === "waiting") return "Recording…";
    if (one.state === "declined") return `No trace: ${one.reason}`;
    const file = address(`${path}/${trace.id}/${one.rank}.json.gz`);
    return el(
      "div.actions",
      {},
      button("Open in Perfetto", () => openInPerfetto(file, `Rank ${one.rank}`).catch(complain)),
      el(
        "a.button",
        { href: file },
        `Download (${number(Math.ceil((one.size_bytes ?? 0) / 1024))} KiB)`,
      ),
    );
  }

  async function refresh() {
    /** @type {import("../api.d.ts").Traces | null} */
    const reply = await get(path).catch(() => null);
    clearTimeout(timer);
    const all = reply?.traces.flatMap((trace) => trace.ranks.map((one) => ({ trace, one })));
    if (all?.some(({ one }) => one.state === "waiting")) timer = setTimeout(refresh, POLL_MS);
    if (!all?.length) return;
    const rows = all.map(({ trace, one }) => [
      moment(trace.requested_at),
      one.rank,
      trace.steps,
      outcome(trace, one),
    ]);
    const keys = all.map(({ trace, one }) => `${trace.id} ${one.rank}`);
    node.hidden = false;
    render(list, table("Traces", ["Asked at", "#Rank", "#Steps", "Trace"], rows, keys));
  }

  /** @param {number[]} suspects */
  function offer(suspects) {
    if (suspects.length) ranks.value = suspects.slice(0, 8).join(", ");
    node.hidden = order.hidden = false;
    ranks.focus();
  }

  function withdraw() {
    order.hidden = true;
    node.hidden = !list.hasChildNodes();
  }

  return { node, offer, withdraw, refresh };
}

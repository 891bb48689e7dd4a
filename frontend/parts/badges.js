import { el } from "../lib/dom.js";
import { sentence, words } from "../lib/format.js";

/** @typedef {import("../api.d.ts").Verdict["tone"]} Tone */

/** @type {Record<import("../api.d.ts").Run["state"], Tone>} */
const STATE_TONES = {
  running: "good",
  hung: "critical",
  no_contact: "warning",
  finished: "neutral",
  failed: "critical",
  stopped: "neutral",
};
// Each tone has a shape of its own, for those who cannot tell the colours apart.
/** @type {Record<Tone, string>} */
const SHAPES = {
  good: "M8 1.5a6.5 6.5 0 1 0 0 13a6.5 6.5 0 0 0 0-13M5.2 8.2l2 2l3.6-4",
  neutral: "M8 1.5a6.5 6.5 0 1 0 0 13a6.5 6.5 0 0 0 0-13M5.5 8h5",
  info: "M8 1.5a6.5 6.5 0 1 0 0 13a6.5 6.5 0 0 0 0-13M8 7.5v3.5M8 5v.1",
  warning: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  critical: "M5.3 1.5h5.4l3.8 3.8v5.4l-3.8 3.8h-5.4l-3.8-3.8v-5.4zM8 4.8v3.8M8 11v.1",
};

/** @param {Tone} tone */
export const icon = (tone) =>
  el(
    `svg.icon.${tone}`,
    { viewBox: "0 0 16 16", "aria-hidden": "true" },
    el("path", { d: SHAPES[tone] }),
  );

/** @param {Tone} tone @param {string} text */
export const badge = (tone, text) => el(`span.badge.${tone}`, {}, icon(tone), text);

/** @param {keyof typeof STATE_TONES} state @param {import("../api.d.ts").Verdict} [verdict] */
export const stateBadge = (state, verdict) =>
  verdict?.is_paused
    ? badge("neutral", "Paused")
    : badge(STATE_TONES[state], sentence(words(state)));

/** @param {string} text */
export const tag = (text) => el("span.tag", {}, text);

export const simulatedTag = () =>
  el("span.tag.simulated", { title: "The demo made these readings up" }, "Simulated");

/** @param {Pick<import("../api.d.ts").RunFinding, "state" | "severity"> & {current?: boolean}} finding @returns {Tone} */
export const toneOf = ({ state, severity, current }) =>
  state === "open" || current ? severity : "neutral";

/** @param {string} runId @param {string} findingId */
export const findingPath = (runId, findingId) => `runs/${runId}/findings/${findingId}`;

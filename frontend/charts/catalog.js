/** Which line charts a run gets, and what their lanes are called. */

import { workerName } from "../lib/format.js";
import { leadingAlarms } from "../parts/evidence.js";

/** @typedef {import("../api.d.ts").RunDetail} RunDetail */
/** @typedef {import("../api.d.ts").Chart} Chart */

export const TOKEN_RATE = "token-rate";
/** @type {Record<Chart["kind"], string>} */
const SECTION_OF = {
  steps: "steps",
  replicas: "steps",
  logged: "logged",
  non_finite: "logged",
  gpu: "gpus",
  gpu_process: "gpus",
  allocator: "gpus",
  process: "hosts",
  host: "hosts",
};

/** From the column's unit to the chart's. @param {Chart} chart */
export const scaleOf = ({ unit }) => (unit === "GiB" ? 1 / 1024 : 1);

/** @param {Chart} chart */
export const hasSteps = ({ kind }) => ["steps", "replicas", "logged"].includes(kind);

/** Those that lead the page: the loss, any that a finding blames, and the usual two. @param {RunDetail} page */
function leadingNames({ training, findings, attempt }) {
  const own = findings.filter((finding) => finding.attempt === attempt?.number);
  const blamed = own.flatMap(({ kind, evidence }) => (kind === "numerics" ? evidence.name : []));
  return [...new Set([training.loss?.name, ...blamed, "grad_norm", "lr"])];
}

/** @param {RunDetail} page @returns {Chart[]} */
function loggedCharts({ series }) {
  return (series.logged ?? [])
    .filter((name) => name !== "time")
    .map((column) => ({
      id: `logged-${encodeURIComponent(column)}`,
      title: column,
      kind: "logged",
      column,
      unit: "",
      limit: null,
    }));
}

/** By section. Step time is there from the start, the others once reported. @param {RunDetail} page @returns {Record<string, Chart[]>} */
export function chartsOf(page) {
  const { charts, series, run } = page;
  const reported = charts
    .filter(({ id, kind, column }) => id === "step-time" || series[kind]?.includes(column))
    .filter(({ id }) => id !== "wait-time" || run.world_size > 1);
  const builtIn = (/** @type {string} */ section) =>
    reported.filter(
      ({ id, kind }) => section === (id === TOKEN_RATE ? "training" : SECTION_OF[kind]),
    );
  const logged = loggedCharts(page);
  const leading = leadingNames(page).flatMap((name) => logged.filter((c) => c.column === name));
  const isBroken = (/** @type {Chart} */ { column }) =>
    Number(Object.hasOwn(page.non_finite, column));
  return {
    training: [...leading, ...builtIn("training")],
    steps: builtIn("steps"),
    gpus: builtIn("gpus"),
    logged: logged.filter((c) => !leading.includes(c)).sort((a, b) => isBroken(b) - isBroken(a)),
    hosts: builtIn("hosts"),
  };
}

/**
 * @typedef {object} Lanes
 * @property {(lane: string) => {name: string, number: number}} identify
 * @property {string[]} flagged those that an open finding suspects
 * @property {string[]} only if not empty, the run's own among all that its hosts have
 */

/** @param {RunDetail} page @param {string} kind @returns {Lanes} */
export function lanesOf(page, kind) {
  const { gpus, workers } = page;
  const suspects = leadingAlarms(page).flatMap((finding) => finding.suspects);
  if (kind === "job")
    return { identify: () => ({ name: "all ranks", number: 0 }), flagged: [], only: [] };
  if (kind === "host") {
    const hosts = [...new Set(workers.map(({ host }) => host))];
    const identify = (/** @type {string} */ name) => ({
      name,
      number: Math.max(0, hosts.indexOf(name)),
    });
    return { identify, flagged: [], only: [] };
  }
  if (kind === "gpu") {
    const blamed = new Set(suspects.map(({ host, gpu }) => `${host}/${gpu}`));
    const flagged = gpus.filter((gpu) => gpu.lost || blamed.has(`${gpu.host}/${gpu.index}`));
    const used = gpus.filter((gpu) => gpu.used);
    const own = [...new Set([...used, ...flagged])];
    const oneHost = gpus.every(({ host }) => host === gpus[0].host);
    /** A GPU takes its worker's colour. @param {string} lane */
    function identify(lane) {
      const gpu = gpus.find(({ uuid }) => uuid === lane);
      if (!gpu) return { name: lane, number: 0 };
      const on = workers.filter(({ host, gpus }) => host === gpu.host && gpus.includes(gpu.index));
      const sole = on.length === 1 && on[0].gpus.length === 1 ? on[0] : null;
      const name = `${oneHost ? "" : `${gpu.host} `}GPU ${gpu.index}`;
      return { name, number: sole?.replica ?? sole?.rank ?? gpu.index };
    }
    const only = used.length && own.length < gpus.length && own.length <= 64 ? own : [];
    return {
      identify,
      flagged: flagged.map(({ uuid }) => uuid),
      only: only.map(({ uuid }) => uuid),
    };
  }
  /** @param {string} lane */
  function identify(lane) {
    const [rank, second] = lane.split("/").map(Number);
    if (kind !== "allocator") return { name: workerName(lane), number: second ?? rank };
    return { name: `rank ${rank} cuda:${second}`, number: workers.at(-1)?.rank ? rank : second };
  }
  const flagged = suspects.map((s) =>
    kind === "replicas" ? `${s.rank}/${s.replica}` : `${s.rank}`,
  );
  return { identify, flagged: workers.length > 1 ? [...new Set(flagged)] : [], only: [] };
}

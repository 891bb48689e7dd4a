/** One GPU on the GPUs page: who has it, its readings, and its history. */

import { button, el } from "../lib/dom.js";
import { ago, counted, memory, moment, quantity, UNKNOWN } from "../lib/format.js";
import { toast } from "../lib/page.js";
import { post } from "../lib/requests.js";
import { badge, findingPath, icon, stateBadge, toneOf } from "./badges.js";
import { withCode } from "./verdict.js";
import { viewer } from "./viewer.js";

/** @typedef {import("../api.d.ts").FleetGpu} FleetGpu */

export const HEADINGS = ["GPU", "Use", "Utilization", "Memory", "#Temperature", "#Power", "Health"];
const SHORT_UUID = /^GPU-[0-9a-f]{8}(?=-)/;

/** @param {string} verb @param {import("../api.d.ts").Signed} signed */
export const signature = (verb, { by, at }) => `${verb}${by ? ` by ${by}` : ""}, ${moment(at)}`;

/** @param {string} path @param {object} body @param {string} done */
export const act = (path, body, done) =>
  post(path, body).then(
    () => toast(done),
    (error) => toast(`That failed: ${error.message}`),
  );

/** @param {number} share @param {string} text */
const meter = (share, text) =>
  el(
    "div.meter",
    {},
    el("span", {}, el("i", { style: `width: ${Math.min(100, Math.round(100 * share))}%` })),
    text,
  );

/** @param {import("../api.d.ts").RunName} run */
const runLink = (run) => el("a", { href: `runs/${run.id}` }, run.name);

/** @param {FleetGpu} gpu @param {number} now */
function use(gpu, now) {
  const seen = `last seen ${ago(gpu.seen_at, now)}`;
  const others = gpu.has_other_users && "another project's run";
  if (gpu.state === "in_use") {
    const users = gpu.users.map((run) =>
      el(
        "div",
        {},
        runLink(run),
        run.state !== "running" && stateBadge(run.state),
        el("small", {}, run.owner),
      ),
    );
    return [...users, others && el("div", {}, "In use", el("small", {}, `by ${others}`))];
  }
  const [word, why] = {
    free: gpu.concern ? ["Idle", "check it before use"] : ["Free", ""],
    occupied: ["In use", "by a process that no run reports"],
    no_contact: ["Unknown", seen],
    partly_seen: ["Unknown", "the MIG instances in view are idle"],
    unseen: ["Unknown", seen],
    lost: ["Lost", gpu.is_reported ? "" : seen],
  }[gpu.state];
  const whose = [...gpu.users.map(runLink), others].filter(Boolean);
  const fate = gpu.state === "lost" ? " is on it" : " lost contact while on it";
  return [
    el(word === "Unknown" ? "span.muted" : "span", {}, word),
    why && el("small", {}, why),
    ...whose.map((run) => el("small", {}, run, fate)),
  ];
}

/** Faults and findings, newest first. @param {FleetGpu} gpu @param {number} now */
function history(gpu, now) {
  const faults = gpu.faults.map((fault) => ({
    at: fault.at,
    parts: [
      icon(fault.weight),
      `${fault.label}: ${fault.detail}`,
      el(
        "small",
        {},
        `${moment(fault.at)} · ${ago(fault.at, now)}`,
        fault.runs.map((run) => [" · in use by ", runLink(run)]),
      ),
    ],
  }));
  const findings = gpu.findings.map((finding) => ({
    at: finding.opened_at,
    parts: [
      icon(toneOf(finding)),
      el("a", { href: findingPath(finding.run_id, finding.id) }, finding.title),
      el("small", {}, `${finding.run_name} · ${ago(finding.opened_at, now)}`),
    ],
  }));
  const entries = [...faults, ...findings].sort((a, b) => b.at - a.at);
  if (!entries.length) return null;
  const runs = counted(new Set(gpu.findings.map((finding) => finding.run_id)).size, "run");
  const harmless = gpu.faults.filter((fault) => fault.weight === "neutral");
  const own = faults.length - harmless.length;
  const tally = [
    own > 0 && counted(own, "fault"),
    ...new Set(harmless.map((fault) => fault.label)),
    findings.length > 0 && `${counted(findings.length, "finding")} in ${runs}`,
  ];
  const present = gpu.findings.find(
    ({ state, run_id }) => state === "open" && gpu.users.some(({ id }) => id === run_id),
  );
  const summary = [
    present && [icon(present.severity), " Now: ", present.title, el("br")],
    tally.filter(Boolean).join(", "),
    " ",
    el("span.when", {}, ago(entries[0].at, now)),
  ];
  const items = entries.map(({ parts }) => el("li", {}, parts));
  return el("details.history", {}, el("summary", {}, summary), el("ul", {}, items));
}

/** @param {FleetGpu} gpu @param {number} now */
function health(gpu, now) {
  const { concern, review, uuid } = gpu;
  const name = `GPU ${gpu.index} of ${gpu.host}`;
  /** @param {string} label @param {number | null} until @param {string} done */
  const mark = (label, until, done) =>
    viewer.is_server_admin &&
    button(label, () => act("api/ui/gpus/review", { uuid, dealt_with_until: until }, done), {
      class: concern ? null : "quiet",
    });
  const parts = [
    concern &&
      el(
        "div.concern",
        {},
        el(
          "div.actions",
          {},
          concern.labels.map((label) => badge(concern.weight, label)),
        ),
        el("p", {}, withCode(concern.advice)),
        mark("Mark as dealt with", concern.latest_at, `${name} is marked as dealt with`),
      ),
    review &&
      el(
        "small",
        {},
        signature(concern ? "Last dealt with" : "Dealt with", review),
        !concern && mark("Undo", null, `${name} is no longer marked`),
      ),
    history(gpu, now),
  ];
  return parts.some(Boolean) ? parts : el("span.muted", {}, "No fault seen");
}

/** @param {FleetGpu} gpu @param {number} now */
export function gpuRow(gpu, now) {
  const { utilization_percent: load, memory_used_mib: used, temperature_c, power_w } = gpu.readings;
  const total = gpu.memory_total_mib;
  return [
    [
      el("strong", { title: gpu.uuid }, `GPU ${gpu.index}`),
      // After a swap, or in containers, a host has several with one index.
      el("span.uuid", {}, gpu.uuid.match(SHORT_UUID)?.[0].slice("GPU-".length)),
      el("small", {}, gpu.name),
    ],
    use(gpu, now),
    load === undefined ? UNKNOWN : meter(load / 100, `${load}%`),
    used === undefined || !total
      ? UNKNOWN
      : meter(used / total, `${memory(used)} of ${memory(total)}`),
    quantity("temperature_c", temperature_c),
    quantity("power_w", power_w),
    health(gpu, now),
  ];
}

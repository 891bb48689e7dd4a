/** The card at the top: what is wrong, where, since when, and what to do. */

import { button, el } from "../lib/dom.js";
import {
  ago,
  counted,
  duration,
  moment,
  ranks,
  sentence,
  suspectName,
  words,
} from "../lib/format.js";
import { copy, toast } from "../lib/page.js";
import { post } from "../lib/requests.js";
import { findingPath, icon, simulatedTag, tag, toneOf } from "./badges.js";
import { figuresOf, furtherEvidence, keyEvidence, profilesOf } from "./evidence.js";
import { acknowledgement, asMarkdown } from "./markdown.js";
import { outputPath } from "./output.js";
import { layoutFor, sharedPlace } from "./places.js";
import { shownPart } from "./run-header.js";
import { framePlace } from "./stacks.js";
import { mayTriage } from "./viewer.js";

/** @typedef {import("../api.d.ts").RunFinding} Finding */
/** @typedef {import("../api.d.ts").RunDetail} RunDetail */

const MAX_SUSPECTS = 6;
/** @type {Record<string, string>} */
const OTHER_ENDS = { explained: "Explained", withdrawn: "Withdrawn" };
const FROM_GPU_READINGS = ["imbalance", "memory", "hardware"];

/** @param {string} path @param {boolean} on @param {string} doIt @param {string} undoIt */
export const toggle = (path, on, doIt, undoIt) =>
  button(on ? undoIt : doIt, () =>
    post(path, { on: !on }).catch((error) => toast(`That did not work: ${error.message}`)),
  );

/** Advice marks code with backticks. @param {string} text */
export const withCode = (text) =>
  text.split(/`([^`]+)`/).map((piece, at) => (at % 2 ? el("code", {}, piece) : piece));

/** @param {Finding} finding @param {number} now */
function timing({ began_at, opened_at, closing, evidence }, now) {
  const since = began_at ?? opened_at;
  const start = `${since < opened_at ? "began" : "found"} at ${moment(since)}`;
  if (closing) return `${start} · ${closing}`;
  // A stall's length is among its figures.
  return evidence.stalled_s ? start : `${start}, ${ago(since, now)}`;
}

/** @param {Finding} finding */
function stateTag({ state, severity, closed_as }) {
  if (state === "open" && !closed_as) return tag(sentence(severity));
  const isMended = [null, "recovered", "restarted"].includes(closed_as);
  return tag(isMended ? "Resolved" : (OTHER_ENDS[closed_as ?? ""] ?? "Not resolved"));
}

/** @param {Finding} finding */
const marks = (finding) => [
  !!finding.acknowledged_at && tag(acknowledgement(finding)),
  finding.muted && tag("Muted"),
];

/** Many suspects share a chip, which says what they have in common. @param {Finding} finding @param {import("./places.js").Layout} layout */
function suspectChips({ suspects, title }, layout) {
  const members = [...new Set(suspects.flatMap(({ rank }) => rank ?? []))];
  const hosts = [...new Set(suspects.flatMap(({ host }) => host ?? []))];
  const chip = (/** @type {unknown[]} */ ...parts) =>
    el("span.chip", {}, parts.filter(Boolean).join(" · "));
  if (members.length > MAX_SUSPECTS) {
    const where = hosts.length > 1 ? counted(hosts.length, "host") : hosts[0];
    return chip(ranks(members), sharedPlace(layout, members), where);
  }
  const places = suspects.map(({ rank }) => (rank === null ? "" : sharedPlace(layout, [rank])));
  return [
    ...suspects
      .slice(0, MAX_SUSPECTS)
      .map((each, at) => chip(suspectName(each), !title.includes(places[at]) && places[at])),
    suspects.length > MAX_SUSPECTS && `and ${suspects.length - MAX_SUSPECTS} more`,
  ];
}

/**
 * What a finding says, whether it is a run's or a log's.
 * @param {Finding} finding @param {import("./places.js").Layout} layout @param {boolean} whole
 * @param {import("../lib/dom.js").Piece[]} notes
 */
export function findingBody(finding, layout, whole, tone = toneOf(finding), notes = []) {
  const { location, suspects } = finding;
  const [key, further] = [
    [...keyEvidence(finding, layout), figuresOf(finding)].filter(Boolean),
    furtherEvidence(finding),
  ];
  const kind = [finding.severity, finding.kind, finding.cause].flatMap((n) => (n ? words(n) : []));
  const summary = el(
    "div.summary",
    {},
    el("p.kicker", {}, el("strong", {}, sentence(kind.join(" · "))), notes),
    el("h2", { "aria-live": "polite" }, icon(tone), finding.title),
    suspects.length > 0 &&
      el(
        "p.suspects",
        {},
        suspects.length > 1 ? "Suspects" : "Suspect",
        suspectChips(finding, layout),
      ),
    location &&
      el(
        "div.source",
        {},
        framePlace(location),
        location.source && el("code", {}, location.source),
      ),
    finding.advice && el("p.advice", {}, el("strong", {}, "What to do "), withCode(finding.advice)),
  );
  return [
    el(
      `div.lead${key.length ? ".split" : ""}`,
      {},
      summary,
      key.length > 0 && el("div.key", {}, key),
    ),
    profilesOf(finding),
    further.length > 0 &&
      el(
        "details.further",
        { open: whole },
        el("summary", {}, finding.evidence.stacks?.length ? "Stacks and details" : "Details"),
        further,
      ),
  ];
}

/** @param {RunDetail} page @param {Finding} finding @param {boolean} whole on its own page */
export function findingCard(page, finding, whole) {
  const { run, now, gpus, verdict } = page;
  const tone = verdict.finding_id === finding.id ? verdict.tone : toneOf(finding);
  const path = `api/ui/findings/${finding.id}`;
  const simulated = FROM_GPU_READINGS.includes(finding.kind) && gpus.some((gpu) => gpu.simulated);
  const notes = [
    el("span", {}, timing(finding, now)),
    simulated && simulatedTag(),
    ...marks(finding),
  ];
  return el(
    `section.card.verdict.${tone}`,
    { id: "verdict", "data-key": finding.id },
    findingBody(finding, layoutFor(page, finding), whole, tone, notes),
    el(
      "div.actions",
      {},
      !whole && el("a.button", { href: findingPath(run.id, finding.id) }, "Open this finding"),
      el("a.button", { href: outputPath(run.id, finding) }, "Output at that moment"),
      mayTriage(run) && [
        toggle(`${path}/acknowledge`, !!finding.acknowledged_at, "Acknowledge", "Unacknowledge"),
        toggle(`${path}/mute`, finding.muted, "Mute finding", "Unmute finding"),
      ],
      button("Copy as Markdown", () => copy(asMarkdown(run, finding))),
    ),
  );
}

/** @param {RunDetail} page */
function explanation(page) {
  const { now, findings, verdict, attempt } = page;
  const { state, steps, started_at, heard_at } = shownPart(page);
  const own = findings.filter((f) => f.attempt === (attempt?.number ?? 0) && !f.current);
  const past = own.filter((finding) => finding.severity !== "info").length;
  const history = past ? ` ${counted(past, "earlier finding")} below.` : "";
  if (verdict.advice) return withCode(verdict.advice);
  if (state === "no_contact") {
    return `Last heard ${ago(heard_at, now)}. Check the job's hosts and their network.`;
  }
  if (state !== "running" && state !== "hung") {
    return `${counted(steps, "step")} in ${duration(heard_at - started_at)}.${history}`;
  }
  return verdict.tone === "good"
    ? `No hang, straggler, imbalance or memory trouble is in sight.${history}`
    : "Charts appear with the first optimizer step.";
}

/** @param {RunDetail} page */
export function verdictCard(page) {
  const { tone, title, finding_id } = page.verdict;
  const finding = page.findings.find(({ id }) => id === finding_id);
  if (finding) return findingCard(page, finding, false);
  const heading = el("h2", { "aria-live": "polite" }, icon(tone), title);
  return el(
    `section.card.verdict.${tone}`,
    { id: "verdict" },
    el("div.summary", {}, heading, el("p.muted", {}, explanation(page))),
  );
}

/** @param {RunDetail} page @param {string | null} exceptId */
export function otherFindings({ run, now, findings, attempts }, exceptId) {
  const rows = findings
    .filter(({ id, loop_id }) => id !== exceptId && !loop_id)
    .map((finding) =>
      el(
        "li",
        { "data-key": finding.id },
        icon(toneOf(finding)),
        el("a", { href: findingPath(run.id, finding.id) }, finding.title),
        stateTag(finding),
        attempts > 1 && tag(`Attempt ${finding.attempt}`),
        marks(finding),
        el("span.muted", {}, timing(finding, now)),
      ),
    );
  const title = exceptId ? "Other findings" : "Findings";
  return (
    rows.length > 0 &&
    el("section.card", { id: "findings" }, el("h2", {}, title), el("ul.findings", {}, rows))
  );
}

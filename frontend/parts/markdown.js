/** A finding as Markdown, for a chat or an issue. */

import { label, place, quantity, ranks, sentence, suspectName } from "../lib/format.js";
import { findingPath } from "./badges.js";
import { plainEntries } from "./evidence.js";
import { workingThreads } from "./stacks.js";
import { sharedRoot } from "./viewer.js";
import { waitInWords, waitsOf } from "./waits.js";

const MAX_SUSPECTS = 16;

/** @param {string} text */
const escaped = (text) => text.replace(/[\\`*_[\]<>|&~#@]/g, "\\$&").replaceAll("\n", " ");

/** With a fence longer than any in the text. @param {string[]} lines */
function block(lines) {
  const text = lines.join("\n");
  const fence = "`".repeat(Math.max(2, ...(text.match(/`+/g) ?? []).map((run) => run.length)) + 1);
  return `${fence}\n${text}\n${fence}`;
}

/** @param {import("../api.d.ts").Frame} frame */
const frameLines = (frame) =>
  [`  ${place(frame)} in ${frame.function}`].concat(frame.source ? `    ${frame.source}` : []);

/** @param {import("../api.d.ts").RunFinding} finding */
export const acknowledgement = ({ acknowledged_by }) =>
  acknowledged_by ? `Acknowledged by ${acknowledged_by}` : "Acknowledged";

/** @param {import("../api.d.ts").Run} run @param {import("../api.d.ts").RunFinding} finding */
export function asMarkdown(run, finding) {
  const { stacks = [], sides = [], counts = [], error } = finding.evidence;
  const { suspects } = finding;
  const facts = [
    `Run: ${run.name} (${run.state})`,
    `Since: ${new Date((finding.began_at ?? finding.opened_at) * 1000).toISOString()}`,
    finding.closing ?? "Still open",
    ...(finding.acknowledged_at
      ? [`${acknowledgement(finding)} at ${new Date(finding.acknowledged_at * 1000).toISOString()}`]
      : []),
    ...(suspects.length > MAX_SUSPECTS
      ? [`Suspects: ${ranks(suspects.flatMap(({ rank }) => rank ?? []))}`]
      : suspects.map((suspect) => `Suspect: ${suspectName(suspect)}`)),
    ...waitsOf(finding).map((wait) => waitInWords(finding, wait)),
    ...[...sides, ...counts].map((row) => quantity("", row)),
    ...plainEntries(finding).map(([key, value]) => `${label(key)}: ${quantity(key, value)}`),
  ];
  return [
    `## ${escaped(finding.title)}`,
    finding.location && block(frameLines(finding.location)),
    `**What to do:** ${escaped(finding.advice)}`,
    facts.map((fact) => `- ${escaped(fact)}`).join("\n"),
    error &&
      block([...(error.frames ?? []).flatMap(frameLines), `${error.type}: ${error.message}`]),
    ...stacks.flatMap((group) => [
      `### ${sentence(ranks(group.ranks))}`,
      block(
        workingThreads(group.threads).flatMap((t) => [t.name, ...t.frames.flatMap(frameLines)]),
      ),
    ]),
    `<${sharedRoot}/${findingPath(run.id, finding.id)}>\n`,
  ]
    .filter(Boolean)
    .join("\n\n");
}

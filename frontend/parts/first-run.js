/** What an empty list of runs offers: commands that work as they are printed. */

import { button, el, emptyState } from "../lib/dom.js";
import { copy } from "../lib/page.js";
import { sharedRoot, viewer } from "./viewer.js";

/** @param {string} text */
const command = (text) =>
  el(
    "div.command",
    {},
    el("code", {}, text),
    button("Copy", () => copy(text)),
  );

function aboutTokens() {
  const asks =
    "A job needs an ingest token. The command asks for it, unless STALLWATCH_TOKEN is set.";
  return viewer.token_command
    ? [el("p", {}, `${asks} Make one on the server's machine:`), command(viewer.token_command)]
    : el("p", {}, `${asks} Whoever runs this server can make you one.`);
}

export function firstRun() {
  const isPlain = /^[\w:/.%-]+$/.test(sharedRoot);
  const server = isPlain ? sharedRoot : `'${sharedRoot.replaceAll("'", "%27")}'`;
  const line = (/** @type {string} */ verb) =>
    `${viewer.job_variables}stallwatch ${verb} --server ${server}`;
  return emptyState(
    "No runs yet",
    el("p", {}, "Put this in front of your training command. Your code needs no change."),
    command(`${line("run")} -- torchrun --nproc-per-node 4 train.py`),
    viewer.name !== null && aboutTokens(),
    el("p", {}, "Or watch a real job go wrong:"),
    command(line("demo")),
  );
}

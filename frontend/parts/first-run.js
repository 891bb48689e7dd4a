/** What an empty list of runs offers: a command that works as it is printed. */

import { button, el, emptyState } from "../lib/dom.js";
import { copy } from "../lib/page.js";

export function firstRun() {
  const root = document.baseURI.replace(/\/$/, "");
  const command = `stallwatch run --server ${root} -- torchrun --nproc-per-node 4 train.py`;
  return emptyState(
    "No runs yet",
    el("p", {}, "Put this in front of your training command. Your code needs no change."),
    el(
      "div.command",
      {},
      el("code", {}, command),
      button("Copy", () => copy(command)),
    ),
    el("p", {}, "Or watch a real job go wrong: ", el("code", {}, "stallwatch demo")),
  );
}

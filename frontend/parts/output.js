/** What the ranks printed: the latest lines as they come, or those around a moment. */

import { pushView } from "../lib/attempt.js";
import { button, el, render } from "../lib/dom.js";
import { counted, moment, number, ranks } from "../lib/format.js";
import { numberParameter, onAddressChange, parameter, setParameters } from "../lib/page.js";
import { isPrinting, onPrintChange } from "../lib/print.js";
import { get, getAtOnce } from "../lib/requests.js";
import { isReturning } from "../lib/scroll.js";
import { highlighted, MAX_SEARCH_CHARS, textParameter } from "../lib/search.js";

/** @typedef {import("../api.d.ts").Output} Output */
/** @typedef {import("../api.d.ts").OutputLine} Line */

const PAGE_LINES = 200;
const MAX_LINES = 2000;
const TYPING_MS = 250;
const REST_PER_WORK = 4; // so that a search in a long output leaves the server time for ingest
const UNSEEN_REST_MS = 5000;
const NEAR_END_PX = 24;
const US = 1e6;

/** @param {string} runId @param {import("../api.d.ts").RunFinding} finding */
export const outputPath = (runId, { attempt, opened_at }) =>
  `runs/${runId}?attempt=${attempt}&output_at=${opened_at}`;

/** @param {Line} line */
const printers = (line) =>
  line.ranks.flatMap(([first, last]) =>
    Array.from({ length: last - first + 1 }, (_, at) => first + at),
  );

/** @param {Output} output */
function matchCount({ matches, has_more_matches }) {
  if (matches === null) return "";
  const lines = counted(matches, "matching line");
  return has_more_matches ? `Over ${lines}` : lines;
}

/** @param {Line} line @param {string} search */
function content(line, search) {
  if (line.left_out) {
    const count = counted(line.left_out, "line");
    return el("em", {}, `About ${count} left out here: too much was printed at once.`);
  }
  const others = `  and the like on ${counted(line.alike, "more rank")}`;
  return [highlighted(line.text, search), line.alike > 0 && el("em", {}, others)];
}

/** @param {string} runId */
export function outputView(runId) {
  const search = /** @type {HTMLInputElement} */ (
    el("input", {
      type: "search",
      placeholder: "Search the output",
      "aria-label": "Search the output",
      maxlength: MAX_SEARCH_CHARS,
      value: textParameter("output_search"),
      oninput: afterTyping,
    })
  );
  const rank = /** @type {HTMLInputElement} */ (
    el("input.output-rank", {
      type: "number",
      min: 0,
      max: 2 ** 20 - 1,
      placeholder: "All ranks",
      "aria-label": "Rank whose output to show",
      value: numberParameter("output_rank"),
      oninput: afterTyping,
    })
  );
  const latest = button("Go to the latest", () => goTo({ output_at: null }), { hidden: true });
  const status = el("span.muted", { role: "status" });
  const pane = el("div.output-lines", { tabindex: 0, role: "group", "aria-label": "Output" });
  const node = el(
    "section.card.output",
    { id: "output" },
    el("div.toolbar", {}, el("h2", {}, "Output"), search, rank, latest, status),
    pane,
  );

  /** @type {Output} */
  let shown = {
    lines: [],
    has_earlier: false,
    has_later: false,
    has_removed: false,
    matches: null,
    has_more_matches: false,
  };
  /** @type {import("../api.d.ts").RunDetail | undefined} */
  let page;
  let markedAt = numberParameter("output_at", 9e9);
  let [isFollowing, isInSight] = [markedAt === null, false];
  let [restsUntil, loadedAt, typingTimer] = [0, 0, 0];
  let [loadedEdition, chosen] = ["", ""];
  let asking = new AbortController();
  // It stays where it was when the page was opened, or Back would return to another layout.
  const isWanted = history.state?.isOutputFirst ?? markedAt !== null;
  history.replaceState({ ...history.state, isOutputFirst: isWanted }, "");

  new IntersectionObserver((entries) => {
    isInSight = entries.some((entry) => entry.isIntersecting);
  }).observe(node);
  pane.addEventListener("scroll", () => {
    const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < NEAR_END_PX;
    isFollowing = isAtEnd && markedAt === null && !shown.has_later;
    latest.hidden = isFollowing;
  });

  const edition = () => `${page?.attempt?.number} ${page?.run.heard_at}`;

  /** Null if it failed, or a later request has overtaken it. @param {Record<string, number>} stretch */
  async function read(stretch) {
    asking.abort();
    asking = new AbortController();
    const { signal } = asking;
    let startedAt = performance.now();
    const onFailure = (/** @type {Error} */ error) => {
      startedAt = Number.POSITIVE_INFINITY; // waiting is not work, and needs no rest
      render(status, `The output did not load: ${error.message}. Trying again…`);
    };
    const ask = isPrinting() ? getAtOnce : get;
    const only = rank.value && rank.checkValidity() ? rank.valueAsNumber : null;
    const query = { attempt: page?.attempt?.number, search: search.value, rank: only, ...stretch };
    restsUntil = Number.POSITIVE_INFINITY;
    /** @type {Output | Error} */
    const reply = await ask(`api/ui/runs/${runId}/output`, query, { signal, onFailure }).catch(
      (error) => error,
    );
    if (signal.aborted) return null;
    restsUntil = performance.now() + REST_PER_WORK * (performance.now() - startedAt);
    render(
      status,
      reply instanceof Error ? `The output did not load: ${reply.message}` : matchCount(reply),
    );
    return reply instanceof Error ? null : reply;
  }

  /** @param {boolean} isAsked by the reader, who may otherwise have scrolled away meanwhile */
  async function load(isAsked) {
    const asOf = edition();
    const around = { at_us: Math.round((markedAt ?? 0) * US), after: PAGE_LINES };
    const reply = await read({ before: PAGE_LINES, ...(markedAt === null ? {} : around) });
    if (!(isAsked || (isFollowing && !isSelecting()))) return;
    [loadedEdition, loadedAt] = [asOf, performance.now()];
    if (!reply) return;
    [shown, isFollowing] = [reply, markedAt === null];
    draw();
    const mark = /** @type {HTMLElement | null} */ (pane.querySelector(".output-mark"));
    pane.scrollTop = mark ? mark.offsetTop - 0.7 * pane.clientHeight : pane.scrollHeight;
  }

  async function loadEarlier() {
    isFollowing = false;
    const reply = await read({ at_us: shown.lines[0].at_us, before: PAGE_LINES });
    if (!reply) return;
    const lines = [...reply.lines, ...shown.lines];
    const has_later = shown.has_later || lines.length > MAX_LINES;
    extend({ ...reply, lines: lines.slice(0, MAX_LINES), has_later }, shown.lines[0]);
  }

  async function loadLater() {
    const last = shown.lines[shown.lines.length - 1];
    const reply = await read({ at_us: last.at_us + 1, before: 0, after: PAGE_LINES });
    if (!reply) return;
    const lines = [...shown.lines, ...reply.lines];
    const has_earlier = shown.has_earlier || lines.length > MAX_LINES;
    extend({ ...reply, lines: lines.slice(-MAX_LINES), has_earlier }, last);
  }

  /** @param {Output} longer @param {Line} anchor stays where it is on the screen */
  function extend(longer, anchor) {
    const place = () =>
      pane.querySelector(`[data-at="${anchor.at_us}"]`)?.getBoundingClientRect().top ?? 0;
    const before = place();
    shown = longer;
    draw();
    pane.scrollTop += place() - before;
  }

  /** @param {import("../lib/page.js").Changes} changes */
  function goTo(changes) {
    const before = chosen;
    if (page) pushView(page, changes);
    if (chosen === before) load(true);
  }

  function afterTyping() {
    clearTimeout(typingTimer);
    const keep = () => setParameters({ output_search: search.value, output_rank: rank.value });
    typingTimer = setTimeout(keep, TYPING_MS);
  }

  /** Loads what the address asks for, unless that is shown already. */
  function followChoice() {
    if (!page) return;
    const choices = ["output_at", "output_search", "output_rank"].map((name) => parameter(name));
    const [before, attempt] = [chosen, `${page.attempt?.number} `];
    chosen = attempt + JSON.stringify(choices);
    if (chosen === before) return;
    if (!before.startsWith(attempt)) render(pane);
    markedAt = numberParameter("output_at", 9e9);
    load(true).then(() => {
      if (!before && markedAt !== null && !isReturning()) node.scrollIntoView({ block: "nearest" });
    });
  }

  /** @param {Line} line */
  function row(line) {
    const all = printers(line);
    const isAll = all.length > 1 && all.length === page?.run.world_size;
    const showContext = () => {
      search.value = "";
      goTo({ output_at: line.at_us / US, output_search: null });
    };
    return el(
      `div.output-line${line.is_stderr ? ".stderr" : ""}`,
      { "data-at": line.at_us, "data-key": line.at_us },
      button(moment(line.at_us / US), showContext, { title: "Show the lines around this one" }),
      el(
        "span.output-ranks",
        { title: `${ranks(all)}${line.is_stderr ? ", on stderr" : ""}` },
        isAll ? `all ${number(all.length)} ranks` : ranks(all),
      ),
      el("span.output-text", {}, content(line, search.value)),
    );
  }

  function whyEmpty() {
    if (shown.matches !== null) return "No line holds this text.";
    if (rank.value) return `Rank ${rank.value} has sent no output.`;
    return (
      "No output has arrived. This shows what the ranks print from Python, " +
      "unless STALLWATCH_OUTPUT is off or their agent is too old."
    );
  }

  function draw() {
    const { lines, has_earlier, has_later, has_removed } = shown;
    const note = (/** @type {import("../lib/dom.js").Child} */ child) =>
      el("p.output-note", {}, child);
    const rows = lines.map(row);
    if (markedAt !== null && lines.length) {
      const markUs = Math.round(markedAt * US);
      const at = lines.filter((line) => line.at_us < markUs).length;
      const found = page?.findings.find((finding) => finding.opened_at === markedAt);
      const isInRange = (at > 0 || !has_earlier) && (at < lines.length || !has_later);
      const label = `${moment(markedAt)}${found ? ` · Found: ${found.title}` : ""}`;
      if (isInRange) rows.splice(at, 0, el("p.output-mark", {}, label));
    }
    const mayGrow = markedAt !== null && ["running", "hung"].includes(`${page?.run.state}`);
    latest.hidden = isFollowing;
    render(
      pane,
      el(
        "div",
        {},
        has_earlier && note(button("Earlier lines", loadEarlier)),
        !has_earlier &&
          has_removed &&
          note("Older lines were removed, for their age or to save space."),
        !lines.length && (shown.matches !== null || !has_removed) && note(whyEmpty()),
      ),
      el("div", {}, rows),
      lines.length > 0 && (has_later || mayGrow) && note(button("Later lines", loadLater)),
    );
  }

  /** @param {import("../api.d.ts").RunDetail} detail */
  function update(detail) {
    page = detail;
    followChoice();
    const dueAt = Math.max(restsUntil, isInSight ? 0 : loadedAt + UNSEEN_REST_MS);
    if (performance.now() >= dueAt && isBehind()) load(false);
  }

  const isBehind = () => page && isFollowing && !isSelecting() && edition() !== loadedEdition;

  function isSelecting() {
    const selection = getSelection();
    return selection?.type === "Range" && pane.contains(selection.anchorNode);
  }

  addEventListener("popstate", () => {
    clearTimeout(typingTimer);
    search.value = textParameter("output_search");
    rank.value = `${numberParameter("output_rank") ?? ""}`;
  });
  onAddressChange(followChoice);
  onPrintChange(() => isPrinting() && isBehind() && load(false));
  return { node, update, isWanted };
}

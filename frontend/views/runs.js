import { button, el, emptyState, render, select, table } from "../lib/dom.js";
import { ago, counted, milliseconds, number, sentence, UNKNOWN, words } from "../lib/format.js";
import { follow } from "../lib/live.js";
import {
  numberParameter,
  parameter,
  pushParameters,
  setParameters,
  setTitle,
  toast,
} from "../lib/page.js";
import { fold, MAX_SEARCH_CHARS, textParameter } from "../lib/search.js";
import { steadyRows } from "../lib/steady-rows.js";
import { findingPath, icon, stateBadge, tag } from "../parts/badges.js";
import { firstRun } from "../parts/first-run.js";
import { deleteRuns, tagLinks } from "../parts/housekeeping.js";
import { lossCell, progressCell } from "../parts/training.js";
import { viewer } from "../parts/viewer.js";

/** @typedef {import("../api.d.ts").RunRow} RunRow */
/** @typedef {import("../api.d.ts").RunList} RunList */

const STATES = ["trouble", "running", "hung", "no_contact", "failed", "finished", "stopped"];
const HEADINGS = [
  "Run",
  "State",
  "Findings",
  "Progress",
  "#Loss",
  "#GPUs",
  "#Steps",
  "#Steps/s",
  "Step time",
  "Started",
];
const MAX_PAGE = 1e6;
const TYPING_MS = 200;
const SPARK = { width: 104, height: 26 };

/** @param {number[]} values */
function sparkline(values) {
  if (values.length < 2) return UNKNOWN;
  const top = Math.max(...values);
  const points = values.map((value, at) => [
    ((SPARK.width * at) / (values.length - 1)).toFixed(1),
    (SPARK.height - (value / (top || 1)) * (SPARK.height - 4)).toFixed(1),
  ]);
  const said = `Step time from ${milliseconds(Math.min(...values))} to ${milliseconds(top)}`;
  return el(
    "svg.sparkline",
    { ...SPARK, role: "img", "aria-label": said },
    el("path", { d: `M0,${SPARK.height} ${points.join(" ")} V${SPARK.height}` }),
    el("polyline", { points: points.join(" ") }),
  );
}

/** @param {RunRow} run */
function findingsCell({ id, findings, verdict }) {
  const first = findings.find((finding) => finding.id === verdict.finding_id) ?? findings[0];
  if (verdict.advice) return el("div.finding-link", {}, icon(verdict.tone), verdict.title);
  if (!first) return el("span.muted", {}, "None open");
  const link = el(
    `div.finding-link${first.severity === "info" ? ".minor" : ""}`,
    {},
    icon(first.severity),
    el("a", { href: findingPath(id, first.id) }, first.title),
    findings.length > 1 && tag(`+${findings.length - 1}`),
  );
  return [
    link,
    first.closing && el("small", {}, [first.closing, first.cost].filter(Boolean).join(" · ")),
  ];
}

/** @param {RunRow} run @param {number} now @param {HTMLElement} tick */
function row(run, now, tick) {
  // A rate from before the trouble would make a hung run look live.
  const stalled = run.state === "hung" ? "0" : UNKNOWN;
  const rate = run.state === "running" && run.steps_per_s ? number(run.steps_per_s) : stalled;
  return [
    el(
      "div.ticked",
      {},
      tick,
      el(
        "div",
        {},
        el("a.run-name", { href: `runs/${run.id}`, title: run.note || null }, run.name),
        run.muted && tag("Muted"),
        tagLinks(run),
        el("small", {}, [run.project, run.owner].filter(Boolean).join(" · ")),
      ),
    ),
    stateBadge(run.state, run.verdict),
    findingsCell(run),
    progressCell(run.training),
    lossCell(run.training),
    [
      run.gpus ? number(run.gpus) : UNKNOWN,
      el("small", {}, run.simulated ? "simulated" : counted(run.world_size, "rank")),
    ],
    number(run.steps),
    rate,
    sparkline(run.step_ms),
    el("span.muted.unbroken", {}, ago(run.started_at, now)),
  ];
}

/** @typedef {{search: string, project: string, state: string, page: number}} Choice */

/** @param {Partial<Choice>} changes */
const asParameters = ({ page = 1, ...filters }) => ({ ...filters, page: page > 1 ? page : null });

/** Also corrects the address, so that it names no filter that is not on. @returns {Choice} */
function readChoice() {
  const state = parameter("state");
  if (state && !STATES.includes(state)) toast("This link names an unknown state. Any is shown.");
  const choice = {
    search: textParameter("search"),
    project: textParameter("project"),
    state: STATES.includes(state) ? state : "",
    page: Math.min(Math.floor(numberParameter("page", Infinity) ?? 1) || 1, MAX_PAGE),
  };
  setParameters(asParameters(choice));
  return choice;
}

/** Each leads to the runs that it counts. @param {RunList["counts"]} counts */
function tallies({ trouble, running, all }) {
  /** @param {number} count @param {string} text @param {string} query */
  const tally = (count, text, query) =>
    el(count ? "a" : "span", { href: count > 0 && `./${query}` }, `${number(count)} ${text}`);
  return el(
    "p.muted.tallies",
    {},
    trouble ? tally(trouble, "in trouble", "?state=trouble") : "None in trouble",
    [" · ", tally(running, "running", "?state=running"), " · ", tally(all, "in all", "")],
  );
}

/** @param {HTMLElement} main */
export function showRuns(main) {
  const [head, filters, list] = [el("div.page-head"), el("div.actions"), el("div")];
  const [status, actions] = [el("span.muted", { role: "status" }), el("div.actions")];
  let choice = readChoice();
  /** @type {RunList | undefined} the reply to this choice, once it has come */
  let latest;
  /** @type {string[]} */
  let projects = [];
  let stop = () => {};
  let [typing, isEditing] = [0, false];
  /** @type {Set<string>} */
  const ticked = new Set();
  const steady = steadyRows(list, redraw);
  const search = /** @type {HTMLInputElement} */ (
    el("input", {
      type: "search",
      placeholder: "Search by name, tag, note, owner or project",
      "aria-label": "Search runs",
      maxlength: MAX_SEARCH_CHARS,
      autocomplete: "off",
      oninput: () => {
        clearTimeout(typing);
        typing = setTimeout(applySearch, TYPING_MS);
      },
      // Enter or leaving the field ends a search. Until then, all typing is one step of the history.
      onchange: () => {
        applySearch();
        isEditing = false;
      },
    })
  );
  const toolbar = el("div.toolbar", { hidden: true }, search, filters, status, actions);
  main.replaceChildren(head, toolbar, list);

  function applySearch() {
    clearTimeout(typing);
    if (search.value === choice.search) return;
    change({}, !isEditing);
    isEditing = true;
  }

  /** @param {Partial<Choice>} changes @param {boolean} isStep whether Back undoes it */
  function change(changes, isStep = true) {
    (isStep ? pushParameters : setParameters)(asParameters({ search: search.value, ...changes }));
    isEditing = false;
    load();
  }

  function load() {
    [choice, latest] = [readChoice(), undefined];
    steady.forget();
    showFilters();
    stop();
    stop = follow("api/ui/live/runs", choice, show);
  }

  function followAddress() {
    clearTimeout(typing);
    isEditing = false;
    load();
    search.value = choice.search;
  }

  function redraw() {
    if (latest) show(latest);
  }

  /** @param {number} pages */
  function pager(pages) {
    const { page } = choice;
    /** A second press may come before the reply to the first. @param {number} by */
    function turn(by) {
      const next = choice.page + by;
      if (next >= 1 && next <= pages) change({ page: next });
    }
    return el(
      "nav.pager",
      { "aria-label": "Pages" },
      button("Previous", () => turn(-1), { disabled: page < 2 }),
      el("span.muted", {}, `Page ${number(page)} of ${number(pages)}`),
      button("Next", () => turn(1), { disabled: page >= pages }),
    );
  }

  /** @param {RunRow} run */
  const tick = (run) =>
    el("input", {
      type: "checkbox",
      "aria-label": `Select ${run.name}`,
      checked: ticked.has(run.id),
      onchange: (/** @type {any} */ { target }) => {
        if (target.checked) ticked.add(run.id);
        else ticked.delete(run.id);
        redraw();
      },
    });

  /** @param {RunRow[]} runs those that are ticked */
  function actionsOn(runs) {
    const [a, b] = runs.toSorted((one, other) => one.started_at - other.started_at);
    return [
      runs.length === 2 && el("a.button", { href: `compare?a=${a.id}&b=${b.id}` }, "Compare"),
      runs.length > 0 &&
        viewer.is_admin &&
        button(`Delete ${counted(runs.length, "run")}`, () => deleteRuns(runs, load)),
    ];
  }

  const isFiltered = () => Boolean(fold(choice.search).trim() || choice.state || choice.project);

  function clearFilters() {
    search.value = "";
    change({ state: "", project: "" });
    search.focus();
  }

  function showFilters() {
    /** @param {"state" | "project"} name @param {string[]} values @param {(value: string) => string} text */
    const filter = (name, values, text) =>
      select(
        sentence(name),
        // The chosen one is there even if no run has it.
        [...new Set(["", ...values, choice[name]])].map((v) => [v, v ? text(v) : `Any ${name}`]),
        choice[name],
        (value) => change({ [name]: value }),
      );
    render(
      filters,
      filter("state", STATES, (state) => sentence(words(state))),
      filter("project", projects, String),
      isFiltered() && button("Clear filters", clearFilters),
    );
  }

  /** @param {RunList} data */
  function show(data) {
    const { counts, matches, page_size, now } = data;
    const pages = Math.max(1, Math.ceil(matches / page_size));
    if (choice.page > pages) {
      setParameters(asParameters({ page: pages }));
      return load();
    }
    [latest, projects] = [data, data.projects];
    setTitle("Runs", counts.trouble ? `${counts.trouble} in trouble` : "");
    render(head, el("div", {}, el("h1", {}, "Runs"), counts.all > 0 && tallies(counts)));
    toolbar.hidden = !counts.all && !isFiltered();
    showFilters();
    render(status, isFiltered() && counted(matches, "matching run"));
    const runs = steady.order(data.runs).slice(0, page_size);
    render(actions, actionsOn(runs.filter((run) => ticked.has(run.id))));
    const rows = runs.map((run) => row(run, now, tick(run)));
    const ids = runs.map((run) => run.id);
    const none = counts.all
      ? emptyState("No run matches", "Try fewer words or filters.")
      : firstRun();
    const found = el("div.card.flush.runs", {}, table("Runs", HEADINGS, rows, ids));
    render(list, rows.length ? found : none, pages > 1 && pager(pages));
  }

  addEventListener("popstate", followAddress);
  followAddress();
}

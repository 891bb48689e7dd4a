import { button, el, emptyState, render, select, table } from "../lib/dom.js";
import { ago, counted, milliseconds, number, sentence, UNKNOWN, words } from "../lib/format.js";
import { follow } from "../lib/live.js";
import { numberParameter, parameter, setParameters, setTitle } from "../lib/page.js";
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
const MAX_SEARCH_CHARS = 200;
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
  return el(
    `div.finding-link${first.severity === "info" ? ".minor" : ""}`,
    {},
    icon(first.severity),
    el("a", { href: findingPath(id, first.id) }, first.title),
    findings.length > 1 && tag(`+${findings.length - 1}`),
  );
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
    stateBadge(run.state),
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

const choice = () => ({
  search: parameter("search").slice(0, MAX_SEARCH_CHARS),
  project: parameter("project").slice(0, MAX_SEARCH_CHARS),
  state: STATES.includes(parameter("state")) ? parameter("state") : "",
  page: Math.floor(numberParameter("page", 1e6) ?? 1) || 1,
});

/** @param {HTMLElement} main */
export function showRuns(main) {
  const [head, filters, list] = [el("div.page-head"), el("div.actions"), el("div")];
  let stop = () => {};
  let typing = 0;
  /** @type {Set<string>} */
  const ticked = new Set();
  const search = el("input", {
    type: "search",
    placeholder: "Search by name, tag, note, owner or project",
    "aria-label": "Search runs",
    maxlength: MAX_SEARCH_CHARS,
    value: choice().search,
    oninput: (/** @type {any} */ { target }) => {
      clearTimeout(typing);
      typing = setTimeout(() => change({ search: target.value }), TYPING_MS);
    },
  });
  const toolbar = el("div.toolbar", { hidden: true }, search, filters);
  main.replaceChildren(head, toolbar, list);

  /** @param {Record<string, string | number | null>} changes */
  function change(changes) {
    setParameters({ page: null, ...changes });
    stop();
    stop = follow("api/ui/live/runs", choice(), show);
  }

  /** @param {RunList} data */
  function pager({ matches, page_size }) {
    const [{ page }, pages] = [choice(), Math.ceil(matches / page_size)];
    if (pages < 2 && page < 2) return null;
    return el(
      "nav.pager",
      { "aria-label": "Pages" },
      button("Previous", () => change({ page: Math.min(page - 1, pages) }), { disabled: page < 2 }),
      el("span.muted", {}, `Page ${page} of ${pages}`),
      button("Next", () => change({ page: page + 1 }), { disabled: page >= pages }),
    );
  }

  /** @param {RunRow} run @param {RunList} data */
  const tick = (run, data) =>
    el("input", {
      type: "checkbox",
      "aria-label": `Select ${run.name}`,
      "data-key": run.id, // rows move, and a tick must not pass to another run
      checked: ticked.has(run.id),
      onchange: (/** @type {any} */ { target }) => {
        if (target.checked) ticked.add(run.id);
        else ticked.delete(run.id);
        show(data);
      },
    });

  /** @param {RunRow[]} runs those that are ticked */
  function actionsOn(runs) {
    const [a, b] = runs.toSorted((one, other) => one.started_at - other.started_at);
    return [
      runs.length === 2 && el("a.button", { href: `compare?a=${a.id}&b=${b.id}` }, "Compare"),
      runs.length > 0 &&
        viewer.is_admin &&
        button(`Delete ${counted(runs.length, "run")}`, () => deleteRuns(runs, () => change({}))),
    ];
  }

  /** @param {RunList} data */
  function show(data) {
    const { counts, runs, now } = data;
    const trouble = counts.trouble ? `${counts.trouble} in trouble` : "";
    setTitle("Runs", trouble);
    const tallies = [
      trouble || "None in trouble",
      `${counts.running} running`,
      `${counts.all} in all`,
    ];
    const summary = counts.all > 0 && el("p.muted", {}, tallies.join(" · "));
    render(head, el("div", {}, el("h1", {}, "Runs"), summary));
    toolbar.hidden = !counts.all;
    /** @param {"state" | "project"} name @param {string[]} values @param {(value: string) => string} text */
    const filter = (name, values, text) =>
      select(
        sentence(name),
        ["", ...values].map((value) => [value, value ? text(value) : `Any ${name}`]),
        choice()[name],
        (value) => change({ [name]: value }),
      );
    render(
      filters,
      filter("state", STATES, (state) => sentence(words(state))),
      filter("project", data.projects, String),
      actionsOn(runs.filter((run) => ticked.has(run.id))),
    );
    const rows = runs.map((run) => row(run, now, tick(run, data)));
    const none = counts.all
      ? emptyState("No run matches", "Try fewer words or filters.")
      : firstRun();
    const found = rows.length ? el("div.card.flush.runs", {}, table("Runs", HEADINGS, rows)) : none;
    render(list, found, pager(data));
  }

  stop = follow("api/ui/live/runs", choice(), show);
}

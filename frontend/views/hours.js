import { el, emptyState, render, select, table } from "../lib/dom.js";
import { counted, number, sentence } from "../lib/format.js";
import { pollAddress } from "../lib/live.js";
import { numberParameter, parameter, pushParameters, setTitle } from "../lib/page.js";
import { breakdown, hoursBar, inUnit, largestLoss, percent, spentOf } from "../parts/hours.js";

/** @typedef {import("../api.d.ts").HoursPage} HoursPage */

const DAY_S = 86_400;
const DAYS = [1, 7, 30, 90, 365];
const DEFAULT_DAYS = 7;
const REFRESH_MS = 10_000;
const MAX_PROJECT_CHARS = 200;
const HEADINGS = ["Run", "#Time", "#Lost", "Largest loss", "Where it went"];

/** The last `days`, unless the address has `since`. */
function choice() {
  const [since, until] = [numberParameter("since"), numberParameter("until")];
  const days = numberParameter("days", 3650) || DEFAULT_DAYS;
  return { project: parameter("project").slice(0, MAX_PROJECT_CHARS), since, until, days };
}

/** @param {number} at */
const when = (at) =>
  new Date(at * 1000).toLocaleString([], {
    dateStyle: "medium",
    timeStyle: "short",
    hourCycle: "h23",
  });

/** As a date field holds it, in the browser's time zone. @param {number} at */
const dayOf = (at) => new Date(at * 1000).toLocaleDateString("sv");

/** @param {HoursPage} page */
function runsOf({ runs, run_count }) {
  const rows = runs.flatMap((run) =>
    spentOf(run).map((spent) => [
      [el("a.run-name", { href: `runs/${run.id}` }, run.name), el("small", {}, run.project)],
      inUnit(spent, spent.tally.total),
      [inUnit(spent, spent.tally.lost), el("small", {}, percent(spent.tally.lost, spent.tally))],
      largestLoss(spent.tally),
      hoursBar(spent.tally),
    ]),
  );
  const keys = runs.flatMap((run) => spentOf(run).map(() => run.id));
  const some = runs.length < run_count && `${runs.length} of ${number(run_count)}`;
  return [
    el("div.section-head", {}, el("h2", {}, "Runs that lost most"), el("span.muted", {}, some)),
    el("div.card.flush", {}, table("Runs that lost most", HEADINGS, rows, keys)),
  ];
}

/** @param {HTMLElement} main */
export function showHours(main) {
  const [head, body] = [el("div.page-head"), el("div.hours")];
  main.replaceChildren(head, body);
  setTitle("Hours");

  /** A last day counts in full. @param {string} label @param {"since" | "until"} end @param {HoursPage} page */
  function dayField(label, end, page) {
    const onchange = (/** @type {any} */ { target }) => {
      const day = new Date(`${target.value}T00:00`);
      if (end === "until") day.setDate(day.getDate() + 1);
      const at = day.getTime() / 1000;
      if (at > 0) pushParameters({ since: choice().since ?? page.since, days: null, [end]: at });
    };
    const value = dayOf(end === "until" ? page.until - 3600 : page.since);
    return el("input", { type: "date", "aria-label": label, value, onchange, "data-key": end });
  }

  /** @param {HoursPage} page */
  function controls(page) {
    const { project, since, days } = choice();
    const projects = [...new Set(["", ...page.projects, project])];
    /** @type {[string, string][]} */
    const periods = [...new Set([...DAYS, days])].map((count) => [
      `${count}`,
      count === 1 ? "Last 24 hours" : `Last ${count} days`,
    ]);
    return el(
      "div.actions",
      {},
      select(
        "Project",
        projects.map((name) => [name, name || "All projects"]),
        project,
        (name) => pushParameters({ project: name }),
      ),
      select(
        "Period",
        [...periods, ["", "Choose days"]],
        since === null ? `${days}` : "",
        (count) => pushParameters({ days: count, since: count ? null : page.since, until: null }),
      ),
      since !== null && [dayField("First day", "since", page), dayField("Last day", "until", page)],
    );
  }

  /** @param {HoursPage} page */
  function show(page) {
    const about = `${when(page.since)} to ${when(page.until)} · ${counted(page.run_count, "run")}`;
    const title = el("div", {}, el("h1", {}, "Where the hours went"), el("p.muted", {}, about));
    render(head, title, controls(page));
    const waiting = `Still being counted, and not included yet: ${counted(page.uncounted_runs, "run")}.`;
    render(
      body,
      el("p.muted.pending", {}, page.uncounted_runs > 0 && waiting),
      page.run_count
        ? [spentOf(page).map((spent) => el("section.card", {}, breakdown(spent))), runsOf(page)]
        : emptyState("No hours in this period", "Try a longer period or another project."),
    );
  }

  /** @param {string} reason */
  function showNothing(reason) {
    const back = el("a", { href: "hours" }, "Show the last week");
    render(body, emptyState("The hours could not be read", el("p", {}, sentence(reason)), back));
  }

  function query() {
    const { project, since, until, days } = choice();
    const first = since ?? Math.max(0, (until ?? Date.now() / 1000) - days * DAY_S);
    return { project, since: first, until };
  }

  pollAddress("api/ui/hours", {
    choice,
    query,
    everyMs: REFRESH_MS,
    onData: show,
    onNoData: showNothing,
  });
}

/** Alerts that have not arrived: nothing else would tell anyone. */

import { button, el, render } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { get, post } from "../lib/requests.js";
import { findingPath, icon } from "./badges.js";
import { mayTriage, viewer } from "./viewer.js";

/** @typedef {import("../api.d.ts").Failure} Failure */
/** @typedef {import("../api.d.ts").FailedAlerts} FailedAlerts */
/** @typedef {(action: "retry" | "dismiss", alerts: Failure[]) => void} Act */

const POLL_MS = 2000;
const SHOWN_ROWS = 3;
const OUTLOOKS = {
  waiting: "The server keeps trying.",
  failed: "",
  unconfirmed: "It may have arrived, so it is not sent again unless you retry.",
};

/** @param {Failure} alert */
const mayAct = (alert) => (alert.run_id ? mayTriage(alert) : viewer.is_server_admin);

/** @param {Failure[]} alerts @param {string[]} routes @param {Act} act @param {string} suffix */
function buttons(alerts, routes, act, suffix = "") {
  const own = alerts.filter(mayAct);
  const routed = own.filter((alert) => routes.includes(alert.destination));
  return el(
    "span.actions",
    {},
    routed.length > 0 && button(`Retry${suffix}`, () => act("retry", routed)),
    own.length > 0 && button(`Dismiss${suffix}`, () => act("dismiss", own)),
  );
}

/** @param {Failure} alert @param {string[]} routes @param {Act} act */
function row(alert, routes, act) {
  const { run_id, finding_id, title, destination } = alert;
  const run = run_id && [el("a", { href: `runs/${run_id}` }, alert.run_name), ": "];
  const about =
    run_id && finding_id ? el("a", { href: findingPath(run_id, finding_id) }, title) : title;
  const note = alert.is_all_clear ? " (its closing message)" : alert.is_over && " (over by now)";
  const outlook = routes.includes(destination)
    ? OUTLOOKS[alert.state]
    : "The server no longer has that route.";
  const why = el("div.why", {}, `To ${destination}: ${alert.error}. ${outlook}`);
  return el(
    "li",
    { "data-key": alert.key },
    el("div", {}, run, about, note, why),
    buttons([alert], routes, act),
  );
}

/** @param {FailedAlerts} reply @param {Act} act @param {string} problem */
function notice({ alerts, routes, is_cut }, act, problem) {
  const count = `${is_cut ? "At least " : ""}${counted(alerts.length, "alert")}`;
  const isSure = alerts.some((alert) => alert.state !== "unconfirmed");
  const heading = `${count} ${isSure ? "could not be delivered" : "may not have arrived"}`;
  const list = (/** @type {Failure[]} */ some) =>
    el(
      "ul",
      {},
      some.map((alert) => row(alert, routes, act)),
    );
  const rest = alerts.slice(SHOWN_ROWS);
  return el(
    "section.notice",
    { "aria-label": "Undelivered alerts" },
    el(
      "div.heading",
      {},
      el("strong", { role: "status" }, icon("warning"), heading),
      alerts.length > 1 && buttons(alerts, routes, act, " all"),
    ),
    list(alerts.slice(0, SHOWN_ROWS)),
    rest.length > 0 && el("details", {}, el("summary", {}, `${rest.length} more`), list(rest)),
    problem && el("p", { role: "alert" }, problem),
  );
}

/** @param {HTMLElement} main @param {string | undefined} runId only this run's, if given */
export function watchFailedAlerts(main, runId) {
  const node = el("div", { id: "failed-alerts" });
  main.prepend(node);
  let [problem, asked] = ["", 0];
  /** @type {FailedAlerts | null} */
  let known = null;

  async function check() {
    const own = ++asked;
    // If this fails, the connection's banner tells of it.
    const reply = await get("api/ui/alerts/failed", { run: runId || null }).catch(() => known);
    if (own !== asked) return;
    known = reply;
    if (!known?.alerts.length) problem = "";
    render(node, known && known.alerts.length > 0 && notice(known, act, problem));
  }

  /** @type {Act} */
  async function act(action, alerts) {
    problem = await post(`api/ui/alerts/${action}`, { keys: alerts.map(({ key }) => key) }).then(
      () => "",
      (error) => `Could not ${action}: ${error.message}`,
    );
    await check();
  }

  const poll = () => check().finally(() => setTimeout(poll, POLL_MS));
  poll();
}

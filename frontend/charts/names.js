/** The search among a run's logged names. Each can be reached, but only some are drawn at a time. */

import { button, el, render } from "../lib/dom.js";
import { counted, number } from "../lib/format.js";
import { numberParameter, parameter, setParameters } from "../lib/page.js";
import { fold } from "../lib/search.js";

const AT_A_TIME = 12;

export function nameSearch() {
  const field = el("input.last", {
    type: "search",
    placeholder: "Search by name",
    "aria-label": "Search logged values",
    value: parameter("logged"),
    oninput: (/** @type {any} */ { target }) =>
      setParameters({ logged: target.value, logged_count: null }),
  });
  addEventListener("popstate", () => Reflect.set(field, "value", parameter("logged")));
  const footer = el("p.pager");

  /** @param {import("../api.d.ts").Chart[]} charts */
  function choose(charts) {
    const wanted = fold(parameter("logged")).trim();
    const found = charts.filter(({ column }) => fold(column).includes(wanted));
    const limit = Math.max(Math.floor(numberParameter("logged_count") ?? 0), AT_A_TIME);
    const more = () => setParameters({ logged_count: limit + AT_A_TIME });
    field.hidden = charts.length <= AT_A_TIME && !wanted && field !== document.activeElement;
    render(
      footer,
      wanted && !found.length && el("span.muted", {}, "No other logged name matches."),
      wanted &&
        found.length > 0 &&
        found.length <= limit &&
        el("span.muted", {}, counted(found.length, "matching name")),
      found.length > limit && [
        el("span.muted", {}, `${number(limit)} of ${counted(found.length, "name")}`),
        button("Show more", more),
      ],
    );
    return found.slice(0, limit);
  }
  return { field, footer, choose };
}

/** The search among a run's logged names. Each can be reached, but only some are drawn at a time. */

import { button, el, render } from "../lib/dom.js";
import { counted, number } from "../lib/format.js";
import { parameter, setParameters } from "../lib/page.js";
import { fold } from "../lib/search.js";

const AT_A_TIME = 12;

/** @param {() => void} onChange */
export function nameSearch(onChange) {
  let limit = AT_A_TIME;
  const field = el("input.last", {
    type: "search",
    placeholder: "Search by name",
    "aria-label": "Search logged values",
    value: parameter("logged"),
    oninput: (/** @type {any} */ { target }) => {
      setParameters({ logged: target.value });
      limit = AT_A_TIME;
      onChange();
    },
  });
  const footer = el("p.pager");

  /** @param {import("../api.d.ts").Chart[]} charts */
  function choose(charts) {
    const wanted = fold(parameter("logged")).trim();
    const found = charts.filter(({ column }) => fold(column).includes(wanted));
    const more = () => {
      limit += AT_A_TIME;
      onChange();
    };
    field.hidden = charts.length <= AT_A_TIME && !wanted;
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

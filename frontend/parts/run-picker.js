/** A menu of runs, with a search through all of them. */

import { el, render, select } from "../lib/dom.js";
import { counted, moment, number } from "../lib/format.js";
import { followAddress } from "../lib/live.js";
import { onAddressChange, parameter, pushParameters, setParameters } from "../lib/page.js";
import { fold, MAX_SEARCH_CHARS, textParameter } from "../lib/search.js";

/** @typedef {import("../api.d.ts").RunChoices} RunChoices */
/** @typedef {import("../api.d.ts").ComparedRun} ComparedRun */

const TYPING_MS = 200;

/** @param {import("../api.d.ts").Run} run @returns {[string, string]} */
const option = (run) => [
  run.id,
  [run.name, ...run.tags, counted(run.world_size, "rank"), moment(run.started_at)].join(" · "),
];

/** @param {"a" | "b"} name of its parameter in the page's address */
export function runPicker(name) {
  const [letter, attempt, search] = [name.toUpperCase(), `attempt_${name}`, `search_${name}`];
  const menus = el("div.menus");
  /** @type {Pick<RunChoices, "runs" | "matches">} */
  let found = { runs: [], matches: 0 };
  /** @type {ComparedRun | undefined} */
  let compared;
  let [typing, sought] = [0, ""];

  function show(side = compared) {
    const id = parameter(name);
    compared = side?.run.id === id ? side : undefined;
    const options = found.runs.toSorted((a, b) => b.started_at - a.started_at).map(option);
    if (id && !found.runs.some((run) => run.id === id)) {
      options.unshift(compared ? option(compared.run) : [id, id]);
    }
    const some = found.matches > found.runs.length ? `${found.runs.length} of ` : "";
    const prompt = `Choose among ${some}${counted(found.matches, "run")}`;
    /** @type {[string, string][]} */
    const attempts = Array.from({ length: compared?.attempts ?? 0 }, (_, at) => [
      `${at}`,
      `Attempt ${number(at)}`,
    ]);
    render(
      menus,
      select(`Run ${letter}`, [["", prompt], ...options], id, (value) =>
        pushParameters({ [name]: value, [attempt]: null }),
      ),
      attempts.length > 1 &&
        select(`Attempt of ${letter}`, attempts, `${compared?.attempt}`, (value) =>
          pushParameters({ [attempt]: value }),
        ),
    );
    const matches = `${counted(found.matches, "run")} in the menu`;
    render(status, sought && (found.matches ? (some ? prompt : matches) : "No run matches"));
  }

  const words = () => textParameter(search);
  followAddress(
    "api/ui/live/choices",
    () => ({ words: words() }),
    (/** @type {RunChoices} */ data) => {
      [found, sought] = [data, fold(words()).trim()];
      show();
    },
  );
  const status = el("small", { role: "status" });
  const field = el("input", {
    type: "search",
    placeholder: "Search runs",
    "aria-label": `Search for ${letter}`,
    maxlength: MAX_SEARCH_CHARS,
    oninput: (/** @type {any} */ { target }) => {
      clearTimeout(typing);
      typing = setTimeout(() => setParameters({ [search]: target.value }), TYPING_MS);
    },
    value: words(),
  });
  addEventListener("popstate", () => Reflect.set(field, "value", words()));
  onAddressChange(show);
  show();
  return { node: el("div.picker", {}, el("strong", {}, letter), field, menus, status), show };
}

import { button, el, render } from "../lib/dom.js";
import { setTitle } from "../lib/page.js";
import { get, upload } from "../lib/requests.js";
import { icon } from "../parts/badges.js";
import { findingBody } from "../parts/verdict.js";

const PATH = "api/ui/explain";

/** @param {import("../parts/badges.js").Tone} tone @param {string} text */
function message(tone, text) {
  const [title, ...rest] = text.replaceAll("`", "").split("\n");
  return el(
    `section.card.verdict.${tone}`,
    {},
    el(
      "div.summary",
      {},
      el("h2", {}, icon(tone), title),
      rest.map((line) => el("p.muted", {}, line)),
    ),
  );
}

/** @param {import("../api.d.ts").Explanation} explanation */
const cards = ({ findings, summary }) => [
  summary && message("neutral", summary),
  ...findings.map((finding) =>
    el(
      `section.card.verdict.${finding.severity}`,
      { "data-key": finding.id },
      findingBody(
        { ...finding, attempt: 0, current: true, closing: null, cost: null },
        null,
        false,
      ),
    ),
  ),
];

/** @param {HTMLElement} main */
export function showExplain(main) {
  setTitle("Explain a log");
  const field = /** @type {HTMLTextAreaElement} */ (
    el("textarea", {
      "aria-label": "The log",
      placeholder: "Paste the job's output, with its stderr, or drop its file on this page",
      spellcheck: "false",
      autocomplete: "off", // or the browser would keep the text
      wrap: "off",
    })
  );
  const picker = /** @type {HTMLInputElement} */ (el("input", { type: "file", hidden: "" }));
  const [terms, source] = [el("p.muted"), el("span.muted", { role: "status" })];
  const results = el("div.explained", { "aria-live": "polite" });
  let maxMib = Number.POSITIVE_INFINITY; // until the server has said; it refuses too
  let latest = 0;

  /** @param {Blob} log @param {string} name */
  async function explain(log, name) {
    const turn = ++latest;
    render(results);
    render(source, `Reading ${name}…`);
    let shown;
    try {
      if (log.size > maxMib * 2 ** 20) {
        throw new Error(`the log is larger than ${maxMib} MiB; use stallwatch explain FILE`);
      }
      shown = cards(await upload(PATH, log));
    } catch (error) {
      shown = message("warning", `Not explained: ${/** @type {Error} */ (error).message}`);
    }
    if (turn !== latest) return;
    render(source, `Result for ${name}`);
    render(results, shown);
  }

  /** @param {File[]} files */
  function explainFiles(files) {
    if (files.length === 1) return explain(files[0], files[0].name);
    if (!files.length) return;
    latest++;
    render(source);
    const advice = "For several files or a folder, use stallwatch explain in a terminal.";
    render(results, message("warning", `Not explained: this page takes one file\n${advice}`));
  }

  picker.onchange = () => {
    explainFiles([...(picker.files ?? [])]);
    picker.value = "";
  };
  const hasFiles = (/** @type {DragEvent} */ event) => event.dataTransfer?.types.includes("Files");
  document.addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    explainFiles([...(event.dataTransfer?.files ?? [])]);
  });
  main.replaceChildren(
    el("div.page-head", {}, el("h1", {}, "Explain a log")),
    el(
      "section.card.log-form",
      {},
      field,
      el(
        "div.toolbar",
        {},
        button("Explain", () => explain(new Blob([field.value]), "the pasted text")),
        button("Choose a file", () => picker.click()),
        picker,
        source,
      ),
      terms,
    ),
    results,
  );
  get(PATH).then((/** @type {import("../api.d.ts").LogLimit} */ limit) => {
    maxMib = limit.max_mib;
    render(
      terms,
      `Up to ${maxMib} MiB, as text or compressed with gzip, bzip2 or xz. This server reads the `,
      "log and stores nothing of it. For larger logs or several files, use ",
      el("code", {}, "stallwatch explain"),
      ".",
    );
  });
}

/** A chart's data as a file, spelled like the run's own exports. */

/** @typedef {(string | number | null)[][]} Rows */

const MAX_NAME_CHARS = 80;

/** @param {Rows[number][number]} value */
function cell(value) {
  if (typeof value !== "string") return `${value ?? ""}`.replace("Infinity", "Inf");
  // A leading quote keeps a spreadsheet from taking a name for a formula, a number or a date.
  return `"${/^[\p{L}_]/u.test(value) ? "" : "'"}${value.replaceAll('"', '""')}"`;
}

/** @param {import("../api.d.ts").RunDetail} page @param {string} chart its name @param {Rows} rows */
export function downloadCsv({ run, attempt, attempts }, chart, rows) {
  const name = [...chart.replace(/[^\p{L}\p{M}\p{N}_.]+/gu, "-")].slice(0, MAX_NAME_CHARS).join("");
  const parts = [run.id, attempts > 1 && `attempt-${attempt?.number}`, name.replace(/^-|-$/g, "")];
  const text = rows.map((row) => `${row.map(cell).join()}\r\n`).join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = `${parts.filter(Boolean).join("-")}.csv`;
  link.click();
  URL.revokeObjectURL(link.href);
}

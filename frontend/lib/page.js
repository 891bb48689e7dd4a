/** The page's address, title, clipboard and passing messages. */

/** @typedef {Record<string, string | number | null>} Changes */

const TOAST_MS = 4000;
let toastTimer = 0;

/** @param {string} name */
export const parameter = (name) => new URLSearchParams(location.search).get(name) ?? "";

/** Null unless it is a number from 0 to `max`. @param {string} name */
export function numberParameter(name, max = 1e11) {
  const value = Number.parseFloat(parameter(name));
  return value >= 0 && value <= max ? value : null;
}

/** @param {Changes} changes */
function changed(changes) {
  const url = new URL(location.href);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null || value === "") url.searchParams.delete(name);
    else url.searchParams.set(name, `${value}`);
  }
  return url;
}

/** Keeps the view in the URL, for changes as small as a keystroke. @param {Changes} changes */
export function setParameters(changes) {
  history.replaceState(history.state, "", changed(changes));
  dispatchEvent(new Event("addresschange"));
}

/** The same, as a step that Back undoes. @param {Changes} changes */
export function pushParameters(changes) {
  const url = changed(changes);
  if (url.href === location.href) return;
  history.pushState({ ...history.state, scrollKey: null }, "", url);
  dispatchEvent(new Event("addresschange"));
}

/** After either of those, and after Back and Forward. @param {() => void} listener */
export function onAddressChange(listener) {
  for (const event of ["addresschange", "popstate"]) addEventListener(event, () => listener());
}

// Back may come before a choice has been answered, and then no update would take it back.
addEventListener("popstate", () => {
  for (const option of document.querySelectorAll("option"))
    option.selected = option.defaultSelected;
});

/** @param {string} title @param {string} trouble put first, where a narrow tab still shows it */
export function setTitle(title, trouble = "") {
  document.title = [trouble && `⚠ ${trouble}`, title, "Stallwatch"].filter(Boolean).join(" · ");
  const link = /** @type {HTMLElement} */ (document.querySelector("link[rel=icon]"));
  const icon = trouble ? "static/icon-trouble.svg" : "static/icon.svg";
  if (link.getAttribute("href") !== icon) link.setAttribute("href", icon);
}

/** @param {string} text */
export function toast(text) {
  const node = /** @type {HTMLElement} */ (document.getElementById("toast"));
  node.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => node.replaceChildren(), TOAST_MS);
}

/** @param {string} text */
export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    toast("Copied");
  } catch {
    // Over plain HTTP, browsers offer only the old way.
    const field = document.body.appendChild(document.createElement("textarea"));
    field.value = text;
    field.select();
    toast(document.execCommand("copy") ? "Copied" : "The browser refused to copy");
    field.remove();
  }
}

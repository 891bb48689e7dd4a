/** Light and dark. The colours themselves are in styles/base.css. */

import { isPrinting, onPrintChange } from "./print.js";

const KEY = "stallwatch-theme";
const WORKER_COLOURS = 8;
const system = matchMedia("(prefers-color-scheme: dark)");

/** @param {string} name a custom property, without its dashes */
export const colour = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** By identity and not by position, so that it never changes. @param {number} number */
export const workerColour = (number) => colour(`worker-${(number || 0) % WORKER_COLOURS}`);

/** @param {string} hex @param {number} opacity */
export const faded = (hex, opacity) =>
  `rgba(${[1, 3, 5].map((at) => Number.parseInt(hex.slice(at, at + 2), 16))},${opacity})`;

/** @param {string | null} choice null reads it @returns {string | null} */
function remembered(choice = null) {
  try {
    if (choice) localStorage.setItem(KEY, choice);
    return localStorage.getItem(KEY);
  } catch {
    return choice; // storage is switched off
  }
}

export function startTheme() {
  const toggle = /** @type {HTMLElement} */ (document.getElementById("theme"));
  /** @type {string | null} */
  let chosen = null;
  /** @param {string | null} choice */
  function apply(choice) {
    chosen = choice;
    const dark = !isPrinting() && (choice ? choice === "dark" : system.matches);
    document.documentElement.dataset.theme = dark ? "dark" : "light";
    toggle.textContent = dark ? "Light" : "Dark";
    toggle.setAttribute("aria-label", `${toggle.textContent} theme`);
    toggle.onclick = () => apply(remembered(dark ? "light" : "dark"));
    dispatchEvent(new Event("themechange"));
  }
  onPrintChange(() => apply(chosen));
  system.onchange = () => apply(remembered());
  apply(remembered());
}

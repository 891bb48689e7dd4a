/** Keeps in the page's address whether a `details` element is open. */

import { parameter, setParameters } from "./page.js";

/** @type {WeakSet<Element>} */
const known = new WeakSet();

/** Call it after each update, which may have made the element anew. @param {string} name of its parameter @param {string} selector @param {boolean} isUsuallyOpen */
export function keepFold(name, selector, isUsuallyOpen = false) {
  const details = document.querySelector(selector);
  if (!(details instanceof HTMLDetailsElement) || known.has(details)) return;
  known.add(details);
  const unusual = isUsuallyOpen ? "closed" : "open";
  const apply = () => {
    details.open = isUsuallyOpen !== (parameter(name) === unusual);
  };
  apply();
  addEventListener("popstate", apply);
  details.addEventListener("toggle", () => {
    const value = details.open === isUsuallyOpen ? "" : unusual;
    if (details.isConnected && value !== parameter(name)) setParameters({ [name]: value });
  });
}

import { retried } from "./retry.js";

/** @typedef {Record<string, string | number | string[] | null | undefined>} Query */

const TIMEOUT_MS = 30_000;
const UPLOAD_TIMEOUT_MS = 90_000;

/** Relative to the page's base, so that any path prefix works. @param {string} path @param {Query} query */
export function address(path, query = {}) {
  const url = new URL(path, document.baseURI);
  for (const [name, value] of Object.entries(query)) {
    for (const each of [value ?? []].flat()) url.searchParams.append(name, `${each}`);
  }
  return url;
}

/** Its cause is the status, by which a refusal is told from a failure. @param {number} status @param {any} body */
function errorOf(status, body) {
  const said = Array.isArray(body?.detail) ? body.detail[0]?.msg : body?.detail;
  return new Error(typeof said === "string" ? said : `error ${status}`, { cause: status });
}

let isLeaving = false;

/** Only once: a second navigation starts the first anew, and can crash Chromium's tab. */
function leaveForSignIn() {
  if (isLeaving) return;
  isLeaving = true;
  // Back may bring this page to life again.
  addEventListener("pageshow", () => (isLeaving = false), { once: true });
  const next = location.href.slice(document.baseURI.length);
  location.assign(address("sign-in", { next }));
}

/** @param {URL} url @param {RequestInit} options */
async function request(url, options) {
  const reply = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS), ...options }).catch(
    () => Promise.reject(new Error("the server did not answer")),
  );
  if (reply.status === 401) leaveForSignIn();
  const body = await reply.json().catch(() => undefined);
  if (!reply.ok) throw errorOf(reply.status, body);
  if (body === undefined && !options.method) throw new Error("the server's answer was cut short");
  return body ?? null;
}

/** For a caller that asks again by itself. @param {string} path @param {Query} query @returns {Promise<any>} */
export const getOnce = (path, query = {}) => request(address(path, query), {});

/** Asks until there is an answer or a refusal. @param {string} path @param {Query} query @param {import("./retry.js").Options} options @returns {Promise<any>} */
export const get = (path, query = {}, options = {}) => retried(() => getOnce(path, query), options);

/** Blocks the page, because a browser that is about to print waits for nothing else. @param {string} path @param {Query} query @returns {Promise<any>} */
export async function getAtOnce(path, query = {}) {
  // A blocking request can have no timeout.
  if (document.body.classList.contains("offline")) throw new Error("the connection is lost");
  const reply = new XMLHttpRequest();
  reply.open("GET", address(path, query), false);
  reply.send();
  if (reply.status !== 200) throw errorOf(reply.status, null);
  return JSON.parse(reply.responseText);
}

/** @param {string} path @param {Blob} body */
export const upload = (path, body) =>
  request(address(path), { method: "POST", body, signal: AbortSignal.timeout(UPLOAD_TIMEOUT_MS) });

/** @param {string} method @param {string} path @param {object} body */
const send = (method, path, body) =>
  request(address(path), {
    method,
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });

/** @param {string} path @param {object} body */
export const post = (path, body = {}) => send("POST", path, body);

/** @param {string} path @param {object} body */
export const patch = (path, body) => send("PATCH", path, body);

/** What is gone already counts as removed. @param {string} path */
export const remove = (path) =>
  request(address(path), { method: "DELETE" }).catch((error) => {
    if (error.cause !== 404) throw error;
  });

/** Keeps a page's data current: by the server's pushes, or by asking again. */

import { onAddressChange, toast } from "./page.js";
import { address, get, getOnce } from "./requests.js";

/** @typedef {import("./requests.js").Query} Query */

const RETRY_MS = 1000;
const SILENCE_MS = 15_000; // the server speaks at least every few seconds

/** @param {boolean} lost */
function showConnection(lost) {
  if (lost === document.body.classList.contains("offline")) return;
  document.body.classList.toggle("offline", lost);
  const since = new Date().toLocaleTimeString();
  /** @type {HTMLElement} */ (document.getElementById("connection")).textContent = lost
    ? `Connection lost at ${since}: this page is out of date. Reconnecting…`
    : "";
  if (lost) document.title = `Offline · ${document.title}`;
}

/** @param {string | null} notice the server's, while it lags */
function showLag(notice) {
  const banner = /** @type {HTMLElement} */ (document.getElementById("behind"));
  if (banner.textContent === (notice ?? "")) return;
  banner.textContent = notice;
  if (!notice) toast("The server has caught up");
}

/**
 * Passes on whatever the server pushes, and reconnects when the connection is lost or falls silent.
 * @param {string} path
 * @param {Query} query
 * @param {(data: any) => void} onData
 * @returns {() => void} stops following
 */
export function follow(path, query, onData) {
  const url = address(path, query);
  url.protocol = url.protocol.replace("http", "ws");
  /** @type {WebSocket} */
  let socket;
  let timer = 0;

  function stop() {
    clearTimeout(timer);
    socket.onmessage = socket.onclose = null;
    socket.close();
  }

  function retry() {
    stop();
    showConnection(true);
    // A socket cannot tell that a sign-in has run out, but a request can.
    getOnce("api/v1/runs", { limit: 1 }).catch(() => {});
    timer = setTimeout(connect, RETRY_MS);
  }

  function connect() {
    let data = {};
    socket = new WebSocket(url);
    timer = setTimeout(retry, SILENCE_MS);
    socket.onclose = retry;
    socket.onmessage = (event) => {
      clearTimeout(timer);
      timer = setTimeout(retry, SILENCE_MS);
      showConnection(false);
      const news = JSON.parse(event.data);
      if (!Object.keys(news).length) return; // a heartbeat
      if ("behind" in news) showLag(news.behind);
      data = { ...data, ...news };
      onData(data);
    };
  }

  // A page that the browser keeps for Back loses its socket, which is no outage.
  const resume = (/** @type {PageTransitionEvent} */ event) => event.persisted && connect();
  const listening = new AbortController();
  addEventListener("pagehide", stop, { signal: listening.signal });
  addEventListener("pageshow", resume, { signal: listening.signal });
  connect();
  return () => {
    listening.abort();
    stop();
  };
}

/** Calls `start` now, and anew whenever the page's address makes another query. @param {() => unknown} queryOf @param {() => () => void} start returns how to stop */
function restartOnChange(queryOf, start) {
  let asked = JSON.stringify(queryOf());
  let stop = start();
  onAddressChange(() => {
    if (asked === JSON.stringify(queryOf())) return;
    asked = JSON.stringify(queryOf());
    stop();
    stop = start();
  });
}

/** Follows what the page's address asks for. @param {string} path @param {() => Query} queryOf @param {(data: any) => void} onData */
export const followAddress = (path, queryOf, onData) =>
  restartOnChange(queryOf, () => follow(path, queryOf(), onData));

/**
 * The same for a route that does not push. A refusal ends it until the address changes.
 * @param {string} path
 * @param {object} how
 * @param {() => unknown} how.choice what the address says
 * @param {() => Query | null} how.query null if there is nothing to ask
 * @param {number} how.everyMs
 * @param {(data: any) => void} how.onData
 * @param {(reason: string) => void} how.onNoData what is on the page does not answer this choice
 */
export function pollAddress(path, { choice, query, everyMs, onData, onNoData }) {
  restartOnChange(choice, () => {
    const asking = new AbortController();
    const { signal } = asking;
    let isAnswered = false;
    const onFailure = (/** @type {Error} */ error) =>
      isAnswered || onNoData(`${error.message}. Trying again…`);
    async function poll() {
      const asked = !signal.aborted && query();
      if (!asked) return;
      if (!isAnswered || !document.hidden) {
        const data = await get(path, asked, { signal, onFailure }).catch((error) => error);
        if (signal.aborted) return;
        if (data instanceof Error) return onNoData(`${data.message}.`);
        isAnswered = true;
        onData(data);
      }
      setTimeout(poll, document.hidden ? RETRY_MS : everyMs);
    }
    poll();
    return () => asking.abort();
  });
}

import { toast } from "./page.js";
import { address, get } from "./requests.js";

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
 * @param {import("./requests.js").Query} query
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
    get("api/v1/runs", { limit: 1 }).catch(() => {});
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
      if ("behind" in news) showLag(news.behind);
      data = { ...data, ...news };
      onData(data);
    };
  }

  connect();
  return stop;
}

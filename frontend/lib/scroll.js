/** Back, Forward and Reload return to where the reader was. A browser gives up before the content is here. */

const SETTLE_MS = 10_000; // charts above the place may grow for that long
const root = document.documentElement;

/** The place being returned to. @type {number | null} */
let target = null;
let [placedAt, timer] = [0, 0];

export const isReturning = () => target !== null;

/** For the current entry of the history. @param {number | null} top null reads it @returns {number | null} */
function stored(top = null) {
  if (!history.state?.scrollKey) {
    history.replaceState({ ...history.state, scrollKey: `stallwatch-scroll-${Math.random()}` }, "");
  }
  try {
    if (top !== null) sessionStorage.setItem(history.state.scrollKey, `${top}`);
    const text = sessionStorage.getItem(history.state.scrollKey);
    return text === null ? null : Number(text);
  } catch {
    return null; // storage is switched off
  }
}

const note = () => stored(target ?? scrollY);

function release() {
  clearTimeout(timer);
  [target, timer] = [null, 0];
  root.style.overflowAnchor = "";
}

function place() {
  if (target === null) return;
  scrollTo(scrollX, target);
  placedAt = scrollY;
  if (placedAt >= target - 1) timer ||= setTimeout(release, SETTLE_MS);
}

function arrive() {
  release();
  target = stored();
  if (target !== null) root.style.overflowAnchor = "none";
  place();
  note();
}

export function keepScroll() {
  history.scrollRestoration = "manual";
  arrive();
  new ResizeObserver(place).observe(document.body);
  addEventListener("popstate", arrive);
  for (const event of ["addresschange", "pagehide"]) addEventListener(event, note);
  for (const event of ["wheel", "pointerdown", "keydown"]) {
    addEventListener(event, release, { passive: true });
  }
  addEventListener("scroll", () => {
    // A page that shrinks pulls the view up, which is not the reader's doing.
    const isPulledUp = scrollY < placedAt && scrollY >= root.scrollHeight - root.clientHeight - 1;
    if (Math.abs(scrollY - placedAt) > 1 && !isPulledUp) release();
    note();
  });
}

/** Keeps a live list's rows in their places while someone aims at one, or presses on it. */

const AIMING_MS = 3000; // after this a pointer is only parked there, and the list moves on

/** @param {HTMLElement} list @param {() => void} onRelease when the true order may be shown again */
export function steadyRows(list, onRelease) {
  let [isHeld, timer] = [false, 0];
  /** @type {any[]} */
  let shown = [];

  function release() {
    clearTimeout(timer);
    isHeld = false;
    onRelease();
  }

  /** @param {PointerEvent} event */
  function hold({ buttons }) {
    clearTimeout(timer);
    isHeld = true;
    if (!buttons) timer = setTimeout(release, AIMING_MS);
  }

  list.onpointermove = list.onpointerdown = list.onpointerup = hold;
  list.onpointercancel = list.oncontextmenu = () => {
    clearTimeout(timer); // no pointerup follows these
    timer = setTimeout(release, AIMING_MS);
  };
  // A finger leaves before its click is sent.
  list.onpointerleave = ({ pointerType }) => pointerType !== "touch" && release();

  return {
    /**
     * While they are held, rows get their news in place, and new ones wait at the end.
     * @template {{id: string}} Row @param {Row[]} rows @returns {Row[]}
     */
    order(rows) {
      shown = [...new Map([...(isHeld ? shown : []), ...rows].map((r) => [r.id, r])).values()];
      return shown;
    },
    /** For when the reader has asked for other rows. */
    forget() {
      shown = [];
    },
  };
}

/** Tries a failed read again, and says so on the page meanwhile. */

/**
 * @typedef {object} Options
 * @property {AbortSignal} [signal] the answer is no longer wanted, and will not be given
 * @property {(error: Error) => unknown} [onFailure] called before each wait
 */

const FIRST_WAIT_MS = 500;
const MAX_WAIT_MS = 8000;
const ASK_AGAIN = [408, 429];

/** Why each read that is waiting failed. @type {Map<unknown, string>} */
const failing = new Map();

function showFailures() {
  const [reason] = failing.values();
  const node = /** @type {HTMLElement} */ (document.getElementById("retrying"));
  const text = reason ? `Part of this page did not load: ${reason}. Trying again…` : "";
  if (node.textContent !== text) node.textContent = text;
}

/** Asking again would get the same answer. @param {Error} error */
const isRefusal = ({ cause }) =>
  typeof cause === "number" && cause < 500 && !ASK_AGAIN.includes(cause);

/** @param {number} ms @param {AbortSignal} [signal] cuts it short */
export const pause = (ms, signal) =>
  new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", wake);
      resolve(null);
    };
    const timer = setTimeout(wake, ms);
    signal?.addEventListener("abort", wake);
  });

/**
 * Only for what is safe to repeat: an action that seemed to fail may have been done.
 * @template T @param {() => Promise<T>} read @param {Options} options @returns {Promise<T>}
 */
export async function retried(read, { signal, onFailure } = {}) {
  try {
    for (let waitMs = FIRST_WAIT_MS; ; waitMs = Math.min(2 * waitMs, MAX_WAIT_MS)) {
      signal?.throwIfAborted();
      try {
        const answer = await read();
        signal?.throwIfAborted();
        return answer;
      } catch (caught) {
        const error = /** @type {Error} */ (caught);
        signal?.throwIfAborted();
        if (isRefusal(error)) throw error;
        failing.set(read, error.message);
        showFailures();
        onFailure?.(error);
      }
      await pause(waitMs, signal);
    }
  } finally {
    if (failing.delete(read)) showFailures();
  }
}

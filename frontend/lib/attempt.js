/** Which attempt of a run the page's address names. Without a number, the page follows the latest. */

import { numberParameter, parameter, pushParameters, setParameters, toast } from "./page.js";

/** @typedef {import("../api.d.ts").RunDetail} RunDetail */

/** Parameters that name a moment, which only one attempt has. */
const MOMENTS = ["since", "output_at"];

/** Null for the latest. @param {RunDetail} page */
export const earlierAttempt = ({ attempt, attempts }) =>
  attempt && attempt.number < attempts - 1 ? attempt.number : null;

/** @returns {[number, number] | null} */
export function zoomInAddress() {
  const [since, until] = [numberParameter("since"), numberParameter("until")];
  return since !== null && until !== null && since < until ? [since, until] : null;
}

/** For the server. A link that has a moment and no attempt means the attempt of that moment. */
export function attemptQuery() {
  const attempt = numberParameter("attempt", 1e6);
  if (attempt !== null) return { attempt: Math.floor(attempt) };
  const zoom = zoomInAddress();
  return { at: zoom ? (zoom[0] + zoom[1]) / 2 : numberParameter("output_at") };
}

/** Makes the address name the attempt that the server has chosen for it. @param {RunDetail} page */
export function confirmAttempt(page) {
  const { attempt, at } = attemptQuery();
  const shown = page.attempt?.number;
  if (shown === undefined || shown === attempt || (attempt ?? at) === null) return;
  if (attempt !== undefined) toast(`This run has no attempt ${attempt}. Its latest is shown.`);
  setParameters({ attempt: shown });
}

/** A step in the history, whose address still shows the same after a restart. @param {RunDetail} page @param {import("./page.js").Changes} changes */
export function pushView(page, changes) {
  const hasMoment = MOMENTS.some((name) => (name in changes ? changes[name] : parameter(name)));
  const attempt = hasMoment ? (page.attempt?.number ?? null) : earlierAttempt(page);
  pushParameters({ attempt, ...changes });
}

/** @param {string} attempt empty for the latest */
export const chooseAttempt = (attempt) =>
  pushParameters({ attempt, since: null, until: null, output_at: null });

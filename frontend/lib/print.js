/** Whether the page is being printed. What is to be on the paper must be done without waiting. */

let printing = false;

export const isPrinting = () => printing;

/** @param {() => void} listener */
export function onPrintChange(listener) {
  for (const event of ["beforeprint", "afterprint"]) addEventListener(event, () => listener());
}

addEventListener("beforeprint", () => {
  printing = true;
});
addEventListener("afterprint", () => {
  printing = false;
});

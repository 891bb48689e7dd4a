/** Text that people search for. It is folded as the server does, in `store/matching.py`. */

import { el } from "./dom.js";
import { parameter } from "./page.js";

export const MAX_SEARCH_CHARS = 200;

const INVISIBLE = /[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]/g;
const LETTERS = new Intl.Segmenter();

/** One spelling for all that differ only in case, in composition or invisibly. @param {string} text */
export const fold = (text) =>
  text
    .replace(INVISIBLE, "")
    .normalize("NFKD")
    .toLowerCase()
    .toUpperCase() // by way of capitals, ß becomes ss
    .toLowerCase()
    .replaceAll("ς", "σ")
    .replaceAll("i\u0307", "i")
    .normalize("NFC");

/** As much of it as a field can show and the server takes. @param {string} name */
export const textParameter = (name) =>
  [...parameter(name).replace(/[\0\r\n]/g, " ")].slice(0, MAX_SEARCH_CHARS).join("");

/** The text, with each match in a mark. @param {string} text @param {string} search */
export function highlighted(text, search) {
  const wanted = fold(search).trim();
  if (!wanted) return [text];
  // Folding changes lengths, so each place in the folded text notes the letter that it came from.
  const isAscii = /^[ -~]*$/.test(text);
  const letters = isAscii ? [...text] : Array.from(LETTERS.segment(text), (one) => one.segment);
  const spellings = isAscii ? [...text.toLowerCase()] : letters.map(fold);
  const origins = spellings.flatMap((spelling, at) => Array(spelling.length).fill(at));
  const folded = spellings.join("");
  const pieces = [];
  let done = 0;
  for (let at = folded.indexOf(wanted); at >= 0; at = folded.indexOf(wanted, at + wanted.length)) {
    const [first, end] = [Math.max(done, origins[at]), origins[at + wanted.length - 1] + 1];
    if (first >= end) continue;
    pieces.push(letters.slice(done, first).join(""));
    pieces.push(el("mark", {}, letters.slice(first, end).join("")));
    done = end;
  }
  return [...pieces, letters.slice(done).join("")];
}

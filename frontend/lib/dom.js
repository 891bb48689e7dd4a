/** @typedef {Node | string | number | false | null | undefined} Piece */
/** @typedef {Piece | Piece[] | (Piece | Piece[])[]} Child */

const SVG_TAGS = new Set(["svg", "path", "line", "polyline"]);
const HANDLERS = ["onclick", "onchange", "oninput"];

/** @param {Child[]} children */
const nodesOf = (children) =>
  children
    .flat(3)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : document.createTextNode(`${child}`)));

/**
 * Builds an element from "tag.class.class". Strings become text nodes, so users' words are never
 * parsed as markup. Attributes and children that are false, null or undefined are left out.
 * @param {string} name
 * @param {Record<string, unknown>} attributes
 * @param {...Child} children
 */
export function el(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".").filter(Boolean);
  const node = /** @type {HTMLElement} */ (
    SVG_TAGS.has(tag)
      ? document.createElementNS("http://www.w3.org/2000/svg", tag)
      : document.createElement(tag)
  );
  if (classes.length) node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(key)) Reflect.set(node, key, value);
    else if (value !== false && value != null) node.setAttribute(key, `${value}`);
  }
  node.append(...nodesOf(children));
  return node;
}

/**
 * Makes a container hold these children, changing as little as it can, so that focus, selected
 * text, scroll positions and opened details survive an update. An element with a `data-key` follows
 * its key when the order changes. The others are paired in their order.
 * @param {Element} container
 * @param {...Child} children
 */
export function render(container, ...children) {
  const wanted = nodesOf(children);
  /** @type {Map<string | null, ChildNode[]>} */
  const spare = new Map();
  const given = new Set(wanted);
  for (const old of [...container.childNodes].reverse()) {
    if (given.has(old)) continue;
    const alike = spare.get(keyOf(old)) ?? [];
    alike.push(old);
    spare.set(keyOf(old), alike);
  }
  const nodes = wanted.map((fresh) => {
    const old = fresh.parentNode === container ? null : spare.get(keyOf(fresh))?.pop();
    return old ? update(old, fresh) : fresh;
  });
  for (const old of [...spare.values()].flat()) old.remove();
  arrange(container, nodes);
}

/**
 * A node that moves loses its focus and its selected text, so the others move around such a one.
 * @param {Element} container @param {Node[]} nodes
 */
function arrange(container, nodes) {
  if (nodes.every((node, at) => node === container.childNodes[at])) return;
  const [focused, selection] = [document.activeElement, getSelection()];
  const ends = [selection?.anchorNode, selection?.focusNode];
  const used = selection?.type === "Range" ? [focused, ...ends] : [focused];
  /** @type {Node | null} */
  let next = container.firstChild;
  for (const node of nodes) {
    const isAhead =
      node.parentNode === container &&
      used.some((part) => node.contains(part ?? null)) &&
      (next?.compareDocumentPosition(node) ?? 0) & Node.DOCUMENT_POSITION_FOLLOWING;
    if (node === next || isAhead) next = node.nextSibling;
    else container.insertBefore(node, next);
  }
  if (focused instanceof HTMLElement && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
}

/** Gives whichever of the two remains. @param {ChildNode} old @param {Node} fresh */
function update(old, fresh) {
  if (old instanceof Text && fresh instanceof Text) return retype(old, fresh.data);
  if (!(old instanceof Element && fresh instanceof Element && old.tagName === fresh.tagName)) {
    if (old.isEqualNode(fresh)) return old;
    old.replaceWith(fresh);
    return fresh;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
    // A control that has been used no longer follows these attributes by itself.
    if (name === "selected" || name === "checked") Reflect.set(old, name, value !== null);
    if (name === "value" && old instanceof HTMLInputElement && old.value !== value) {
      old.value = value ?? "";
    }
  }
  for (const name of HANDLERS) Reflect.set(old, name, Reflect.get(fresh, name));
  render(old, ...fresh.childNodes);
  return old;
}

/** Leaves what is the same at both ends, so that a selection there stays. @param {Text} node @param {string} text */
function retype(node, text) {
  const old = node.data;
  if (old === text) return node;
  const most = Math.min(old.length, text.length);
  let [head, tail] = [0, 0];
  while (head < most && old[head] === text[head]) head += 1;
  while (head + tail < most && old.at(-1 - tail) === text.at(-1 - tail)) tail += 1;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
  return node;
}

/** An element is never reused for one with another key, or without one, of another kind. @param {Node} node */
const keyOf = (node) =>
  node instanceof Element
    ? (node.getAttribute("data-key") ?? `<${node.tagName} ${node.classList[0] ?? ""}>`)
    : null;

/** @param {string} label @param {() => unknown} onclick @param {Record<string, unknown>} more */
export const button = (label, onclick, more = {}) =>
  el("button", { type: "button", onclick, ...more }, label);

/**
 * @param {string} label
 * @param {[string, string][]} options values and their texts
 * @param {string} chosen
 * @param {(value: string) => void} onChoice
 */
export function select(label, options, chosen, onChoice) {
  const onchange = (/** @type {any} */ event) => onChoice(event.target.value);
  return el(
    "select",
    { "aria-label": label, onchange },
    options.map(([value, text]) =>
      el("option", { value, selected: value === chosen, "data-key": value }, text),
    ),
  );
}

/**
 * A heading that starts with "#" marks a column of numbers.
 * @param {string} label @param {string[]} headings @param {Child[][]} rows
 * @param {string[]} keys one for each row, if rows can come, go or change places
 */
export function table(label, headings, rows, keys = []) {
  const kind = (/** @type {number} */ at) => (headings[at].startsWith("#") ? ".number" : "");
  const names = headings.map((heading) => heading.replace(/^#/, ""));
  const head = names.map((name, at) => el(`th${kind(at)}`, { scope: "col" }, name));
  const row = (/** @type {Child[]} */ cells, /** @type {number} */ place) =>
    el(
      "tr",
      { "data-key": keys[place] },
      cells.map((cell, at) => el(`td${kind(at)}`, { "data-label": names[at] }, cell)),
    );
  return el(
    "div.scrolls",
    { tabindex: 0, role: "group", "aria-label": label },
    el("table", {}, el("thead", {}, el("tr", {}, head)), el("tbody", {}, rows.map(row))),
  );
}

/** @param {string} title @param {...Child} children */
export const emptyState = (title, ...children) =>
  el("section.card.empty", {}, el("h2", {}, title), ...children);

// Makes elements. Text only ever becomes text nodes, so nothing that a user wrote can be markup.

import { refreshSoon } from "./place.js";

/** These hold what the user did, so a refresh leaves them alone. */
const USERS_ATTRIBUTES = ["open", "aria-disabled"];

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
export function field(id) {
  return /** @type {HTMLInputElement} */ (byId(id));
}

/** @param {string} selector */
export function all(selector) {
  return /** @type {HTMLElement[]} */ ([...document.querySelectorAll(selector)]);
}

/**
 * @param {string} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/**
 * @param {string} href
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function link(href, className, ...children) {
  return Object.assign(make("a", className, ...children), { href });
}

/**
 * Gives an element an identity among its siblings, which `fill` follows when they move.
 * @param {string} key
 * @param {HTMLElement} element
 */
export function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

/**
 * Changes the children in place until they look like `children`, so that the focus, a selection
 * and a click under way all survive a refresh. Handlers are not copied: put them on `element`.
 * @param {HTMLElement} element
 * @param {Node[]} children
 */
export function fill(element, children) {
  const focused = document.activeElement;
  patchChildren(element, children);
  // Moving an element takes its focus away.
  if (focused instanceof HTMLElement && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
}

/**
 * @param {Node} parent
 * @param {Node[]} children
 */
function patchChildren(parent, children) {
  /** @type {(node: Node, index: number) => string} */
  const identity = (node, index) =>
    `${node.nodeName} ${node instanceof HTMLElement && node.dataset.key || `#${index}`}`;
  const old = new Map([...parent.childNodes].map((node, index) => [identity(node, index), node]));
  const wanted = children.map((child, index) => {
    const kept = old.get(identity(child, index));
    old.delete(identity(child, index));
    if (kept && !kept.isEqualNode(child)) patch(kept, child);
    return kept ?? child;
  });
  old.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {Node} node
 * @param {Node} model
 */
function patch(node, model) {
  if (!(node instanceof HTMLElement && model instanceof HTMLElement)) {
    node.nodeValue = model.nodeValue;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...model.getAttributeNames()])) {
    const value = model.getAttribute(name);
    if (USERS_ATTRIBUTES.includes(name) || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    // The content security policy forbids setting this one as an attribute.
    else if (name === "style") node.style.cssText = value;
    else node.setAttribute(name, value);
  }
  patchChildren(node, [...model.childNodes]);
}

/**
 * @param {string} id
 * @param {string[]} heads
 * @param {(Node | string)[][]} rows
 */
export function table(id, heads, rows) {
  /** @type {(tag: string, cells: (Node | string)[]) => Node} */
  const row = (tag, cells) => {
    const element = make("tr", "", ...cells.map((cell) => make(tag, "", cell)));
    const key = cells[0] instanceof HTMLElement && cells[0].dataset.key;
    return key ? keyed(key, element) : element;
  };
  fill(byId(id), [row("th", heads), ...rows.map((cells) => row("td", cells))]);
}

/**
 * Both are parts of 1.
 * @param {number} dark
 * @param {number} light
 */
export function bar(dark, light) {
  const parts = [light, dark].map((part) => {
    const element = make("i", "");
    element.style.width = `${(100 * part).toFixed(1)}%`;
    return element;
  });
  return make("div", "bar", ...parts);
}

/** @param {unknown} problem Null clears it. */
export function complain(problem) {
  byId("problem").hidden = !problem;
  byId("problem").textContent = problem instanceof Error ? problem.message : String(problem ?? "");
}

/**
 * Does a button's work, once at a time. `disabled` would take the focus from the button.
 * @param {HTMLElement} button
 * @param {() => Promise<unknown>} work
 */
export async function press(button, work) {
  if (button.ariaDisabled) return;
  button.ariaDisabled = "true";
  complain(null);
  await work().catch(complain);
  button.ariaDisabled = null;
  refreshSoon();
}

/**
 * @param {string} id
 * @param {() => Promise<unknown>} work
 */
export function onPress(id, work) {
  byId(id).onclick = () => press(byId(id), work);
}

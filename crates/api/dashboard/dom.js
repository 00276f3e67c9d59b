// Makes elements. Text only ever becomes text nodes, so nothing that a user wrote can be markup.

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
export function field(id) {
  return /** @type {HTMLInputElement} */ (byId(id));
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
 * Leaves an element alone if it would not change, so that a selection or the focus stays.
 * @param {HTMLElement} element
 * @param {Node[]} children
 */
export function fill(element, children) {
  const isSame = children.length === element.childNodes.length &&
    children.every((child, index) => child.isEqualNode(element.childNodes[index]));
  if (!isSame) element.replaceChildren(...children);
}

/**
 * @param {string} id
 * @param {string[]} heads
 * @param {(Node | string)[][]} rows
 */
export function table(id, heads, rows) {
  /** @type {(tag: string, cells: (Node | string)[]) => Node} */
  const row = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", cell)));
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

/** @param {string} time */
export function age(time) {
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
  /** @type {[number, string][]} */
  const units = [[86400, "d"], [3600, "h"], [60, "m"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.floor(seconds / size)}${unit}`;
}

/** @param {number} mib */
export function size(mib) {
  return mib < 1024 ? `${mib} MiB` : `${(mib / 1024).toFixed(1)} GiB`;
}

/** @param {unknown} problem Nothing clears it. */
export function complain(problem) {
  byId("problem").hidden = !problem;
  byId("problem").textContent = problem instanceof Error ? problem.message : String(problem ?? "");
}

// Loads xterm.js, and lets it work under a policy that forbids inline styles.
//
// It writes <style> elements, and `style` attributes for true colours, and takes no nonce. The policy
// does allow the same styles through the CSS object model, so its writes are sent there.

const createElement = document.createElement.bind(document);
/** @type {Map<Element, CSSStyleSheet>} */
const sheets = new Map();

/** An element that shows nothing, and whose text becomes a style sheet of the page. */
function styleElement() {
  const [element, sheet] = [createElement("template"), new CSSStyleSheet()];
  return Object.defineProperty(element, "textContent", {
    set(text) {
      sheet.replaceSync(text);
      for (const owner of sheets.keys()) if (!owner.isConnected) sheets.delete(owner);
      document.adoptedStyleSheets = [...sheets.set(element, sheet).values()];
    },
  });
}

/**
 * @this {HTMLElement}
 * @param {string} name
 * @param {string} value
 */
function setAttribute(name, value) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
}

Object.assign(document, {
  createElement: (/** @type {string} */ tag) =>
    tag === "style" ? styleElement() : createElement(tag),
});
Object.assign(HTMLSpanElement.prototype, { setAttribute });

// The build fetches these two, so they are not beside this file for the type checker to follow.
export const [{ Terminal }, { FitAddon }] = await Promise.all(
  ["xterm", "addon-fit"].map((name) => import(`./${name}.mjs`)),
);

// What is on screen is in the address, as in `#episodes?q=run%3D7`, so every view has a link.

/** @typedef {Record<string, string | undefined>} Place Its `view`, and that view's parameters. */

const VIEWS = ["runs", "episodes", "live", "latency", "builds"];

/** @returns {Place} */
export function place() {
  const [view, ...rest] = location.hash.slice(1).split("?");
  const parameters = Object.fromEntries(new URLSearchParams(rest.join("?")));
  return { ...parameters, view: VIEWS.includes(view) ? view : VIEWS[0] };
}

/**
 * Leaves out what is empty.
 * @param {Place} parameters
 */
export function query(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, value]) => value ? [[name, value]] : []);
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

/**
 * The link to this place with some changes. Naming a view starts afresh, but for the owner.
 * @param {Place} changes
 */
export function href(changes) {
  const base = changes.view ? { owner: place().owner } : place();
  const { view, ...parameters } = /** @type {Place} */ ({ ...base, ...changes });
  return `#${view}${query(parameters)}`;
}

/**
 * @param {Place} changes
 * @param {{replace?: boolean}} options With `replace`, the Back button skips the present place.
 */
export function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", href(changes));
  dispatchEvent(new Event("hashchange"));
}

/** Asks for a refresh without the usual pause. */
export function refreshSoon() {
  dispatchEvent(new Event("stale"));
}

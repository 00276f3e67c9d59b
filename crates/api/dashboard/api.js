// Calls the API with the key, which the tab keeps until it is closed.

import { place } from "./place.js";

/** @typedef {{owner?: string, node?: string, body?: object, signal?: AbortSignal}} Options */

const POLL_LIMIT_MS = 30_000;

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const key = {
  get: () => sessionStorage.getItem("key") ?? "",
  /** @param {string} value */
  set: (value) => sessionStorage.setItem("key", value),
};

let polls = new AbortController();

/** Ends the polls in flight, so that no answer is drawn in a view that did not ask for it. */
export function cancelPolls() {
  polls.abort();
  polls = new AbortController();
}

/** @param {Response} response */
export async function checked(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, body.message ?? `the server answered ${response.status}`);
}

/**
 * Acts as the key that the page's address names, unless `owner` says otherwise.
 * @param {string} method
 * @param {string} path
 * @param {Options} options
 */
export async function send(method, path, { owner = place().owner, node, body, signal } = {}) {
  const headers = new Headers({ "X-API-Key": key.get() });
  if (owner) headers.set("X-Coppice-Owner", owner);
  if (node) headers.set("X-Coppice-Node", node);
  return checked(await fetch(path, { method, headers, signal, body: JSON.stringify(body) }));
}

/**
 * @param {string} method
 * @param {string} path
 * @param {Options} options
 */
export async function call(method, path, options = {}) {
  const response = await send(method, path, options);
  return response.status === 204 ? null : await response.json();
}

/**
 * A read that is part of a refresh, with the token of the next page if there is one.
 * @param {string} path
 * @param {Options} options
 */
export async function pollPage(path, options = {}) {
  const signal = AbortSignal.any([polls.signal, AbortSignal.timeout(POLL_LIMIT_MS)]);
  const response = await send("GET", path, { ...options, signal });
  return { body: await response.json(), next: response.headers.get("X-Next-Token") ?? "" };
}

/**
 * @param {string} path
 * @param {Options} options
 */
export async function poll(path, options = {}) {
  return (await pollPage(path, options)).body;
}

/**
 * For `catch`: a refusal with one of these statuses gives undefined.
 * @param {number[]} statuses
 */
export function tolerate(...statuses) {
  return (/** @type {unknown} */ error) => {
    if (!(error instanceof Refusal && statuses.includes(error.status))) throw error;
    return undefined;
  };
}

/** @param {string} id It may come from a link that anyone wrote. */
export function sandboxPath(id) {
  return `/sandboxes/${encodeURIComponent(id)}`;
}

/**
 * A plain link would not send the key.
 * @param {string} path
 * @param {string} name
 */
export async function download(path, name) {
  const href = URL.createObjectURL(await (await send("GET", path)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Calls the API with the key, which the tab keeps until it is closed.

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

/** @param {Response} response */
export async function checked(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, body.message ?? `the server answered ${response.status}`);
}

/**
 * @param {string} method
 * @param {string} path
 * @param {{owner?: string, node?: string, body?: object}} options
 */
export async function call(method, path, { owner, node, body } = {}) {
  const headers = new Headers({ "X-API-Key": key.get() });
  if (owner) headers.set("X-Coppice-Owner", owner);
  if (node) headers.set("X-Coppice-Node", node);
  const response = await checked(
    await fetch(path, { method, headers, body: JSON.stringify(body) }),
  );
  return response.status === 204 ? null : await response.json();
}

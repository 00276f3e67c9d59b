// What passed a sandbox's egress gateway, oldest first.

import { make } from "./dom.js";
import { count, duration } from "./format.js";

/** @import { Report } from "./types.js" */

/** @type {Record<string, string>} */
const CLASSES = { refused: "warning", failed: "error" };

/** @param {Report} record */
export function requestList({ requests, startedAt }) {
  if (requests.length === 0) return [];
  const items = requests.map(({ at, method, url, status, bytes, outcome, reason }) => {
    const when = duration(Date.parse(at) - Date.parse(startedAt));
    const line = make(
      "div",
      "tools",
      make("span", CLASSES[outcome] ?? "dim", reason ? `${outcome}: ${reason}` : outcome),
      make("span", "dim", `${status ? `${status}, ` : ""}${count(bytes, "byte")}, at ${when}`),
    );
    return make("div", "request", make("code", "", `${method} ${url}`), line);
  });
  return [make("h3", "", count(requests.length, "request")), ...items];
}

// A list of sandboxes, flat or as a tree of forks.

import { byId, fill, keyed, link, make } from "./dom.js";
import { labelText, labelTexts, parseFilter } from "./filter.js";
import { age, reward, stateName } from "./format.js";
import { OPERATOR } from "./nodes.js";
import { href, place } from "./place.js";

/** @import { Row } from "./types.js" */
/** @typedef {{row: Row, depth: number}} Line */

const HEADS = ["Sandbox", "State", "Fault", "Reward", "Age", "Labels"];
const MOST_INDENTS = 3;

/**
 * Puts each fork under its source, oldest first. One whose source is not there stands alone.
 * @param {Row[]} rows Newest first.
 */
export function tree(rows) {
  const ids = new Set(rows.map((it) => it.sandboxID));
  const children = Map.groupBy(rows, ({ parentSandboxID: id }) => id && ids.has(id) ? id : "");
  /** @type {Line[]} */
  const lines = [];
  const pending = (children.get("") ?? []).map((row) => ({ row, depth: 0 })).reverse();
  for (let line = pending.pop(); line; line = pending.pop()) {
    lines.push(line);
    const depth = line.depth + 1;
    for (const row of children.get(line.row.sandboxID) ?? []) pending.push({ row, depth });
  }
  return lines;
}

/** @param {Row[]} rows */
export function arrange(rows) {
  return place().layout === "flat" ? rows.map((row) => ({ row, depth: 0 })) : tree(rows);
}

/** @param {Line} line */
export function rowElement({ row, depth }) {
  const { sandboxID: id, owner, state, fault, parentTurn, startedAt } = row;
  const branch = depth ? `${"  ".repeat(Math.min(depth, MOST_INDENTS) - 1)}└ ` : "";
  // Room is short, and the labels in the filter are the same in every row.
  const known = parseFilter(place().q).labels.map(labelText);
  const labels = labelTexts(row.metadata).filter((it) => !known.includes(it));
  const element = link(
    href(owner ? { id, owner: owner === OPERATOR ? "" : owner } : { id }),
    "row",
    make("span", "", branch + id + (parentTurn ? ` @${parentTurn}` : "")),
    make("span", state, stateName(state)),
    make("span", fault ?? "", fault ?? ""),
    make("span", "", typeof row.reward === "number" ? reward(row.reward) : ""),
    make("span", "dim", startedAt ? age(startedAt) : ""),
    make("span", "dim", labels.join(" ").slice(0, 200)),
  );
  element.ariaCurrent = id === place().id ? "true" : null;
  return keyed(id, element);
}

let shownPage = "";

/**
 * @param {Line[]} lines
 * @param {string} note
 * @param {Record<string, string | undefined>} pages By a link's text, the page it leads to, if any.
 */
export function showRows(lines, note, pages = {}) {
  const head = make("div", "row head", ...HEADS.map((it) => make("span", "", it)));
  fill(byId("rows"), [head, ...lines.map(rowElement)]);
  byId("count").textContent = note;
  const links = Object.entries(pages).filter(([, page]) => page !== undefined);
  fill(byId("pages"), links.map(([text, page]) => keyed(text, link(href({ page }), "", text))));
  const page = href({ id: "", owner: "" });
  if (page !== shownPage) byId("rows").scrollTop = 0;
  shownPage = page;
}

byId("sandboxes").addEventListener("keydown", (event) => {
  const { target, key } = event;
  if (!(target instanceof Element && target.matches("a.row"))) return;
  const next = { ArrowDown: target.nextSibling, ArrowUp: target.previousSibling }[key];
  if (!(next instanceof HTMLAnchorElement)) return;
  event.preventDefault();
  next.focus();
});

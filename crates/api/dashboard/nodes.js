// A card for each node: its state, and allocated against used memory.

import { poll, tolerate } from "./api.js";
import { bar, byId, fill, make } from "./dom.js";
import { size } from "./format.js";

/**
 * @typedef {{totalMiB: number, availableMiB: number, allocatedMiB: number, pressure: string,
 *   awake: number, hibernated: number, waiting: number, warm: number}} Memory
 * @typedef {{nodeID: string, state: string, version: string, engine: string, memory: Memory}} Member
 */

/** The name of the operator's key. */
export const OPERATOR = "default";

/**
 * Only the operator's key may see nodes. For any other this is undefined after the first answer.
 * @type {Member[] | undefined}
 */
let members = [];

export function isOperator() {
  return members !== undefined;
}

/** @param {string | undefined} node */
export function isAway(node) {
  return members?.some((it) => it.nodeID === node && it.state === "away");
}

/** @param {Member} member */
function card({ nodeID, state, version, engine, memory }) {
  const { totalMiB: total, allocatedMiB: allocated } = memory;
  const [used, most] = [total - memory.availableMiB, Math.max(total, allocated, 1)];
  /** @type {(name: string, mib: number, text: string) => Node} */
  const gauge = (name, mib, text) =>
    make("div", "gauge", make("span", "dim", name), bar(mib / most, total / most), text);
  const facts = [
    `${engine}, Coppice ${version}`,
    `${memory.awake} awake, ${memory.hibernated} hibernated, ${memory.warm} warm`,
    ...memory.waiting ? [`${memory.waiting} waiting`] : [],
    ...memory.pressure === "none" ? [] : [`pressure: ${memory.pressure}`],
  ];
  return make(
    "div",
    "panel",
    make(
      "p",
      "",
      make("b", "", nodeID),
      " ",
      make("span", state, state),
      make("span", "dim", ` · ${facts.join(" · ")}`),
    ),
    gauge("Allocated", allocated, size(allocated)),
    gauge("Used", used, `${size(used)} of ${size(total)}`),
  );
}

/** Returns the nodes that answer. The empty name stands for whichever gets the request. */
export async function showNodes() {
  if (members) members = await poll("/nodes", { owner: "" }).catch(tolerate(403));
  fill(byId("nodes"), members?.map(card) ?? []);
  return members?.filter((it) => it.state !== "away").map((it) => it.nodeID) ?? [""];
}

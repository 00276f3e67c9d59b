// A card for each node: its state, and allocated against used memory.

import { call, Refusal } from "./api.js";
import { bar, byId, fill, make, size } from "./dom.js";

/**
 * @typedef {{totalMiB: number, availableMiB: number, allocatedMiB: number, pressure: string,
 *   awake: number, hibernated: number, waiting: number, warm: number}} Memory
 * @typedef {{nodeID: string, state: string, version: string, engine: string, memory: Memory}} Member
 */

/**
 * Learnt from the first answer. Only the node's own key may see nodes.
 * @type {"cluster" | "single" | "hidden"}
 */
let kind = "cluster";

/** @returns {Promise<Member[]>} */
async function members() {
  if (kind === "hidden") return [];
  if (kind === "single") {
    const [info, memory] = await Promise.all([call("GET", "/node"), call("GET", "/node/memory")]);
    return [{ ...info, nodeID: "", state: "ready", memory }];
  }
  try {
    return await call("GET", "/nodes");
  } catch (error) {
    if (!(error instanceof Refusal) || ![403, 404].includes(error.status)) throw error;
    kind = error.status === 404 ? "single" : "hidden";
    return members();
  }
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
      make("b", "", nodeID || "This node"),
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
  const all = await members();
  fill(byId("nodes"), all.map(card));
  return kind === "hidden" ? [""] : all.filter((it) => it.state !== "away").map((it) => it.nodeID);
}

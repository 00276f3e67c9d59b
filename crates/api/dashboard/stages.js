// Latency by stage, of one node.

import { poll } from "./api.js";
import { bar, byId, field, fill, table } from "./dom.js";
import { go, place } from "./place.js";

/**
 * @typedef {{operation: string, stage: string, count: number,
 *   ms: {p50: number, p95: number, p99: number}}} Stage
 */

/** @param {string[]} nodes */
export async function showStages(nodes) {
  const select = field("latency-node");
  const wanted = place().node ?? "";
  select.hidden = nodes.length < 2;
  fill(select, nodes.map((node) => new Option(node)));
  select.value = nodes.includes(wanted) ? wanted : nodes[0];
  /** @type {Stage[]} */
  const all = await poll("/node/stages", { node: select.value, owner: "" });
  const rows = [...Map.groupBy(all, (it) => it.operation).values()].flatMap((stages) => {
    const longest = Math.max(...stages.map((it) => it.ms.p99));
    return stages.map(({ operation, stage, count, ms }, index) => [
      index ? "" : operation,
      stage,
      String(count),
      ...[ms.p50, ms.p95, ms.p99].map((it) => it.toFixed(2)),
      bar(ms.p50 / longest, ms.p99 / longest),
    ]);
  });
  table("stages", ["Operation", "Stage", "Count", "p50", "p95", "p99", ""], rows);
}

byId("latency-node").onchange = () => go({ node: field("latency-node").value });

// The sandboxes that have not ended. The operator sees those of every key.

import { poll } from "./api.js";
import { hasLabels, labelTexts, parseFilter } from "./filter.js";
import { isAway } from "./nodes.js";
import { place } from "./place.js";
import { arrange, showRows } from "./rows.js";

/** @import { Live, Row, Summary } from "./types.js" */

const PAGE = 100;

/** @type {Map<string, Live>} */
export let live = new Map();

export async function loadLive() {
  /** @type {Live[]} */
  const sandboxes = await poll("/overview", { owner: "" });
  for (const sandbox of sandboxes) if (isAway(sandbox.nodeID)) sandbox.state = "away";
  live = new Map(sandboxes.map((it) => [it.sandboxID, it]));
}

/**
 * @param {Summary} record
 * @returns {Row}
 */
export function withState(record) {
  return { ...record, state: record.endReason ?? live.get(record.sandboxID)?.state ?? "none" };
}

/**
 * A source that has ended, or is filtered out, keeps its row, so that its forks stay together.
 * @param {Row[]} rows
 */
function withSources(rows) {
  const shown = new Map(rows.map((it) => [it.sandboxID, it]));
  // A map's iterator also reaches what is added meanwhile.
  for (const { parentSandboxID: sandboxID, owner } of shown.values()) {
    if (!sandboxID || shown.has(sandboxID)) continue;
    shown.set(sandboxID, live.get(sandboxID) ?? { sandboxID, owner, state: "ended" });
  }
  return [...shown.values()];
}

export function showLive() {
  const { q, layout, page } = place();
  const { words, labels } = parseFilter(q);
  const hasWords = (/** @type {Live} */ it) => {
    const parts = [it.sandboxID, it.template, it.owner, it.state, it.nodeID];
    const text = [...parts, ...labelTexts(it.metadata)].join(" ").toLowerCase();
    return words.every((word) => text.includes(word.toLowerCase()));
  };
  const matching = [...live.values()].filter((it) =>
    hasLabels(it.metadata, labels) && (words.length === 0 || hasWords(it))
  );
  const lines = arrange(layout === "flat" ? matching : withSources(matching));
  const last = Math.max(0, Math.ceil(lines.length / PAGE) - 1);
  const number = Math.min(Math.max(0, parseInt(page ?? "") || 0), last);
  const [some, total] = [matching.length, live.size].map((it) => it.toLocaleString("en"));
  const note = q?.trim() ? `${some} of ${total}` : `${total} in all`;
  showRows(
    lines.slice(number * PAGE, (number + 1) * PAGE),
    last ? `${note}, page ${number + 1} of ${last + 1}` : note,
    {
      Previous: number > 0 ? String(number - 1) : undefined,
      Next: number < last ? String(number + 1) : undefined,
    },
  );
}

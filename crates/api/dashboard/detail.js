// The chosen sandbox: what went wrong, its facts, its family, its commands and its requests.

import { poll, sandboxPath, tolerate } from "./api.js";
import { closeChanges } from "./changes.js";
import { commandList } from "./commands.js";
import { all, byId, fill, keyed, link, make } from "./dom.js";
import { familyTree } from "./family.js";
import { labelTexts } from "./filter.js";
import { findings, lifeMs } from "./findings.js";
import { duration, moment, size, stateName } from "./format.js";
import { live, withState } from "./live.js";
import { go, href, place } from "./place.js";
import { requestList } from "./requests.js";
import { closeTerminal } from "./terminal.js";

/** @import { LogEntry, Report, Turn } from "./types.js" */
/** @typedef {{state: string, endAt: string, cpuCount: number, memoryMB: number}} Info */

/** A record may take many MiB, and little but its reward changes after its end. */
const ENDED_REFRESH_MS = 10_000;

/**
 * `info` is there while it lives and its node answers.
 * @type {{id?: string, record?: Report, info?: Info, turns: Turn[], warnings?: LogEntry[],
 *   loadedAt: number}}
 */
export let chosen = { turns: [], loadedAt: 0 };

/** Opens, empties or closes the panel as soon as the address names another sandbox. */
export function followChoice() {
  const [before, { id }] = [chosen.id, place()];
  if (id === before) return;
  chosen = { id, turns: [], loadedAt: 0 };
  closeTerminal();
  closeChanges();
  const hadFocus = byId("detail").contains(document.activeElement);
  for (const part of all("#findings, #facts, #family, #commands, #requests")) {
    part.replaceChildren();
  }
  byId("actions").hidden = byId("all-changes").hidden = true;
  byId("chosen").textContent = id ?? "";
  byId("detail").hidden = !id;
  if (id) byId("chosen").focus();
  else if (hadFocus) {
    (all("#rows a").find((it) => it.dataset.key === before) ?? byId("filter")).focus();
  }
}

/**
 * @param {Report} record
 * @param {Info | undefined} info
 * @param {Turn[]} turns
 */
function facts(record, info, turns) {
  const { state } = withState(record);
  const { parentSandboxID: parent, parentTurn, endedAt, stalledMs } = record;
  const machine = info ? `, ${info.cpuCount} vCPU, ${size(info.memoryMB)}` : "";
  const expiry = turns.at(-1)?.expiresAt;
  const hint = "None. The metadata coppice.turns=on keeps the state after each command.";
  /** @type {Record<string, unknown>} */
  const values = {
    State: [
      make("span", state, stateName(state)),
      endedAt ? ` after ${duration(lifeMs(record))}` : "",
    ],
    Reward: record.reward !== null && String(record.reward),
    Started: moment(record.startedAt),
    "Time left": info?.state === "running" && duration(Date.parse(info.endAt) - Date.now()),
    Stalled: stalledMs > 0 && duration(stalledMs),
    Template: (record.alias ?? record.templateID) + machine,
    Key: place().owner,
    Node: live.get(record.sandboxID)?.nodeID,
    "Forked from": parent &&
      [link(href({ id: parent }), "", parent), parentTurn ? `at turn ${parentTurn}` : ""],
    Labels: labelTexts(record.metadata).flatMap((
      q,
    ) => [link(href({ view: "episodes", q }), "", q), " "]),
    Turns: turns.length
      ? `${turns.length} kept${expiry ? ` until ${moment(expiry)}` : ""}`
      : !("coppice.turns" in record.metadata) && hint,
  };
  return Object.entries(values).flatMap(([name, value]) => {
    const parts = /** @type {(Node | string)[]} */ (value ? [value].flat() : []);
    if (parts.length === 0) return [];
    return [keyed(name, make("dt", "", name)), keyed(name, make("dd", "", ...parts))];
  });
}

/** @param {string} id */
async function load(id) {
  const path = sandboxPath(id);
  /** @type {Report | undefined} */
  const record = await poll(`${path}/record`).catch(tolerate(404));
  // A gateway would hold the request for a node that is away, in the hope that it comes back.
  const canAsk = record && !record.endReason && live.get(id)?.state !== "away";
  const [info, turns, log] = await Promise.all([
    canAsk ? poll(path).catch(tolerate(404, 502, 503)) : undefined,
    record?.metadata["coppice.turns"] ? poll(`${path}/turns`) : [],
    record && poll(`${path}/logs?level=warn&direction=backward`),
  ]);
  return { id, record, info, turns, warnings: log?.logEntries.reverse(), loadedAt: Date.now() };
}

export async function showDetail() {
  const { id } = chosen;
  if (!id) return;
  if (!chosen.record?.endReason || Date.now() - chosen.loadedAt > ENDED_REFRESH_MS) {
    const loaded = await load(id);
    if (chosen.id !== id) return;
    // Thousands of commands take longer to draw than to compare.
    const [before, after] = [chosen, loaded].map((it) =>
      JSON.stringify([it.record?.commands, it.turns])
    );
    // Requests are only ever added.
    const listed = chosen.record?.requests.length;
    const { record, turns } = chosen = loaded;
    if (listed !== record?.requests.length) {
      fill(byId("requests"), record ? requestList(record) : []);
    }
    if (before !== after) fill(byId("commands"), record ? commandList(record, turns) : []);
  }
  const { record, info, turns, warnings = [] } = chosen;
  const hadFocus = byId("actions").contains(document.activeElement);
  byId("actions").hidden = !record || Boolean(record.endReason);
  if (hadFocus && byId("actions").hidden) byId("chosen").focus();
  byId("pause").textContent = info?.state === "paused" ? "Resume" : "Pause";
  byId("fork").hidden = byId("open-terminal").hidden = info?.state !== "running";
  byId("all-changes").hidden = !info && turns.length === 0;
  if (!record) {
    const text = "This key has no record of that sandbox. It may have expired.";
    return fill(byId("findings"), [make("li", "error", text)]);
  }
  fill(byId("findings"), findings(record, warnings, !record.endReason && !info && live.has(id)));
  fill(byId("facts"), facts(record, info, turns));
  fill(byId("family"), await familyTree(record));
}

byId("close").onclick = () => go({ id: "" });
byId("detail").onkeydown = ({ key, target }) => {
  if (key === "Escape" && !byId("terminal").contains(/** @type {Node} */ (target))) go({ id: "" });
};

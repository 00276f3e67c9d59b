// The chosen sandbox: its facts, its commands, and what can be done to it.

import { call, Refusal } from "./api.js";
import { age, byId, complain, field, fill, make, size, table } from "./dom.js";
import { chosen, labels } from "./sandboxes.js";
import { closeTerminal, openTerminal } from "./terminal.js";

/**
 * @typedef {{command: string, user: string, startedAt: string, durationMs: number | null,
 *   exitCode: number | null}} Command
 */

const MOST_COMMANDS = 200;

/** @type {import("./sandboxes.js").SandboxOverview | undefined} */
let shown;

/**
 * Acts on the sandbox on screen, which may be behind the one that was just chosen.
 * @param {string} method
 * @param {string} rest
 */
function ask(method, rest) {
  return call(method, `/sandboxes/${shown?.sandboxID}${rest}`, { owner: shown?.owner });
}

export async function showDetail() {
  if (chosen?.sandboxID !== shown?.sandboxID) {
    closeTerminal();
    fill(byId("commands"), []);
  }
  const sandbox = shown = chosen;
  byId("detail").hidden = !sandbox;
  if (!sandbox) return;
  const { state } = sandbox;
  byId("chosen").textContent = sandbox.sandboxID;
  for (const id of ["pause", "fork", "open-terminal"]) {
    byId(id).hidden = state === "paused" || state === "ended";
  }
  byId("resume").hidden = state !== "paused";
  byId("kill").hidden = state === "ended";

  const record = await ask("GET", "/record").catch((error) => {
    if (error instanceof Refusal && error.status === 404) return { commands: [] };
    throw error;
  });
  const facts = Object.entries({
    State: [state, record.endReason, record.endDetail].filter(Boolean).join(": "),
    Template: `${sandbox.template}, ${size(sandbox.memoryMB)}`,
    Key: sandbox.owner,
    Node: sandbox.nodeID,
    "Forked from": sandbox.parentSandboxID,
    Metadata: labels(sandbox),
    "Out of memory": record.oomKills && `${record.oomKills} processes were killed`,
    Refused: Object.keys(record.refused ?? {}).slice(0, 20).join(", "),
  });
  fill(
    byId("facts"),
    facts.flatMap(([name, value]) => value ? [make("dt", "", name), make("dd", "", value)] : []),
  );
  /** @type {Command[]} */
  const commands = record.commands.slice(-MOST_COMMANDS).reverse();
  table(
    "commands",
    ["Command", "User", "Age", "Took", "Exit"],
    commands.map((it) => [
      make("code", "", it.command),
      it.user,
      age(it.startedAt),
      it.durationMs === null ? "" : `${it.durationMs}\u00a0ms`,
      make("span", it.exitCode ? "error" : "", String(it.exitCode ?? "")),
    ]),
  );
}

/** @type {Record<string, () => Promise<unknown>>} */
const ACTIONS = {
  pause: () => ask("POST", "/pause"),
  resume: () => ask("POST", "/connect"),
  fork: async () => {
    const [{ error }] = await ask("POST", "/fork");
    if (error) throw new Error(error.message);
  },
  kill: async () =>
    confirm(`Kill ${shown?.sandboxID}? Its state is lost.`) && await ask("DELETE", ""),
  "open-terminal": async () => {
    const { sandboxID, envdAccessToken } = await ask("GET", "");
    if (sandboxID === shown?.sandboxID) openTerminal(sandboxID, envdAccessToken);
  },
};

for (const [id, act] of Object.entries(ACTIONS)) {
  byId(id).onclick = async () => {
    field(id).disabled = true;
    complain(null);
    await act().catch(complain);
    field(id).disabled = false;
    dispatchEvent(new Event("stale"));
  };
}

// What the buttons do to the chosen sandbox.

import { call, sandboxPath } from "./api.js";
import { showChanges } from "./changes.js";
import { chosen } from "./detail.js";
import { byId, onPress, press } from "./dom.js";
import { go } from "./place.js";
import { openTerminal } from "./terminal.js";

/** A fork inherits its source's labels, so it has one that tells it from the run's episodes. */
const FORK = { timeout: 3600, metadata: { forkedBy: "dashboard" } };

/**
 * @param {string} method
 * @param {string} rest
 * @param {object} [body]
 */
function ask(method, rest, body) {
  return call(method, sandboxPath(String(chosen.id)) + rest, { body });
}

async function terminal() {
  const { sandboxID, envdAccessToken } = await ask("GET", "");
  if (sandboxID === chosen.id) await openTerminal(sandboxID, envdAccessToken);
}

/**
 * Forks, and goes to the fork with a terminal open.
 * @param {number} [turn]
 */
async function fork(turn) {
  const source = chosen.id;
  const [{ sandbox, error }] = await ask("POST", "/fork", { ...FORK, turn });
  if (error) throw new Error(error.message);
  if (chosen.id !== source) return;
  go({ id: sandbox.sandboxID });
  await terminal();
}

/** @param {number} turn */
function changesOfTurn(turn) {
  const from = chosen.turns.findLast((it) => it.turn < turn)?.turn;
  const title = `Changes from ${from ? `turn ${from}` : "its template"} to turn ${turn}`;
  return showChanges(String(chosen.id), title, turn, from);
}

onPress(
  "pause",
  () =>
    chosen.info?.state === "paused"
      ? ask("POST", "/connect", { keepTimeout: true })
      : ask("POST", "/pause"),
);
onPress("fork", () => fork());
onPress("open-terminal", terminal);
onPress(
  "kill",
  async () => confirm(`Kill ${chosen.id}? Its state is lost.`) && await ask("DELETE", ""),
);
onPress("all-changes", () => {
  // Only its turns are left of a sandbox that has ended.
  const turn = chosen.info ? undefined : chosen.turns.at(-1)?.turn;
  const title = `Changes from its template to ${turn ? `turn ${turn}, the last` : "now"}`;
  return showChanges(String(chosen.id), title, turn);
});
byId("commands").onclick = ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  const act = target.dataset.act === "fork" ? fork : changesOfTurn;
  press(target, () => act(Number(target.dataset.turn)));
};

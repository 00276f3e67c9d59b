// Every command of a sandbox, oldest first, with its output and its turn.

import { keyed, make } from "./dom.js";
import { count, duration, size } from "./format.js";

/** @import { Command, Report, Turn } from "./types.js" */

/**
 * `actions.js` handles the buttons.
 * @param {number | null} number
 * @param {Turn | undefined} kept
 */
function turnPart(number, kept) {
  if (number === null) return [];
  if (!kept) return [make("span", "turn dim", `turn ${number}, not kept`)];
  const buttons = [["changes", "Changes", "of"], ["fork", "Fork", "at"]].map(
    ([act, text, word]) => {
      const button = make("button", "", text);
      Object.assign(button.dataset, { act, turn: number });
      button.ariaLabel = `${text} ${word} turn ${number}`;
      return button;
    },
  );
  const name = make("span", "dim", `turn ${number}`);
  name.title = `It stores ${size(kept.storedBytes / 2 ** 20)}.`;
  return [keyed("turn", make("span", "turn", name, ...buttons))];
}

/** @param {Command} command */
function result({ exitCode, status, timedOut }) {
  if (timedOut) return make("span", "error", "timed out");
  if (exitCode === null) return make("span", "warning", "not finished");
  const text = exitCode < 0 && status ? status : `exit ${exitCode}`;
  return make("span", exitCode ? "error" : "dim", text);
}

/** @param {Command} command */
function outputPart({ output }) {
  if (!output || !(output.stdout || output.stderr || output.omittedBytes)) return [];
  const { stdout, stderr, omittedBytes } = output;
  const title = omittedBytes ? `Output, with ${count(omittedBytes, "byte")} left out` : "Output";
  const streams = [make("pre", "", stdout), make("pre", "error", stderr)];
  return [
    make("details", "", make("summary", "", title), ...streams.filter((it) => it.textContent)),
  ];
}

/**
 * @param {Report} record
 * @param {Turn[]} turns
 */
export function commandList({ commands, startedAt }, turns) {
  const kept = new Map(turns.map((it) => [it.turn, it]));
  const told = new Set(commands.map((it) => it.turn));
  const items = commands.map((it) => {
    const took = it.durationMs === null ? "" : `took ${duration(it.durationMs)}, `;
    const at = duration(Date.parse(it.startedAt) - Date.parse(startedAt));
    const about = make("span", "dim", `${took}at ${at}, as ${it.user}`);
    const line = make(
      "div",
      "tools",
      result(it),
      about,
      ...turnPart(it.turn, kept.get(it.turn ?? 0)),
    );
    return make("div", "command", make("code", "", it.command), line, ...outputPart(it));
  });
  // The guest reports commands and the host captures turns, so a turn may lack its command.
  const untold = turns.filter((it) => !told.has(it.turn)).map((it) => {
    const note = make("span", "dim", "Its command was not recorded.");
    return make("div", "command", make("div", "tools", note, ...turnPart(it.turn, it)));
  });
  const title = make("h3", "", count(commands.length, "command"));
  return [title, ...items, ...untold];
}

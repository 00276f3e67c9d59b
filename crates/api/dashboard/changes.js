// The files that a sandbox changed. Each request starts a helper VM, so no refresh makes one.

import { call, download, sandboxPath } from "./api.js";
import { byId, field, make, onPress, table } from "./dom.js";
import { count } from "./format.js";
import { query } from "./place.js";

/** @typedef {{path: string, change: string}} Change */

const MOST_PATHS = 1000;

const dialog = /** @type {HTMLDialogElement} */ (byId("changes"));
/** @type {{tarPath: string, id: string, changes?: Change[], stop: AbortController} | undefined} */
let shown;

/** @param {unknown} text */
function note(text) {
  byId("changes-note").textContent = text instanceof Error ? text.message : String(text);
}

function draw() {
  if (!shown?.changes) return;
  const part = field("path-filter").value;
  const matching = shown.changes.filter((it) => it.path.includes(part));
  const rest = matching.length > MOST_PATHS ? `, of which the first ${MOST_PATHS} are listed` : "";
  note(`${count(matching.length, "path")}${rest}`);
  const rows = matching.slice(0, MOST_PATHS);
  table(
    "paths",
    [],
    rows.map((it) => [make("span", it.change, it.change), make("code", "", it.path)]),
  );
}

/**
 * @param {string} id
 * @param {string} title
 * @param {number} [turn] The present, if absent.
 * @param {number} [fromTurn] Its template, if absent.
 */
export async function showChanges(id, title, turn, fromTurn) {
  const span = { turn: turn?.toString(), from: fromTurn ? `${id}@${fromTurn}` : "" };
  const path = (tar = "") => `${sandboxPath(id)}/changes${query({ ...span, tar })}`;
  shown?.stop.abort();
  shown = { tarPath: path("true"), id, stop: new AbortController() };
  const [asked, { signal }] = [shown, shown.stop];
  byId("changes-title").textContent = title;
  byId("paths").replaceChildren();
  field("path-filter").value = "";
  note("Comparing the disks…");
  dialog.showModal();
  try {
    asked.changes = await call("GET", path(), { signal });
    draw();
  } catch (error) {
    if (!signal.aborted) note(error);
  }
}

export function closeChanges() {
  dialog.close();
}

dialog.onclose = () => dialog.open || shown?.stop.abort();
byId("close-changes").onclick = closeChanges;
byId("path-filter").oninput = draw;
onPress(
  "download",
  async () => shown && await download(shown.tarPath, `${shown.id}.tar`).catch(note),
);

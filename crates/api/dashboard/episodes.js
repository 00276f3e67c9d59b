// The records of sandboxes, ended ones too. The server filters them, and gives a page at a time.

import { call, download, poll, pollPage, sandboxPath, tolerate } from "./api.js";
import { byId, fill, link, make, onPress } from "./dom.js";
import { metadataParameter, parseFilter } from "./filter.js";
import { count } from "./format.js";
import { withState } from "./live.js";
import { href, place, query } from "./place.js";
import { arrange, showRows } from "./rows.js";
import { loadRuns, tally } from "./runs.js";

/** @import { Summary } from "./types.js" */

/** The filters on screen, as the API names them. */
function filters() {
  const { q, outcome, fault, family } = place();
  return { metadata: metadataParameter(parseFilter(q).labels), endReason: outcome, fault, family };
}

/**
 * An ID names one sandbox, so the other filters do not hide it.
 * @param {string[]} ids
 */
async function showFound(ids) {
  const find = (/** @type {string} */ id) => poll(`${sandboxPath(id)}/record`).catch(tolerate(404));
  const asked = [...new Set(ids)].filter((id) => /^[a-z0-9]+$/.test(id));
  /** @type {Summary[]} */
  const found = (await Promise.all(asked.map(find))).filter(Boolean);
  const hint = "No record has that ID. Type a whole ID, or a label as name=value.";
  showRows(arrange(found.map(withState)), found.length ? count(found.length, "episode") : hint);
}

async function showPage() {
  const { page } = place();
  const { body, next } = await pollPage(`/records${query({ ...filters(), nextToken: page })}`);
  const note = count(body.length, "episode") + (page || next ? " on this page" : "");
  showRows(arrange(body.map(withState)), note, { Newest: page && "", Older: next || undefined });
}

/** @param {string[][]} labels */
async function summary(labels) {
  const { family } = place();
  if (family) {
    return [
      make("span", "", `The family of ${family}`),
      link(href({ family: "" }), "", "Show all"),
    ];
  }
  if (labels.length !== 1) return [];
  const [[name, value]] = labels;
  return (await loadRuns(name)).filter((it) => it.value === value).map((it) => tally(name, it));
}

export async function showEpisodes() {
  const { q, outcome, fault, family } = place();
  const { words, labels } = parseFilter(q);
  // These act by labels alone, so they are offered only when the list is what they would act on.
  const isGroup = labels.length > 0 && !(words.length || outcome || fault || family);
  byId("pause-all").hidden = byId("resume-all").hidden = !isGroup;
  byId("export").hidden = words.length > 0;
  await (words.length ? showFound(words) : showPage());
  fill(byId("summary"), await summary(labels));
}

/** @param {"pause" | "resume"} verb */
async function actOnAll(verb) {
  if (!confirm(`Do you want to ${verb} every sandbox with ${place().q}?`)) return;
  const { failed } = await call(
    "POST",
    `/sandboxes/${verb}${query({ metadata: filters().metadata })}`,
  );
  const failures = Object.entries(failed);
  if (failures.length === 0) return;
  const what = count(failures.length, "sandbox", "sandboxes");
  throw new Error(`${what} did not ${verb}. The first is ${failures[0].join(": ")}`);
}

onPress("pause-all", () => actOnAll("pause"));
onPress("resume-all", () => actOnAll("resume"));
onPress("export", () => download(`/records/export${query(filters())}`, "episodes.jsonl"));

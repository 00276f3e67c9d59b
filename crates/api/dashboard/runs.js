// Runs: the sandboxes that share a label's value, summed up by outcome and fault.

import { poll } from "./api.js";
import { byId, field, fill, keyed, link, make } from "./dom.js";
import { labelText } from "./filter.js";
import { age, count, reward, stateName } from "./format.js";
import { href, place, query } from "./place.js";

/** @import { Run } from "./types.js" */

/** Tried in turn unless the user names one. The second is the Harbor plug-in's. */
const USUAL_LABELS = ["run", "job_id"];
const OUTCOMES = ["none", "killed", "exited", "expired", "lost"];
const FAULTS = ["guest", "machine"];

/**
 * @param {string} key
 * @returns {Promise<Run[]>}
 */
export function loadRuns(key) {
  return poll(`/runs${query({ key })}`);
}

/**
 * A run's figures. Each count is a link to the episodes behind it.
 * @param {string} label
 * @param {Run} run
 */
export function tally(label, { value, sandboxes, endReasons, faults, meanReward, rewarded }) {
  const episodes = { view: "episodes", q: labelText([label, value]) };
  const mean = meanReward === null
    ? []
    : [make("span", "", `mean reward ${reward(meanReward)} of ${rewarded.toLocaleString("en")}`)];
  return make(
    "div",
    "tally",
    keyed("all", link(href(episodes), "dim", count(sandboxes, "episode"))),
    ...OUTCOMES.filter((it) => endReasons[it]).map((outcome) => {
      const text = count(endReasons[outcome], stateName(outcome), stateName(outcome));
      return keyed(outcome, link(href({ ...episodes, outcome }), outcome, text));
    }),
    ...FAULTS.filter((it) => faults[it]).map((fault) =>
      keyed(
        fault,
        link(href({ ...episodes, fault }), fault, count(faults[fault], `${fault} fault`)),
      )
    ),
    ...mean,
  );
}

/**
 * @param {string} label
 * @param {Run} run
 */
function line(label, run) {
  const shares = OUTCOMES.filter((it) => run.endReasons[it]).map((outcome) => {
    const share = make("i", outcome);
    share.style.flexGrow = String(run.endReasons[outcome]);
    return share;
  });
  const q = labelText([label, run.value]);
  const parts = [
    link(href({ view: "episodes", q }), "", q),
    make("div", "shares", ...shares),
    tally(label, run),
    make("span", "dim", `${age(run.lastStartedAt)} ago`),
  ];
  return keyed(q, make("div", "run", ...parts));
}

export async function showRuns() {
  const named = place().label?.trim();
  const labels = named ? [named] : USUAL_LABELS;
  for (const label of labels) {
    const runs = await loadRuns(label);
    if (runs.length === 0) continue;
    field("label").placeholder = label;
    return fill(byId("runs"), runs.map((run) => line(label, run)));
  }
  const hint = `No sandbox has the label ${labels.join(" or ")}. Create sandboxes with metadata ` +
    `such as ${labelText([labels[0], "7"])} to see them summed up here, or `;
  const everything = link(href({ view: "episodes" }), "", "list every sandbox");
  fill(byId("runs"), [make("p", "", hint, everything, ".")]);
}

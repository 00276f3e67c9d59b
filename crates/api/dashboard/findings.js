// What went wrong in a sandbox, in words, with the verdict first.

import { make } from "./dom.js";
import { count, duration } from "./format.js";

/** @import { LogEntry, Report } from "./types.js" */

/** Every VM waits a little for its host. Less than this is only listed among the facts. */
const NOTABLE_STALL = { ms: 1000, shareOfLife: 0.1 };
const MOST_TARGETS = 20;
/**
 * The titles of the events that only the log has.
 * @type {Record<string, string>}
 */
const EVENTS = {
  recovered: "Recovered",
  storage_failed: "Storage failed",
  turn_skipped: "Turn missing",
  unflushed: "Not flushed",
  vm_failed: "VM failed",
};
const MOST_EVENTS = 10;

/** @param {Report} record */
export function lifeMs({ startedAt, endedAt }) {
  return (endedAt ? Date.parse(endedAt) : Date.now()) - Date.parse(startedAt);
}

/**
 * @param {Report} record
 * @param {string} outcome
 * @returns {[number, string, string, string]}
 */
function unanswered({ requests }, outcome) {
  const all = requests.filter((it) => it.outcome === outcome);
  const first = `the first is ${all[0]?.method} ${all[0]?.url}: ${all[0]?.reason}`;
  return [all.length, "warning", `${count(all.length, "request")} ${outcome}`, first];
}

/**
 * @param {Report} record
 * @param {LogEntry[]} warnings
 * @param {boolean} isUnreachable Whether it lives on a node that does not answer.
 */
export function findings(record, warnings, isUnreachable) {
  const { fault, endReason, stalledMs, oomKills } = record;
  const life = lifeMs(record);
  const late = record.commands.filter((it) => it.timedOut).length;
  const refused = Object.entries(record.refused).map(([target, times]) => `${target} (${times}×)`);
  const targets = refused.slice(0, MOST_TARGETS).join(", ") +
    (refused.length > MOST_TARGETS ? ` and ${refused.length - MOST_TARGETS} more` : "");
  const hasStalled = stalledMs >= Math.max(NOTABLE_STALL.ms, NOTABLE_STALL.shareOfLife * life);
  /** @type {[applies: unknown, className: string, title: string, text: string | null][]} */
  const possible = [
    [isUnreachable, "error", "Node away", "its node does not answer, so this record may be old"],
    [fault, String(fault), `The ${fault}'s fault`, record.faultEvidence],
    [endReason === "lost", "error", "Lost", record.endDetail],
    [endReason === "expired", "warning", "Timed out", `its time was up after ${duration(life)}`],
    [record.unresponsive, "error", "Unresponsive", "its envd stopped answering"],
    [record.diskFull, "warning", "Disk full", "the guest filled its disk"],
    [record.hostDiskFull, "error", "Host's disk full", "its writes had to wait for room"],
    [
      oomKills,
      "warning",
      "Out of memory",
      `the guest killed ${count(oomKills, "process", "processes")}`,
    ],
    [late, "warning", "Time limit", `${count(late, "command")} timed out`],
    [
      hasStalled,
      "warning",
      "Stalled",
      `the host kept it waiting for ${duration(stalledMs)} of ${duration(life)}`,
    ],
    [refused.length, "warning", "Network refused", targets],
    unanswered(record, "refused"),
    unanswered(record, "failed"),
    [
      record.truncated,
      "warning",
      "Truncated",
      "it had more commands, requests or refusals than a record keeps",
    ],
  ];
  const events = warnings.filter((it) => it.fields.type in EVENTS).slice(-MOST_EVENTS);
  for (const { level, fields, message } of events) {
    possible.push([true, level === "error" ? "error" : "warning", EVENTS[fields.type], message]);
  }
  return possible.filter(([applies]) => applies).map(([, className, title, text]) =>
    make("li", className, make("b", "", title), make("span", "", text ? `: ${text}` : ""))
  );
}

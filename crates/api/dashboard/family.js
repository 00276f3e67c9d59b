// The tree of forks that a sandbox belongs to, ended ones too.

import { pollPage, tolerate } from "./api.js";
import { link, make } from "./dom.js";
import { withState } from "./live.js";
import { href, query } from "./place.js";
import { rowElement, tree } from "./rows.js";

/** @import { Row, Summary } from "./types.js" */

/**
 * Nothing for a sandbox that is alone.
 * @param {Summary} record
 */
export async function familyTree(record) {
  const family = record.ancestors[0] ?? record.sandboxID;
  // A revoked key's records can be read only one by one.
  const page = await pollPage(`/records${query({ family })}`).catch(tolerate(400));
  /** @type {Summary[]} */
  const members = [...page?.body ?? [], record];
  /** @type {Map<string, Row>} */
  const rows = new Map(members.map((it) => [it.sandboxID, withState(it)]));
  // An ancestor may be on a later page, or its record may have expired.
  for (const { ancestors } of members) {
    for (const [index, sandboxID] of ancestors.entries()) {
      if (rows.has(sandboxID)) continue;
      rows.set(sandboxID, { sandboxID, parentSandboxID: ancestors[index - 1], state: "" });
    }
  }
  if (rows.size < 2) return [];
  const rest = link(href({ view: "episodes", family, id: record.sandboxID }), "", "List them all");
  return [
    make("h3", "", "Fork tree"),
    make("div", "rows", ...tree([...rows.values()]).map(rowElement)),
    ...page?.next ? [make("p", "", "These are the newest forks. ", rest)] : [],
  ];
}

// The builds of the last hour, and the log of one.

import { poll } from "./api.js";
import { byId, keyed, link, make, table } from "./dom.js";
import { age } from "./format.js";
import { href, place } from "./place.js";

/**
 * @typedef {{owner: string, name: string, templateID: string, buildID: string, status: string,
 *   createdAt: string}} Build
 */

const MOST_BUILDS = 500;

/** The build whose log is on screen, and how many of its lines are. */
let followed = { id: "", lines: 0 };

/** @param {Build} build */
function chooser({ buildID, name }) {
  const element = link(href({ build: buildID }), "", name);
  element.ariaCurrent = buildID === place().build ? "true" : null;
  return keyed(buildID, element);
}

/** @param {Build} build */
async function showLog({ templateID, buildID, owner }) {
  if (followed.id !== buildID) {
    followed = { id: buildID, lines: 0 };
    byId("build-log").replaceChildren();
  }
  const path = `/templates/${templateID}/builds/${buildID}/status?logsOffset=${followed.lines}`;
  /** @type {{logs: string[]}} */
  const { logs } = await poll(path, { owner });
  followed.lines += logs.length;
  if (logs.length) byId("build-log").append(`${logs.join("\n")}\n`);
}

/** @param {string[]} nodes */
export async function showBuilds(nodes) {
  // A node that does not answer hides only its own.
  const answers = await Promise.allSettled(
    nodes.map((node) => poll("/node/builds", { node, owner: "" })),
  );
  if (answers[0]?.status === "rejected" && answers.every((it) => it.status === "rejected")) {
    throw answers[0].reason;
  }
  /** @type {Build[]} */
  const builds = answers.flatMap((it) => it.status === "fulfilled" ? it.value : []);
  builds.sort((a, b) => Date.parse(b.createdAt) - Date.parse(a.createdAt));
  table(
    "build-list",
    ["Template", "State", "Key", "Age"],
    builds.slice(0, MOST_BUILDS).map((it) => [
      chooser(it),
      make("span", it.status, it.status),
      it.owner,
      age(it.createdAt),
    ]),
  );

  const chosen = builds.find((it) => it.buildID === place().build);
  if (chosen) await showLog(chosen);
}

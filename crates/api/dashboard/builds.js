// The builds of the last hour, and the log of one.

import { call } from "./api.js";
import { age, byId, make, table } from "./dom.js";

/**
 * @typedef {{owner: string, name: string, templateID: string, buildID: string, status: string,
 *   createdAt: string}} Build
 */

const MOST_BUILDS = 500;

/** @type {{build: Build, lines: number} | undefined} */
let followed;

/** @param {Build} build */
function chooser(build) {
  const button = make(
    "button",
    build.buildID === followed?.build.buildID ? "chosen" : "",
    build.name,
  );
  button.dataset.id = build.buildID;
  button.onclick = () => {
    followed = { build, lines: 0 };
    byId("build-log").replaceChildren();
    dispatchEvent(new Event("stale"));
  };
  return button;
}

/** @param {string[]} nodes */
export async function showBuilds(nodes) {
  // A node that does not answer hides only its own.
  const answers = await Promise.allSettled(
    nodes.map((node) => call("GET", "/node/builds", { node })),
  );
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

  const asked = followed;
  if (!asked) return;
  const { templateID, buildID, owner } = asked.build;
  const path = `/templates/${templateID}/builds/${buildID}/status?logsOffset=${asked.lines}`;
  /** @type {{logs: string[]}} */
  const { logs } = await call("GET", path, { owner });
  if (asked !== followed || logs.length === 0) return;
  asked.lines += logs.length;
  byId("build-log").append(`${logs.join("\n")}\n`);
}

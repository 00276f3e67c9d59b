// Signs in, switches between the views, and keeps the one on screen up to date.

import { key, Refusal } from "./api.js";
import { showBuilds } from "./builds.js";
import { showDetail } from "./detail.js";
import { byId, complain, field } from "./dom.js";
import { showNodes } from "./nodes.js";
import { showSandboxes } from "./sandboxes.js";
import { showStages } from "./stages.js";

const PAUSE_MS = 1000;
/** A slow answer lengthens the pause, so that a tab takes at most a fifth of a server's core. */
const PAUSE_FOR_WORK = 4;

/** @type {Record<string, (nodes: string[]) => Promise<void>>} */
const VIEWS = {
  sandboxes: () => showSandboxes().then(showDetail),
  latency: showStages,
  builds: showBuilds,
};

let wake = () => {};
let isStale = false;
let hasFailed = false;
let wasIn = false;

/** @param {boolean} isIn */
function showSignedIn(isIn) {
  for (const part of document.querySelectorAll("main, nav")) part.toggleAttribute("hidden", !isIn);
  byId("sign-in").hidden = isIn;
}

async function refresh() {
  const view = Object.keys(VIEWS).find((name) => location.hash === `#${name}`) ?? "sandboxes";
  for (const name of Object.keys(VIEWS)) {
    byId(name).hidden = name !== view;
    document.querySelector(`a[href="#${name}"]`)?.toggleAttribute("aria-current", name === view);
  }
  if (!key.get()) return showSignedIn(false);
  try {
    const nodes = await showNodes();
    showSignedIn(wasIn = true);
    await VIEWS[view](nodes);
    if (hasFailed) complain(null);
    hasFailed = false;
  } catch (error) {
    hasFailed = true;
    complain(error);
    if (error instanceof Refusal && error.status === 401) {
      key.set("");
      // The page holds what that key saw, and perhaps its terminal.
      if (wasIn) location.reload();
      showSignedIn(false);
    }
  }
}

function hurry() {
  isStale = true;
  wake();
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const typed = field("key").value.trim();
  hasFailed = !/^[!-~]+$/.test(typed);
  if (hasFailed) return complain("an API key is one word of ASCII");
  key.set(typed);
  field("key").value = "";
  complain(null);
  hurry();
};
byId("sign-out").onclick = () => {
  key.set("");
  location.reload();
};
addEventListener("hashchange", hurry);
addEventListener("stale", hurry);
document.addEventListener("visibilitychange", hurry);

while (true) {
  const start = performance.now();
  isStale = false;
  if (!document.hidden) await refresh();
  if (isStale) continue;
  await new Promise((resolve) => {
    wake = () => resolve(null);
    setTimeout(wake, Math.max(PAUSE_MS, PAUSE_FOR_WORK * (performance.now() - start)));
  });
}

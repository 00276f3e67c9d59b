// Signs in, switches between the views, and keeps the one on screen up to date.

import "./actions.js";
import { cancelPolls, key, Refusal } from "./api.js";
import { showBuilds } from "./builds.js";
import { showControls, showOwners } from "./controls.js";
import { followChoice, showDetail } from "./detail.js";
import { all, byId, complain, field } from "./dom.js";
import { showEpisodes } from "./episodes.js";
import { noteAsked, noteEmpty, noteFailed, noteFresh } from "./freshness.js";
import { loadLive, showLive } from "./live.js";
import { showNodes } from "./nodes.js";
import { place } from "./place.js";
import { showRuns } from "./runs.js";
import { showStages } from "./stages.js";

const PAUSE_MS = 1000;
/** A slow answer lengthens the pause, so that a tab takes about a fifth of a server's core. */
const PAUSE_FOR_WORK = 4;
const LONGEST_PAUSE_MS = 5000;

/** @type {Record<string, (nodes: string[]) => Promise<unknown>>} */
const VIEWS = {
  runs: showRuns,
  episodes: () => loadLive().then(showEpisodes).then(showDetail),
  live: () => loadLive().then(showLive).then(showDetail),
  latency: showStages,
  builds: showBuilds,
};

let wake = () => {};
let isStale = false;
let wasIn = false;

/** @param {boolean} isIn */
function showSignedIn(isIn) {
  for (const part of all("main, nav, #account")) part.hidden = !isIn;
  byId("sign-in").hidden = isIn;
  if (!isIn) noteEmpty();
}

async function refresh() {
  if (!key.get()) return showSignedIn(false);
  noteAsked();
  try {
    const nodes = await showNodes();
    showSignedIn(wasIn = true);
    await showOwners();
    await VIEWS[String(place().view)](nodes);
    noteFresh();
  } catch (error) {
    if (error instanceof DOMException && error.name === "AbortError") return;
    if (!(error instanceof Refusal && error.status === 401)) return noteFailed(error);
    complain(error);
    key.set("");
    // The page holds what that key saw, and perhaps its terminal.
    if (wasIn) location.reload();
    showSignedIn(false);
  }
}

function hurry() {
  isStale = true;
  wake();
}

function navigate() {
  cancelPolls();
  complain(null);
  showControls();
  followChoice();
  hurry();
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const typed = field("key").value.trim();
  if (!/^[!-~]+$/.test(typed)) return complain("an API key is one word of ASCII");
  key.set(typed);
  field("key").value = "";
  navigate();
};
byId("sign-out").onclick = () => {
  key.set("");
  location.replace(location.pathname);
};
addEventListener("hashchange", navigate);
addEventListener("stale", hurry);
document.addEventListener("visibilitychange", hurry);

navigate();
while (true) {
  const start = performance.now();
  isStale = false;
  if (!document.hidden) await refresh();
  if (isStale) continue;
  const pause = Math.max(PAUSE_MS, PAUSE_FOR_WORK * (performance.now() - start));
  await new Promise((resolve) => {
    wake = () => resolve(null);
    setTimeout(wake, Math.min(pause, LONGEST_PAUSE_MS));
  });
}

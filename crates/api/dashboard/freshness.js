// Says so when the page's data is old, whether the server refuses, has gone, or only hangs.

import { Refusal } from "./api.js";
import { all, byId, fill } from "./dom.js";
import { moment } from "./format.js";

const PATIENCE_MS = 5000;

/** When the last refresh succeeded, and since when one has been awaited. Zero for never. */
let freshAt = 0;
let waitingSince = 0;
let failure = "";

function draw() {
  const hangs = waitingSince && Date.now() - waitingSince > PATIENCE_MS;
  const reason = failure || (hangs ? "the server has not answered yet" : "");
  const what = freshAt ? `This data is old, from ${moment(freshAt)}` : "There is no data";
  byId("outdated").hidden = !reason;
  fill(byId("outdated"), [new Text(reason && `${what}: ${reason}.`)]);
  all("main")[0].classList.toggle("outdated", Boolean(reason));
}

export function noteAsked() {
  waitingSince ||= Date.now();
}

export function noteFresh() {
  [freshAt, waitingSince, failure] = [Date.now(), 0, ""];
  draw();
}

/** @param {unknown} error */
export function noteFailed(error) {
  failure = error instanceof Refusal ? error.message : "the server does not answer";
  if (!(error instanceof Refusal)) console.warn(error);
  draw();
}

/** For a page that has been signed out, and so shows no data. */
export function noteEmpty() {
  [freshAt, waitingSince, failure] = [0, 0, ""];
  draw();
}

setInterval(draw, 1000);

// The list of sandboxes, flat or as a tree of forks. Only the rows in sight have elements.

import { call } from "./api.js";
import { age, byId, field, fill, make } from "./dom.js";

/**
 * @typedef {{sandboxID: string, owner: string, template: string, parentSandboxID?: string,
 *   nodeID?: string, state: string, startedAt: string, memoryMB: number,
 *   metadata: Record<string, string>}} SandboxOverview
 */

/** As in style.css. */
const ROW_PX = 28;
const SPARE_ROWS = 10;
const MOST_INDENTS = 6;

/** @type {SandboxOverview[]} */
let all = [];
/** @type {{sandbox: SandboxOverview, depth: number}[]} */
let rows = [];
/** @type {SandboxOverview | undefined} */
export let chosen;

/** @param {SandboxOverview} sandbox */
export function labels({ metadata }) {
  return Object.entries(metadata).map((pair) => pair.join("=")).join(" ");
}

/**
 * Each fork follows its source. A source that has ended, or is filtered out, keeps its row.
 * @param {SandboxOverview[]} sandboxes
 */
function tree(sandboxes) {
  const known = new Map(all.map((it) => [it.sandboxID, it]));
  const shown = new Map(sandboxes.map((it) => [it.sandboxID, it]));
  // A map's iterator also reaches what is added meanwhile.
  for (const child of shown.values()) {
    const sandboxID = child.parentSandboxID;
    if (!sandboxID || shown.has(sandboxID)) continue;
    const ended = { ...child, sandboxID, parentSandboxID: undefined, state: "ended", metadata: {} };
    shown.set(sandboxID, known.get(sandboxID) ?? ended);
  }
  const children = Map.groupBy(shown.values(), (it) => it.parentSandboxID);
  const ordered = [];
  const pending = (children.get(undefined) ?? []).map((sandbox) => ({ sandbox, depth: 0 }))
    .reverse();
  for (let row = pending.pop(); row; row = pending.pop()) {
    ordered.push(row);
    for (const sandbox of children.get(row.sandbox.sandboxID) ?? []) {
      pending.push({ sandbox, depth: row.depth + 1 });
    }
  }
  return ordered;
}

function arrange() {
  const words = field("filter").value.toLowerCase().split(" ").filter(Boolean);
  const matching = words.length === 0 ? all : all.filter((it) => {
    const text = [it.sandboxID, it.template, it.owner, it.state, it.nodeID, labels(it)].join(" ");
    return words.every((word) => text.toLowerCase().includes(word));
  });
  rows = field("as-tree").checked
    ? tree(matching)
    : matching.map((sandbox) => ({ sandbox, depth: 0 }));
  const [some, total] = [matching, all].map((list) => list.length.toLocaleString("en"));
  byId("count").textContent = words.length ? `${some} of ${total}` : `${total} in all`;
  byId("rows").style.height = `${rows.length * ROW_PX}px`;
  draw();
}

function draw() {
  const { scrollTop, clientHeight } = byId("scroller");
  const first = Math.max(0, Math.floor(scrollTop / ROW_PX) - SPARE_ROWS);
  const inSight = rows.slice(first, first + Math.ceil(clientHeight / ROW_PX) + 2 * SPARE_ROWS);
  const elements = inSight.map(({ sandbox, depth }, index) => {
    const { sandboxID, state, template, startedAt } = sandbox;
    const branch = depth ? `${" ".repeat(2 * Math.min(depth, MOST_INDENTS) - 2)}└ ` : "";
    const element = make(
      "button",
      sandboxID === chosen?.sandboxID ? "row chosen" : "row",
      make("span", "", branch + sandboxID),
      make("span", state, state),
      make("span", "", template),
      make("span", "dim", state === "ended" ? "" : age(startedAt)),
      make("span", "dim", labels(sandbox).slice(0, 200)),
    );
    element.dataset.id = sandboxID;
    element.style.top = `${(first + index) * ROW_PX}px`;
    return element;
  });
  // A row that is replaced under the pointer or with the focus would lose its click.
  const old = new Map(
    [...byId("rows").querySelectorAll("button")].map((it) => [it.dataset.id, it]),
  );
  for (const element of elements) {
    const kept = old.get(element.dataset.id);
    old.delete(element.dataset.id);
    if (!kept) {
      byId("rows").append(element);
      continue;
    }
    kept.className = element.className;
    kept.style.top = element.style.top;
    fill(kept, [...element.childNodes]);
  }
  old.forEach((element) => element.remove());
}

export async function showSandboxes() {
  all = await call("GET", "/overview");
  const id = chosen?.sandboxID;
  if (chosen) chosen = all.find((it) => it.sandboxID === id) ?? { ...chosen, state: "ended" };
  arrange();
}

byId("scroller").onscroll = draw;
byId("filter").oninput = byId("as-tree").onchange = arrange;
byId("rows").onclick = ({ target }) => {
  const id = target instanceof Element && target.closest("button")?.dataset.id;
  chosen = rows.find((row) => row.sandbox.sandboxID === id)?.sandbox ?? chosen;
  draw();
  dispatchEvent(new Event("stale"));
};

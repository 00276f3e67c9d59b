// Keeps the navigation and the filters in step with the page's address.

import { poll } from "./api.js";
import { all, byId, field, fill, keyed } from "./dom.js";
import { isOperator, OPERATOR } from "./nodes.js";
import { go, href, place } from "./place.js";

const TYPING_MS = 200;

const controls = /** @type {HTMLInputElement[]} */ (all("[data-param]"));
/** The control whose latest keystrokes are not in the address yet. */
let typedIn = /** @type {HTMLInputElement | undefined} */ (undefined);
let timer = 0;

export function showControls() {
  const here = place();
  for (const part of all("[data-views]")) {
    part.hidden = !part.dataset.views?.split(" ").includes(String(here.view));
  }
  for (const tab of all("nav a")) {
    tab.setAttribute("href", href({ view: tab.dataset.view }));
    tab.ariaCurrent = tab.dataset.view === here.view ? "page" : null;
  }
  for (const control of controls) {
    const value = here[String(control.dataset.param)] ?? "";
    if (control !== typedIn && control.value !== value) control.value = value;
  }
}

/** Records belong to a key, so the operator chooses whose to see. */
export async function showOwners() {
  const { owner, view } = place();
  if (!isOperator()) return owner && go({ owner: "" }, { replace: true });
  /** @type {{name: string}[]} */
  const keys = await poll("/keys", { owner: "" });
  const names = new Set([OPERATOR, ...keys.map((it) => it.name), owner ?? OPERATOR]);
  fill(byId("owner"), [...names].map((name) => keyed(name, new Option(`Key: ${name}`, name))));
  if (field("owner").value !== (owner ?? OPERATOR)) field("owner").value = owner ?? OPERATOR;
  byId("owner").hidden = names.size < 2 || view !== "runs" && view !== "episodes";
}

function commit() {
  clearTimeout(timer);
  const control = typedIn;
  typedIn = undefined;
  if (!control) return;
  const replace = control instanceof HTMLInputElement;
  go({ [String(control.dataset.param)]: control.value, page: "" }, { replace });
}

for (const control of controls) {
  control.oninput = () => {
    typedIn = control;
    clearTimeout(timer);
    timer = setTimeout(commit, TYPING_MS);
  };
  control.onchange = commit;
}
byId("owner").onchange = () => {
  const { value } = field("owner");
  go({ owner: value === OPERATOR ? "" : value, page: "", id: "", family: "" });
};

// The filter's text: labels such as `run=7` or `task="a b"`, and plain words.

const QUOTED = /"(?:\\.|[^"\\])*"/g;
const TERM = new RegExp(`(?=\\S)(${QUOTED.source}|[^\\s=]*)(?:=(${QUOTED.source}|\\S*))?`, "g");

/** @param {string} text */
function unquote(text) {
  try {
    return text.startsWith('"') ? String(JSON.parse(text)) : text;
  } catch {
    // Its closing quote has not been typed yet.
    return text;
  }
}

/** @param {string | undefined} text */
export function parseFilter(text = "") {
  const terms = [...text.matchAll(TERM)];
  return {
    words: terms.filter((it) => it[2] === undefined).map((it) => unquote(it[1])),
    labels: terms.filter((it) => it[2] !== undefined).map((it) => it.slice(1).map(unquote)),
  };
}

/**
 * The text that finds exactly this label.
 * @param {string[]} label A name and a value.
 */
export function labelText(label) {
  return label.map((it) => /^[^\s="]+$/.test(it) ? it : JSON.stringify(it)).join("=");
}

/**
 * The user's own labels come before Coppice's settings.
 * @param {Record<string, string>} metadata
 */
export function labelTexts(metadata = {}) {
  const isSetting = (/** @type {string} */ text) => Number(text.startsWith("coppice."));
  return Object.entries(metadata).map(labelText).sort((a, b) => isSetting(a) - isSetting(b));
}

/**
 * @param {Record<string, string>} metadata
 * @param {string[][]} labels
 */
export function hasLabels(metadata, labels) {
  return labels.every(([name, value]) => metadata[name] === value);
}

/**
 * The API's `metadata` parameter. It decodes names and values twice, as E2B's does.
 * @param {string[][]} labels
 */
export function metadataParameter(labels) {
  const encode = (/** @type {string} */ it) => encodeURIComponent(it.toWellFormed());
  return String(new URLSearchParams(labels.map((label) => label.map(encode))));
}

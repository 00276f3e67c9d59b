// Numbers, times and states as text.

/** @type {Record<string, string>} */
const STATES = { expired: "timed out", none: "live", away: "node away" };

/** @param {string} state A live sandbox's state, or the reason for its end. */
export function stateName(state) {
  return STATES[state] ?? state;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 1000) return `${Math.max(0, Math.round(ms))} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(1)} s`;
  const minutes = Math.round(ms / 60_000);
  return minutes < 120 ? `${minutes} min` : `${(minutes / 60).toFixed(1)} h`;
}

/** @param {string | number} time */
export function age(time) {
  const seconds = Math.max(0, (Date.now() - new Date(time).getTime()) / 1000);
  /** @type {[number, string][]} */
  const units = [[86400, "d"], [3600, "h"], [60, "m"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.floor(seconds / size)}${unit}`;
}

/** @param {string | number} time */
export function moment(time) {
  return new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

/** @param {number} mib */
export function size(mib) {
  return mib < 1024 ? `${+mib.toFixed(1)} MiB` : `${(mib / 1024).toFixed(1)} GiB`;
}

/**
 * @param {number} number
 * @param {string} noun
 */
export function count(number, noun, plural = `${noun}s`) {
  return `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;
}

/** @param {number} value */
export function reward(value) {
  return String(+value.toPrecision(3));
}

// The terminal: joins xterm.js to a shell in the chosen sandbox.

import { byId, complain } from "./dom.js";
import { bytesOf, Shell } from "./shell.js";

const OPTIONS = {
  fontFamily: 'ui-monospace, "DejaVu Sans Mono", monospace',
  fontSize: 13,
  scrollback: 10_000,
  theme: { background: "#101512", foreground: "#dfe6e0" },
  // The guest writes the links, so they lead nowhere.
  linkHandler: { activate() {} },
};

let session = new AbortController();

/**
 * Shift and Tab is the keyboard's way out. Ctrl and V pastes, and Ctrl and C copies a selection.
 * @param {KeyboardEvent} event
 * @param {boolean} hasSelection
 */
function isForBrowser({ key, ctrlKey, altKey, shiftKey }, hasSelection) {
  const letter = ctrlKey && !altKey && key.toLowerCase();
  return key === "Tab" && shiftKey || letter === "v" || letter === "c" && hasSelection;
}

/**
 * @param {string} id
 * @param {string} token
 */
export async function openTerminal(id, token) {
  closeTerminal();
  const { signal } = session;
  const { Terminal, FitAddon } = await import("./emulator.js");
  if (signal.aborted) return;
  const [terminal, fit] = [new Terminal(OPTIONS), new FitAddon()];
  const shell = new Shell(id, token, complain);
  const observer = new ResizeObserver(() => fit.fit());
  signal.onabort = () => {
    shell.close();
    observer.disconnect();
    terminal.dispose();
  };

  byId("terminal").hidden = false;
  terminal.loadAddon(fit);
  terminal.open(byId("screen"));
  fit.fit();
  observer.observe(byId("screen"));
  terminal.attachCustomKeyEventHandler((/** @type {KeyboardEvent} */ event) =>
    !isForBrowser(event, terminal.hasSelection())
  );
  terminal.onData((/** @type {string} */ text) => shell.write(new TextEncoder().encode(text)));
  terminal.onBinary((/** @type {string} */ text) => shell.write(bytesOf(text)));
  const size = () => ({ cols: terminal.cols, rows: terminal.rows });
  terminal.onResize(() => shell.resize(size()));
  byId("terminal").scrollIntoView({ block: "nearest" });
  terminal.focus();

  const relay = async () => {
    // Waiting for each write holds back a guest that prints faster than the page can draw.
    for await (const bytes of shell.run(size())) {
      await new Promise((done) => terminal.write(bytes, done));
    }
  };
  relay().then(() => "the shell has ended", (error) => error.message).then((why) => {
    if (!signal.aborted) terminal.write(`\r\n[${why}]`);
  });
}

export function closeTerminal() {
  session.abort();
  session = new AbortController();
  byId("terminal").hidden = true;
}

addEventListener("pagehide", closeTerminal);

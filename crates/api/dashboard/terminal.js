// A shell in a sandbox, through the proxy and envd's process service.

import { checked } from "./api.js";
import { byId, complain, fill } from "./dom.js";
import { Screen } from "./screen.js";

/** As in style.css. */
const ROWS = 15;
const GLYPH_PX = 7.83;
const MARGIN_PX = 36;

/** @type {Record<string, string>} */
const KEYS = {
  Enter: "\r",
  Backspace: "\x7f",
  Tab: "\t",
  Escape: "\x1b",
  Delete: "\x1b[3~",
  PageUp: "\x1b[5~",
  PageDown: "\x1b[6~",
};
/** @type {Record<string, string>} */
const CURSOR_KEYS = {
  ArrowUp: "A",
  ArrowDown: "B",
  ArrowRight: "C",
  ArrowLeft: "D",
  Home: "H",
  End: "F",
};

const element = byId("terminal");
/** @type {Session | undefined} */
let session;

/**
 * The messages of a Connect stream. Each has a byte of flags and four of length before it.
 * @param {Response} response
 */
async function* messages(response) {
  const reader = /** @type {ReadableStream<Uint8Array>} */ (response.body).getReader();
  let bytes = new Uint8Array();
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    bytes = new Uint8Array(await new Blob([bytes, read.value.slice()]).arrayBuffer());
    while (bytes.length >= 5) {
      const end = 5 + new DataView(bytes.buffer, bytes.byteOffset).getUint32(1);
      if (bytes.length < end) break;
      yield JSON.parse(new TextDecoder().decode(bytes.subarray(5, end)));
      bytes = bytes.subarray(end);
    }
  }
}

class Session {
  stop = new AbortController();
  pid = 0;
  typed = "";
  isSending = false;
  isDrawn = true;

  /**
   * @param {string} id
   * @param {string} token
   */
  constructor(id, token) {
    this.headers = { "E2b-Sandbox-Id": id, "E2b-Sandbox-Port": "49983", "X-Access-Token": token };
    this.size = { cols: Math.floor((element.offsetWidth - MARGIN_PX) / GLYPH_PX), rows: ROWS };
    this.screen = new Screen(this.size.cols, ROWS, (text) => this.type(text));
  }

  /**
   * @param {string} method
   * @param {string} type
   * @param {RequestInit} options
   */
  async post(method, type, options) {
    const headers = { ...this.headers, "Content-Type": type };
    // A guest answers, and must not lead the page to any other path of this origin.
    const request = new Request(`/process.Process/${method}`, {
      method: "POST",
      redirect: "error",
    });
    return checked(await fetch(request, { headers, ...options }));
  }

  /**
   * @param {string} method
   * @param {object} fields
   */
  tell(method, fields) {
    const body = JSON.stringify({ process: { pid: this.pid }, ...fields });
    return this.post(method, "application/json", { body, keepalive: method === "SendSignal" });
  }

  async run() {
    const process = {
      cmd: "/bin/bash",
      args: ["-l"],
      envs: { TERM: "xterm-256color", LANG: "C.UTF-8" },
    };
    const request = JSON.stringify({ process, pty: { size: this.size } });
    const head = new DataView(new ArrayBuffer(5));
    head.setUint32(1, request.length);
    const options = { body: new Blob([head, request]), signal: this.stop.signal };
    const decoder = new TextDecoder();
    for await (
      const { event, error } of messages(
        await this.post("Start", "application/connect+json", options),
      )
    ) {
      if (error) throw new Error(error.message);
      if (event?.start) {
        this.pid = event.start.pid;
        this.type("");
      }
      const bytes = Uint8Array.from(atob(event?.data?.pty ?? ""), (it) => it.charCodeAt(0));
      this.show(decoder.decode(bytes, { stream: true }));
    }
  }

  /** @param {string} text */
  show(text) {
    this.screen.write(text);
    if (!this.isDrawn) return;
    this.isDrawn = false;
    requestAnimationFrame(() => {
      this.isDrawn = true;
      if (session !== this) return;
      fill(element, this.screen.draw());
      element.scrollTop = element.scrollHeight;
    });
  }

  /**
   * One request at a time, so that keys arrive in their order.
   * @param {string} text
   */
  async type(text) {
    this.typed += text;
    if (this.isSending) return;
    this.isSending = true;
    while (this.pid && this.typed) {
      const bytes = new TextEncoder().encode(this.typed);
      this.typed = "";
      const pty = btoa(Array.from(bytes, (it) => String.fromCharCode(it)).join(""));
      await this.tell("SendInput", { input: { pty } }).catch(complain);
    }
    this.isSending = false;
  }

  close() {
    this.stop.abort();
    // It may have ended by itself.
    if (this.pid) this.tell("SendSignal", { signal: "SIGNAL_SIGKILL" }).catch(() => {});
  }
}

/**
 * @param {string} id
 * @param {string} token
 */
export function openTerminal(id, token) {
  closeTerminal();
  element.hidden = false;
  element.focus();
  const opened = session = new Session(id, token);
  opened.run().then(() => "the shell has ended", (error) => error.message).then((why) => {
    opened.pid = 0;
    opened.show(`\r\n[${why}]`);
  });
}

export function closeTerminal() {
  session?.close();
  session = undefined;
  element.hidden = true;
  element.replaceChildren();
}

/** @param {KeyboardEvent} event */
element.onkeydown = (event) => {
  const { key, ctrlKey, altKey, metaKey } = event;
  const isControl = ctrlKey && !altKey;
  const isCopy = key.toLowerCase() === "c" && !getSelection()?.isCollapsed;
  if (!session || metaKey || isControl && (isCopy || key.toLowerCase() === "v")) return;
  let text = KEYS[key] ?? ([...key].length === 1 ? key : "");
  if (key in CURSOR_KEYS) {
    text = `\x1b${session.screen.hasCursorMode ? "O" : "["}${CURSOR_KEYS[key]}`;
  }
  if (isControl && key.length === 1) text = String.fromCharCode(key.charCodeAt(0) & 31);
  // Shift and Tab is the keyboard's way out.
  if (!text || key === "Tab" && event.shiftKey) return;
  event.preventDefault();
  session.type(text);
};
document.onpaste = ({ clipboardData }) => {
  if (document.activeElement === element) session?.type(clipboardData?.getData("text") ?? "");
};
addEventListener("pagehide", closeTerminal);

// A shell on a pseudo-terminal in a sandbox, through the proxy and envd's process service.

import { checked } from "./api.js";

/** @typedef {{cols: number, rows: number}} Size */

const MOST_INPUT_BYTES = 16 << 10;
const PROCESS = {
  cmd: "/bin/bash",
  args: ["-l"],
  envs: { TERM: "xterm-256color", LANG: "C.UTF-8" },
};

/** @param {string} text A character for each byte. */
export function bytesOf(text) {
  return Uint8Array.from(text, (it) => it.charCodeAt(0));
}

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

export class Shell {
  #stop = new AbortController();
  #headers;
  #onError;
  /** Zero before the shell has started, and after it has ended. */
  #pid = 0;
  #isSending = false;
  /** @type {number[]} */
  #unsentInput = [];
  /** @type {Size | undefined} */
  #unsentSize;

  /**
   * @param {string} id
   * @param {string} token
   * @param {(error: unknown) => void} onError For input that could not be sent.
   */
  constructor(id, token, onError) {
    this.#headers = { "E2b-Sandbox-Id": id, "E2b-Sandbox-Port": "49983", "X-Access-Token": token };
    this.#onError = onError;
  }

  /**
   * Starts the shell, and yields what it prints until it ends.
   * @param {Size} size
   */
  async *run(size) {
    const request = JSON.stringify({ process: PROCESS, pty: { size } });
    const head = new DataView(new ArrayBuffer(5));
    head.setUint32(1, request.length);
    const options = { body: new Blob([head, request]), signal: this.#stop.signal };
    const response = await this.#post("Start", "application/connect+json", options);
    for await (const { event, error } of messages(response)) {
      if (error) throw new Error(error.message);
      if (event?.start) {
        this.#pid = event.start.pid;
        this.#flush();
      }
      if (event?.end) this.#pid = 0;
      if (event?.data?.pty) yield bytesOf(atob(event.data.pty));
    }
  }

  /** @param {Uint8Array} bytes */
  write(bytes) {
    for (const byte of bytes) this.#unsentInput.push(byte);
    this.#flush();
  }

  /** @param {Size} size */
  resize(size) {
    this.#unsentSize = size;
    this.#flush();
  }

  close() {
    this.#stop.abort();
    // The sandbox may be gone.
    if (this.#pid) this.#tell("SendSignal", { signal: "SIGNAL_SIGKILL" }).catch(() => {});
    this.#pid = 0;
  }

  /** One request at a time, so that keys and sizes arrive in their order. */
  async #flush() {
    if (this.#isSending) return;
    this.#isSending = true;
    while (this.#pid && (this.#unsentSize || this.#unsentInput.length)) {
      const size = this.#unsentSize;
      this.#unsentSize = undefined;
      if (size) {
        await this.#tell("Update", { pty: { size } }).catch(this.#onError);
      } else {
        const pty = btoa(String.fromCharCode(...this.#unsentInput.splice(0, MOST_INPUT_BYTES)));
        await this.#tell("SendInput", { input: { pty } }).catch((error) => {
          // The rest of a paste must not run without its beginning.
          this.#unsentInput = [];
          this.#onError(error);
        });
      }
    }
    this.#isSending = false;
  }

  /**
   * @param {string} method
   * @param {object} fields
   */
  #tell(method, fields) {
    const body = JSON.stringify({ process: { pid: this.#pid }, ...fields });
    return this.#post(method, "application/json", { body, keepalive: method === "SendSignal" });
  }

  /**
   * @param {string} method
   * @param {string} type
   * @param {RequestInit} options
   */
  async #post(method, type, options) {
    const headers = { ...this.#headers, "Content-Type": type };
    const path = `/process.Process/${method}`;
    // A guest answers, and must not lead the page to any other path of this origin.
    return checked(await fetch(path, { method: "POST", redirect: "error", headers, ...options }));
  }
}

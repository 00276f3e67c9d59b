// As much of an xterm as shells, pagers and editors need. Every character is one cell wide.
// What it reads comes from a guest, so every count is bounded by the screen's size.

import { make } from "./dom.js";

/**
 * @typedef {{color?: string, background?: string, isBold?: boolean, isInverse?: boolean}} Pen
 * @typedef {{text: string, pen: Pen}[]} Line
 */

const SCROLLBACK = 500;
const LONGEST_SEQUENCE = 4096;
/** As in style.css. */
const [INK, PAPER] = ["#dfe6e0", "#101512"];
const COLORS =
  "#101512 #e06c60 #5cc088 #e0b050 #6aa7e8 #c58ae0 #56bcc4 #c8d0ca #6c7a70 #f2968f #8fe0b0 #f2d080 #98c4f5 #dcb0f0 #8adde3 #ffffff"
    .split(" ");
const BLANK = { text: " ", pen: {} };
const SEQUENCE =
  // deno-lint-ignore no-control-regex
  /\x1b(?:\[([0-?]*)[ -/]*([@-~])|[\]P^_][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]+[0-~]|([^[\]P^_ -/]))/y;

/** @param {number} index One of 256. */
function color(index) {
  if (index < 16) return COLORS[index];
  const levels = [36, 6, 1].map((step) => Math.floor((index - 16) / step) % 6);
  return `rgb(${levels.map((it) => index > 231 ? 10 * index - 2312 : it && 55 + 40 * it)})`;
}

/**
 * @param {Pen} before
 * @param {number[]} codes
 */
function restyled(before, codes) {
  let pen = { ...before };
  for (let code = codes.shift(); code !== undefined; code = codes.shift()) {
    const [tens, ones] = [Math.floor(code / 10), code % 10];
    const side = tens === 3 || tens === 9 ? "color" : "background";
    if (code === 0) pen = {};
    else if (code === 1 || code === 22) pen.isBold = code === 1;
    else if (code === 7 || code === 27) pen.isInverse = code === 7;
    else if (code === 38 || code === 48) {
      pen[side] = codes.shift() === 5 ? color(codes.shift() ?? 0) : `rgb(${codes.splice(0, 3)})`;
    } else if ([3, 4, 9, 10].includes(tens)) {
      pen[side] = ones === 9 ? undefined : color(ones + (tens > 4 ? 8 : 0));
    }
  }
  return pen;
}

/**
 * @param {Line} line
 * @param {number} cursor
 */
function drawLine(line, cursor = -1) {
  const row = make("div", "");
  let [text, last] = [new Text(), /** @type {Pen | undefined} */ (undefined)];
  line.forEach((cell, x) => {
    const pen = x === cursor ? { isInverse: true } : cell.pen;
    if (pen !== last) {
      [text, last] = [new Text(), pen];
      const { style } = row.appendChild(make("span", "", text));
      const pair = [pen.color ?? INK, pen.background ?? PAPER];
      [style.color, style.backgroundColor] = pen.isInverse ? pair.reverse() : pair;
      style.fontWeight = pen.isBold ? "bold" : "";
    }
    text.data += cell.text;
  });
  return row;
}

export class Screen {
  x = 0;
  y = 0;
  /** @type {Pen} */
  pen = {};
  saved = [0, 0];
  /** @type {(Line | HTMLElement)[]} Each is drawn once, when it is first needed. */
  history = [];
  /** @type {Line[] | undefined} The first screen, while a program uses the second. */
  covered;
  hasCursorMode = false;
  unfinished = "";

  /**
   * @param {number} width
   * @param {number} height
   * @param {(text: string) => void} answer Sends to the program.
   */
  constructor(width, height, answer) {
    this.width = width;
    this.height = height;
    this.answer = answer;
    this.top = 0;
    this.bottom = height - 1;
    this.lines = this.blankLines(height);
  }

  /**
   * @param {number} count
   * @returns {Line[]}
   */
  blankLines(count) {
    return Array.from({ length: count }, () => Array(this.width).fill(BLANK));
  }

  draw() {
    const past = this.history = this.history.map((it) => Array.isArray(it) ? drawLine(it) : it);
    return [...past, ...this.lines.map((line, y) => drawLine(line, y === this.y ? this.x : -1))];
  }

  /** @param {string} more */
  write(more) {
    const text = this.unfinished + more;
    this.unfinished = "";
    for (let at = 0; at < text.length;) {
      const character = String.fromCodePoint(text.codePointAt(at) ?? 0);
      SEQUENCE.lastIndex = at;
      const found = character === "\x1b" && SEQUENCE.exec(text);
      if (found) this.obey(found[1] ?? "", found[2] ?? `esc ${found[3]}`);
      else if (
        character === "\x1b" && text.length - at < LONGEST_SEQUENCE && !text.includes("\n", at)
      ) {
        this.unfinished = text.slice(at);
        return;
      } else this.put(character);
      at += (found ? found[0] : character).length;
    }
  }

  /** @param {string} text */
  put(text) {
    if (text === "\r") this.x = 0;
    else if (text === "\n") this.feed();
    else if (text === "\b") this.move(Math.min(this.x, this.width - 1) - 1, this.y);
    else if (text === "\t") this.move((this.x | 7) + 1, this.y);
    else if (text >= " ") {
      if (this.x === this.width) {
        this.x = 0;
        this.feed();
      }
      this.lines[this.y][this.x++] = { text, pen: this.pen };
    }
  }

  feed() {
    if (this.y !== this.bottom) return this.move(this.x, this.y + 1);
    if (this.top === 0 && !this.covered) this.history.push(this.lines[0]);
    if (this.history.length > SCROLLBACK) this.history.shift();
    this.scroll(this.top, 1);
  }

  /**
   * Moves the lines from `from` to the region's end up, or with a negative count down.
   * @param {number} from
   * @param {number} count
   */
  scroll(from, count) {
    const region = this.lines.slice(from, this.bottom + 1);
    const blank = this.blankLines(Math.min(Math.abs(count), region.length));
    const moved = count > 0 ? [...region.slice(blank.length), ...blank] : [...blank, ...region];
    this.lines.splice(from, region.length, ...moved.slice(0, region.length));
  }

  /**
   * @param {number} x
   * @param {number} y
   */
  move(x, y) {
    this.x = Math.max(0, Math.min(x, this.width - 1));
    this.y = Math.max(0, Math.min(y, this.height - 1));
  }

  /**
   * @param {string} parameters
   * @param {string} command
   * @returns {void}
   */
  obey(parameters, command) {
    const numbers = parameters.replace("?", "").split(/[;:]/).map((it) => Number(it) || 0);
    const { x, y, width } = this;
    const [line, [mode, second]] = [this.lines[y], numbers];
    const count = Math.min(mode || 1, Math.max(width, this.height));
    const blanks = Array(Math.min(count, width - x)).fill(BLANK);
    if (/^[<=>]/.test(parameters)) return;
    switch (command) {
      case "A":
        return this.move(x, y - count);
      case "B":
        return this.move(x, y + count);
      case "C":
        return this.move(x + count, y);
      case "D":
        return this.move(x - count, y);
      case "G":
        return this.move(count - 1, y);
      case "d":
        return this.move(x, count - 1);
      case "H":
      case "f":
        return this.move((second || 1) - 1, count - 1);
      case "J":
        this.lines = this.lines.map((it, at) =>
          (mode === 0 ? at > y : mode === 1 ? at < y : mode === 2) ? this.blankLines(1)[0] : it
        );
        return mode < 2 ? this.obey(parameters, "K") : undefined;
      case "K":
        return void line.fill(BLANK, mode ? 0 : x, mode === 1 ? x + 1 : width);
      case "X":
        return void line.fill(BLANK, x, x + count);
      case "P":
        return void line.splice(x, width - x, ...line.slice(x + blanks.length), ...blanks);
      case "@":
        return void line.splice(x, width - x, ...blanks, ...line.slice(x, width - blanks.length));
      case "L":
        return this.scroll(y, -count);
      case "M":
        return this.scroll(y, count);
      case "S":
        return this.scroll(this.top, count);
      case "T":
        return this.scroll(this.top, -count);
      case "m":
        return void (this.pen = restyled(this.pen, numbers));
      case "n":
        return mode === 6 ? this.answer(`\x1b[${y + 1};${x + 1}R`) : undefined;
      case "r":
        this.bottom = Math.min(second || this.height, this.height) - 1;
        this.top = Math.min(count - 1, this.bottom);
        return this.move(0, 0);
      case "h":
      case "l":
        return this.switch(parameters, command === "h");
      case "esc 7":
        return void (this.saved = [x, y]);
      case "esc 8":
        return this.move(this.saved[0], this.saved[1]);
      case "esc M":
        return y === this.top ? this.scroll(y, -1) : this.move(x, y - 1);
    }
  }

  /**
   * @param {string} mode
   * @param {boolean} isOn
   */
  switch(mode, isOn) {
    if (mode === "?1") this.hasCursorMode = isOn;
    if (mode !== "?1049" || isOn === Boolean(this.covered)) return;
    const { lines, covered } = this;
    [this.lines, this.covered] = [
      covered ?? this.blankLines(this.height),
      isOn ? lines : undefined,
    ];
    this.obey("", isOn ? "esc 7" : "esc 8");
  }
}

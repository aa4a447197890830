// An answer's tokens as text that can be selected with a pointer or the keyboard.

import { byId, colourByProbability, element } from "./dom.js";
import { percent } from "./explanation.js";

/** @typedef {import("./conversation.js").Answer} Answer */

const PHASE_LABELS = { thinking: "Thinking", tool_call: "Tool call" };

export class TokenList {
  root = element("div", { className: "tokens" });
  /** @type {HTMLElement[]} */
  #views = [];
  /** Each token's text. A character that takes several tokens belongs to the last of them. @type {string[]} */
  #texts = [];
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });

  /** @param {Answer} answer @param {(view: HTMLElement, position: number) => void} onSelect */
  constructor(answer, onSelect) {
    Object.assign(this, { answer, onSelect });
    const { prompt } = answer.request.fields;
    if (prompt) this.root.append(element("span", { className: "prompt" }, prompt));
  }

  /** Shows the tokens that the answer has gained. */
  update() {
    for (const trace of this.answer.tokens.slice(this.#views.length)) {
      const bytes = trace.bytes ? Uint8Array.from(trace.bytes) : new TextEncoder().encode(trace.text);
      this.#texts.push(this.#decoder.decode(bytes, { stream: true }));
      this.#views.push(this.#tokenView(trace, this.#texts.at(-1)));
      this.#section(trace.phase).append(this.#views.at(-1));
    }
  }

  /** Marks what the answer's text leaves out at its end. */
  finish() {
    // An answer can end inside a character. Its text then ends with U+FFFD.
    this.#views.at(-1)?.append(this.#decoder.decode());
    const { stopReason, text } = this.answer;
    if (stopReason === null) return;
    const [whole, last] = [this.#texts.join(""), this.#texts.at(-1)];
    const stop = typeof stopReason === "string" ? stopReason : last;
    const earliest = whole.length - last.length - (typeof stopReason === "string" ? stop.length - 1 : 0);
    const start = whole.indexOf(stop, earliest);
    let excess = start < 0 ? 0 : whole.length - start - (text.endsWith(stop) ? stop.length : 0);
    for (let at = this.#views.length - 1; excess > 0; excess -= this.#texts[at--].length) {
      const own = this.#texts[at];
      const kept = own.slice(0, Math.max(own.length - excess, 0));
      const cut = element("del", { title: "The stop leaves this out of the answer" }, own.slice(kept.length));
      if (!this.answer.tokens[at].special) this.#views[at].replaceChildren(kept, cut);
    }
  }

  /** The element for the next token. Each stretch of thinking and each tool call has its own. @param {string} phase */
  #section(phase) {
    if (this.root.lastElementChild?.dataset.phase !== phase) {
      const label = PHASE_LABELS[phase];
      const section = label
        ? element("div", { className: "phase", role: "group", ariaLabel: label })
        : element("span", {});
      section.dataset.phase = phase;
      this.root.append(section);
    }
    return this.root.lastElementChild;
  }

  /** @param {import("./conversation.js").Trace} trace @param {string} text */
  #tokenView({ position, special, raw_logprob }, text) {
    const title = percent(raw_logprob) + (special ? ", a special token, which is not text" : "");
    const view = element("span", { className: "token", role: "button", title, tabIndex: position === 0 ? 0 : -1 });
    view.classList.toggle("shared", position < this.answer.shared);
    view.classList.toggle("special", special === true);
    // A special token, a newline and an incomplete character get a mark, which is visible but is not copied as text.
    if (special || text === "" || text.startsWith("\n")) view.dataset.mark = special ? text : text ? "↵" : "·";
    if (!special) view.append(text);
    view.onclick = () => this.#select(position);
    view.onfocus = () => view.matches(":focus-visible") && this.#select(position);
    view.onkeydown = (/** @type {KeyboardEvent} */ event) => this.#move(event, position);
    return colourByProbability(view, raw_logprob);
  }

  /** Tab stops at only one token of an answer, which is the one that was selected last. @param {number} position */
  #select(position) {
    this.root.querySelector("[tabindex='0']").tabIndex = -1;
    this.#views[position].tabIndex = 0;
    this.onSelect(this.#views[position], position);
  }

  /** @param {KeyboardEvent} event @param {number} position */
  #move(event, position) {
    const next = { ArrowLeft: position - 1, ArrowRight: position + 1, Home: 0, End: this.#views.length - 1 }[event.key];
    if (event.altKey || event.ctrlKey || event.metaKey || (next === undefined && ![" ", "Enter"].includes(event.key)))
      return;
    event.preventDefault();
    if (next === undefined) {
      this.#select(position);
      byId("details").querySelector("button")?.focus();
    } else if (this.#views[next]) {
      this.#views[next].focus();
      this.#select(next);
    }
  }
}

// The card that shows one answer: its tokens, its calls, how it ended, and its buttons.

import { asCurl } from "./client.js";
import { element, idleButton, showingErrors } from "./dom.js";
import { inspect } from "./inspector.js";
import { TokenList } from "./tokens.js";

/**
 * @typedef {import("./conversation.js").Answer} Answer
 * @typedef {object} Actions
 * @property {() => unknown} replay
 * @property {() => unknown} askAgain
 * @property {() => unknown} choose
 * @property {() => unknown} sendResults
 * @property {(position: number, candidate: Record<string, any>) => unknown} branch
 */

const ENDINGS = {
  stop: "complete",
  length: "cut off at the length limit",
  tool_calls: "ended with a tool call",
  abort: "aborted by the server",
  stopped: "stopped by you",
  failed: "broken off by an error or a reload",
};

/** @param {Answer} answer */
function summary({ tokens, request, ending, stopReason }) {
  const end = stopReason === null ? ENDINGS[ending] : `ended at the stop ${JSON.stringify(stopReason)}`;
  return `${tokens.length} ${tokens.length === 1 ? "token" : "tokens"} · seed ${request.seed} · ${end}`;
}

/** @param {import("./conversation.js").Call} call */
function callView(call) {
  const input = element("input", {
    value: call.result,
    placeholder: "Its result",
    ariaLabel: `Result of ${call.name}`,
  });
  input.oninput = () => (call.result = input.value);
  return element("div", { className: "call" }, element("code", {}, `${call.name}(${call.arguments})`), input);
}

export class Card {
  #warning = element("p", { className: "warning", role: "alert" });
  #note = element("p", { className: "note hint", role: "status" });
  #curl = element("pre", { className: "curl", tabIndex: 0 });

  /** @param {Answer} answer @param {Actions} actions */
  constructor(answer, actions) {
    Object.assign(this, { answer, actions });
    this.tokens = new TokenList(answer, (view, position) =>
      inspect(view, answer.tokens[position], (candidate) => actions.branch(position, candidate)),
    );
    this.radio = element("input", { type: "radio", name: "chosen", onchange: actions.choose });
    const choice = element("label", { className: "choice" }, this.radio, " Go on from this");
    const head = element("div", { className: "head bar hint" }, element("span", {}, answer.title), choice);
    this.root = element("article", { className: "answer" }, head, this.#warning, this.tokens.root);
    this.update();
  }

  update() {
    this.tokens.update();
    const names = this.answer.ignored.map((name) => JSON.stringify(name)).join(", ");
    this.#warning.textContent ||= names && `The server ignored ${names}. Check the spelling, or leave it out.`;
  }

  /** Completes the card once its answer has ended. */
  finish() {
    const { answer, actions } = this;
    this.tokens.finish();
    if (answer.calls.length > 0) {
      const send = idleButton("Send results", actions.sendResults);
      this.root.append(element("div", { className: "calls" }, ...answer.calls.map(callView), send));
    }
    const copy = element("button", { type: "button", onclick: showingErrors(() => this.#copy()) }, "Copy as curl");
    const buttons = [
      idleButton("Ask again with a new seed", actions.askAgain),
      idleButton("Replay", actions.replay),
      copy,
    ];
    this.root.append(
      element("p", { className: "summary hint" }, summary(answer)),
      element("div", { className: "actions bar" }, ...buttons),
      this.#note,
      this.#curl,
    );
  }

  /** @param {string} text */
  setNote(text) {
    this.#note.textContent = text;
  }

  async #copy() {
    this.#curl.textContent = asCurl(this.answer.request);
    getSelection().selectAllChildren(this.#curl);
    // The clipboard API exists only on secure origins. Elsewhere the user copies the selected command by hand.
    await navigator.clipboard?.writeText(this.#curl.textContent);
  }
}

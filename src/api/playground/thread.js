// The turns of one mode on the page, and the actions that add answers to them.

import { Card } from "./card.js";
import { firstDifference, hasBegun, isComplete, newAnswer, requestFor } from "./conversation.js";
import { byId, element } from "./dom.js";
import { tokenName } from "./explanation.js";
import { generate, runExclusively } from "./generation.js";
import { clearInspector } from "./inspector.js";
import { readSettings } from "./settings.js";

/**
 * @typedef {import("./conversation.js").Answer} Answer
 * @typedef {import("./conversation.js").Turn} Turn
 */

export class Thread {
  /** The element that holds each turn's cards. @type {WeakMap<Turn, HTMLElement>} */
  #rows = new WeakMap();

  /**
   * @param {import("./conversation.js").Mode} mode
   * @param {Turn[]} turns
   * @param {(prompt: string) => void} giveBack Gets the prompt of a turn that has had no answer.
   */
  constructor(mode, turns, giveBack) {
    Object.assign(this, { mode, turns, giveBack });
    for (const turn of [...turns]) {
      this.#showTurn(turn);
      for (const answer of [...turn.answers]) {
        answer.ending ||= "failed";
        this.#settle(turn, this.#showAnswer(turn, answer));
      }
    }
  }

  /**
   * @param {Pick<Turn, "prompt" | "results">} input
   * @param {() => void} [onStart] Called once the settings have been read without an error.
   */
  send(input, onStart) {
    return runExclusively(async (signal) => {
      const turn = { ...input, answers: [], chosen: 0 };
      const request = requestFor(this.mode, this.turns, turn, await readSettings(this.mode));
      onStart?.();
      this.turns.push(turn);
      this.#showTurn(turn);
      await this.#add(turn, newAnswer("First answer", request), signal);
    });
  }

  clear() {
    if (this.turns.length > 0 && !confirm("Delete this conversation and all its answers?")) return;
    this.turns.length = 0;
    byId(this.mode).replaceChildren();
    clearInspector();
  }

  /** It takes the form's present settings, so that a change can be compared. @param {Turn} turn */
  #askAgain(turn) {
    return runExclusively(async (signal) => {
      const [earlier, settings] = [this.turns.slice(0, this.turns.indexOf(turn)), await readSettings(this.mode)];
      const answer = newAnswer("With a new seed", requestFor(this.mode, earlier, turn, { ...settings, seed: "-1" }));
      const card = await this.#add(turn, answer, signal);
      if (answer.tokens.every((token) => token.decided_by !== "sample")) {
        card.setNote("No token was drawn at random, so the seed made no difference.");
      }
    });
  }

  /** @param {Turn} turn @param {Answer} answer @param {number} position @param {Record<string, any>} candidate */
  #branch(turn, { request, tokens }, position, candidate) {
    const shared = tokens.slice(0, position);
    const fields = { ...request.fields, output_prefix_ids: [...shared, candidate].map(({ id }) => id) };
    const answer = newAnswer(`With ${tokenName(candidate)} at position ${position}`, { ...request, fields }, shared);
    // On a narrow screen, where the inspector has a Close button, it would hide most of the new answer.
    if (byId("close-inspector").offsetParent) byId("close-inspector").click();
    return runExclusively((signal) => this.#add(turn, answer, signal));
  }

  /** A replay gets a card only if it differs from the answer. @param {Turn} turn @param {Card} card */
  #replay(turn, card) {
    const { answer } = card;
    const again = newAnswer("A replay that differs", { ...answer.request });
    return runExclusively(async (signal) => {
      card.setNote("Replaying…");
      try {
        await generate(again, signal, { limit: isComplete(answer) ? Infinity : answer.tokens.length });
      } finally {
        const [differs, { length }] = [firstDifference(answer, again), again.tokens];
        if (differs >= 0 || (isComplete(again) && length !== answer.tokens.length)) {
          card.setNote(
            `The replay differs from position ${differs >= 0 ? differs : Math.min(length, answer.tokens.length)}.`,
          );
          turn.answers.push(again);
          this.#settle(turn, this.#showAnswer(turn, again));
        } else if (length === answer.tokens.length) {
          card.setNote(`The replay gave the same ${length} tokens and logprobs.`);
          answer.tokens = answer.tokens.map((token, at) =>
            token.candidates || at < answer.shared ? token : again.tokens[at],
          );
        } else {
          card.setNote(
            `The replay ${signal.aborted ? "was stopped" : "failed"} before its end. The answer is unchanged.`,
          );
        }
      }
    });
  }

  /** Streams a new answer into a card. @param {Turn} turn @param {Answer} answer @param {AbortSignal} signal */
  async #add(turn, answer, signal) {
    turn.answers.push(answer);
    const [card, scroller] = [this.#showAnswer(turn, answer), byId("turns")];
    const selection = () => document.querySelector(".token[aria-current]");
    const follow = () =>
      card.root.scrollIntoView({ block: card.root.offsetHeight > scroller.clientHeight ? "end" : "nearest" });
    const selected = selection();
    // The view follows the card's end, until the user scrolls away from it or selects a token.
    const keepingInView = (/** @type {() => void} */ grow) => {
      const [{ bottom }, visible] = [card.root.getBoundingClientRect(), scroller.getBoundingClientRect()];
      grow();
      if (bottom > visible.top && bottom < visible.bottom + 20 && selection() === selected) follow();
    };
    follow();
    try {
      await generate(answer, signal, { onChunk: () => keepingInView(() => card.update()) });
    } finally {
      if (hasBegun(answer) && turn === this.turns.at(-1)) turn.chosen = turn.answers.indexOf(answer);
      keepingInView(() => this.#settle(turn, card));
    }
    return card;
  }

  /** Completes the card of an ended answer, or removes an empty one. @param {Turn} turn @param {Card} card */
  #settle(turn, card) {
    if (hasBegun(card.answer)) {
      card.finish();
      if (turn.answers[turn.chosen] === card.answer) this.#choose(turn, card);
      return;
    }
    turn.answers.splice(turn.answers.indexOf(card.answer), 1);
    card.root.remove();
    if (turn.answers.length === 0) {
      this.turns.splice(this.turns.indexOf(turn), 1);
      this.#rows.get(turn).parentElement.remove();
      this.giveBack(turn.prompt);
    }
  }

  /** @param {Turn} turn @param {Card} card */
  #choose(turn, card) {
    turn.chosen = turn.answers.indexOf(card.answer);
    card.radio.checked = true;
  }

  /** @param {Turn} turn */
  #showTurn(turn) {
    const inputs =
      turn.results.length > 0 ? turn.results.map(({ name, result }) => `${name} → ${result}`) : [turn.prompt];
    const bubbles = this.mode === "chat" ? inputs.map((text) => element("div", { className: "user" }, text)) : [];
    this.#rows.set(turn, element("form", { className: "answers", onsubmit: () => false }));
    byId(this.mode).append(element("section", { className: "turn" }, ...bubbles, this.#rows.get(turn)));
  }

  /** @param {Turn} turn @param {Answer} answer */
  #showAnswer(turn, answer) {
    const card = new Card(answer, {
      replay: () => this.#replay(turn, card),
      askAgain: () => this.#askAgain(turn),
      branch: (position, candidate) => this.#branch(turn, answer, position, candidate),
      choose: () => this.#choose(turn, card),
      sendResults: () => {
        this.#choose(turn, card);
        return this.send({ prompt: "", results: structuredClone(answer.calls) });
      },
    });
    this.#rows.get(turn).append(card.root);
    return card;
  }
}

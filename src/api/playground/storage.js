// Keeps the page's state in the tab's session storage, so that a reload loses nothing. The API key is not stored.

/**
 * @typedef {import("./conversation.js").Mode} Mode
 * @typedef {object} State
 * @property {Mode} mode
 * @property {Record<Mode, string>} prompts What has been typed in each mode.
 * @property {Record<Mode, import("./conversation.js").Turn[]>} turns
 * @property {import("./settings.js").FormValues} [form]
 */

/** The number is the format's version. */
const KEY = "sconce-playground-1";

/** A token without its explanation, which is most of its size. @param {import("./conversation.js").Trace} trace */
function brief({ id, text, bytes, special, position, phase, raw_logprob }) {
  return { id, text, bytes, special, position, phase, raw_logprob };
}

/** A browser gives a few megabytes. If they run out, the oldest tokens lose their explanations. @param {State} state */
export function save(state) {
  const turns = Object.values(state.turns).flat();
  const answers = turns.flatMap((turn) => turn.answers).sort((a, b) => a.time - b.time);
  const all = answers.flatMap((answer) => answer.tokens);
  for (const count of [2000, 1000, 500, 100, 0]) {
    const explained = new Set(all.slice(Math.max(all.length - count, 0)));
    const shrink = (/** @type {string} */ key, /** @type {any} */ value) =>
      key === "answers"
        ? value.map((answer) => ({
            ...answer,
            tokens: answer.tokens.map((at) => (explained.has(at) ? at : brief(at))),
          }))
        : value;
    try {
      return sessionStorage.setItem(KEY, JSON.stringify(state, shrink));
    } catch {
      // The next round stores less.
    }
  }
}

/** @returns {State} */
export function load() {
  const empty = { mode: "chat", prompts: { chat: "", completion: "" }, turns: { chat: [], completion: [] } };
  try {
    return JSON.parse(sessionStorage.getItem(KEY)) ?? empty;
  } catch {
    // The browser's settings forbid storage.
    return empty;
  }
}

// The page's data: turns, their answers, and the requests that are made from them.

/**
 * @typedef {import("./client.js").Request} Request
 * @typedef {Record<string, any>} Trace The server's record of one token.
 * @typedef {{id: string, name: string, arguments: string, result: string}} Call
 * @typedef {"chat" | "completion"} Mode
 *
 * @typedef {object} Answer
 * @property {string} title
 * @property {number} time When it was asked for, in milliseconds since 1970.
 * @property {Request} request
 * @property {Trace[]} tokens
 * @property {number} shared How many of the first tokens were taken over from another answer.
 * @property {string} text
 * @property {string} reasoning
 * @property {Call[]} calls
 * @property {string[]} ignored The fields of the request that the server did not use.
 * @property {string} ending The server's finish reason, or else `stopped` or `failed`.
 * @property {string | number | null} stopReason
 *
 * @typedef {object} Turn
 * @property {string} prompt
 * @property {Call[]} results In a chat, the calls whose results are sent in place of a prompt.
 * @property {Answer[]} answers
 * @property {number} chosen The index of the answer that a chat goes on from.
 */

/** @param {string} title @param {Request} request @param {Trace[]} shared @returns {Answer} */
export function newAnswer(title, request, shared = []) {
  const empty = { text: "", reasoning: "", calls: [], ignored: [], ending: "", stopReason: null };
  return { title, time: Date.now(), request, tokens: [...shared], shared: shared.length, ...empty };
}

/** Whether an answer has any token of its own. @param {Answer} answer */
export const hasBegun = (answer) => answer.tokens.length > answer.shared;

/** Whether the server has ended an answer in the ordinary way. @param {Answer} answer */
export const isComplete = (answer) => ["stop", "length", "tool_calls"].includes(answer.ending);

/** Adds one chunk of the stream to an answer. @param {Answer} answer @param {any} choice */
export function addChunk(answer, { delta = {}, text, trace, finish_reason, stop_reason }) {
  answer.text += text ?? delta.content ?? "";
  answer.reasoning += delta.reasoning ?? "";
  for (const { index, id, function: called } of delta.tool_calls ?? []) {
    answer.calls[index] ??= { id, name: called.name, arguments: "", result: "" };
    answer.calls[index].arguments += called.arguments;
  }
  answer.tokens.push(...trace.filter((/** @type {Trace} */ token) => token.position >= answer.shared));
  Object.assign(answer, { ending: finish_reason ?? "", stopReason: stop_reason });
}

/** @param {Turn} turn */
function inputMessages({ prompt, results }) {
  if (results.length === 0) return [{ role: "user", content: prompt }];
  return results.map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result }));
}

/** @param {Answer} answer */
function answerMessage({ text, reasoning, calls }) {
  const call = (/** @type {Call} */ { id, name, arguments: values }) => ({
    id,
    type: "function",
    function: { name, arguments: values },
  });
  const tool_calls = calls.length > 0 ? calls.map(call) : undefined;
  return { role: "assistant", content: text, reasoning: reasoning || undefined, tool_calls };
}

/**
 * The request that answers `turn`.
 * @param {Mode} mode
 * @param {Turn[]} earlier
 * @param {Turn} turn
 * @param {import("./settings.js").Settings} settings
 * @returns {Request}
 */
export function requestFor(mode, earlier, turn, { fields, seed, system }) {
  const always = { ...fields, stream: true, trace: true };
  if (mode === "completion") return { route: "v1/completions", fields: { prompt: turn.prompt, ...always }, seed };
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...earlier.flatMap((turn) => [...inputMessages(turn), answerMessage(turn.answers[turn.chosen])]),
    ...inputMessages(turn),
  ];
  return { route: "v1/chat/completions", fields: { messages, ...always }, seed };
}

/** The position of the first token that differs in two answers, or -1. @param {Answer} first @param {Answer} second */
export function firstDifference(first, second) {
  const differs = (/** @type {Trace} */ { id, raw_logprob }, /** @type {number} */ at) =>
    at < first.tokens.length && (id !== first.tokens[at].id || raw_logprob !== first.tokens[at].raw_logprob);
  return second.tokens.findIndex(differs);
}

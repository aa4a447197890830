// Runs one request at a time, and reads its stream into an answer.

import { stream } from "./client.js";
import { addChunk } from "./conversation.js";
import { byId, enableButtons } from "./dom.js";

/** @type {AbortController | undefined} */
let running;

export const stop = () => running?.abort();

/** Runs a task that Stop can abort, unless another is running. @param {(signal: AbortSignal) => Promise<void>} task */
export async function runExclusively(task) {
  if (running) return;
  running = new AbortController();
  enableButtons(true);
  try {
    await task(running.signal);
  } finally {
    // This closes a stream that has not been read to its end.
    running.abort();
    running = undefined;
    enableButtons(false);
    byId("status").textContent = "";
  }
}

/**
 * Streams an answer until it ends, `signal` aborts it, or it has `limit` tokens. It keeps its tokens in any case.
 * @param {import("./conversation.js").Answer} answer
 * @param {AbortSignal} signal
 * @param {{onChunk?: () => void, limit?: number}} options
 */
export async function generate(answer, signal, { onChunk, limit = Infinity }) {
  const shared = answer.shared > 0 && `Recomputing the first ${answer.shared} tokens…`;
  byId("status").textContent = shared || "Generating…";
  try {
    for await (const { choice, seed, ignored } of stream(answer.request, signal)) {
      [answer.request.seed, answer.ignored] = [seed, ignored];
      addChunk(answer, choice);
      if (shared && answer.tokens.length === answer.shared + 1) byId("status").textContent = "Generating…";
      onChunk?.();
      if (answer.tokens.length >= limit) break;
    }
  } catch (error) {
    if (!signal.aborted) throw error;
  } finally {
    answer.ending ||= signal.aborted ? "stopped" : "failed";
  }
}

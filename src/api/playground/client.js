// The HTTP client for the server that served this page.

import { byId } from "./dom.js";

/** @typedef {{route: string, fields: Record<string, any>, seed: string}} Request */
/** @typedef {{bytes: Uint8Array, logprob: number, trace: any}} Token */

/** Serializes a request. The seed stays a string, since it may not fit a double. @param {Request} request */
const bodyOf = ({ fields, seed }) => JSON.stringify(fields).slice(0, -1) + (seed ? `,"seed":${seed}}` : "}");

/** @param {string} route @param {RequestInit} options */
export async function call(route, options = {}) {
  const key = byId("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { ...options, headers });
  if (response.status === 401) {
    byId("key-field").hidden = false;
    throw new Error("This server needs its API key. Enter it at the top.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

/** Yields the chunks of a streamed response. @param {Request} request @param {AbortSignal} signal */
export async function* stream(request, signal) {
  const response = await call(request.route, { method: "POST", body: bodyOf(request), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.filter((event) => event.startsWith("data: ")).map((event) => event.slice(6))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

/** The completions route writes a partial character as `bytes:\xf0\x9f`. @param {string} name */
function bytesOf(name) {
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(name)) return new TextEncoder().encode(name);
  return Uint8Array.from(name.split("\\x").slice(1), (hex) => parseInt(hex, 16));
}

/** @param {any} choice @returns {Token[]} */
export function tokensOf({ trace, logprobs }) {
  return trace.map((trace, at) => {
    const entry = logprobs.content?.[at];
    if (entry) return { bytes: Uint8Array.from(entry.bytes), logprob: entry.logprob, trace };
    return { bytes: bytesOf(logprobs.tokens[at]), logprob: logprobs.token_logprobs[at], trace };
  });
}

/** @param {number} id @returns {Promise<string>} */
export async function textOf(id) {
  const response = await call("detokenize", { method: "POST", body: JSON.stringify({ tokens: [id] }) });
  return (await response.json()).prompt;
}

/** Formats a request as a curl command, with a variable in place of the API key. @param {Request} request */
export function asCurl(request) {
  const quote = (/** @type {string} */ text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const words = [`curl -N ${quote(new URL(request.route, location.href).href)}`, "-H 'Content-Type: application/json'"];
  if (byId("key").value) words.push('-H "Authorization: Bearer $SCONCE_API_KEY"');
  return [...words, `-d ${quote(bodyOf(request))}`].join(" \\\n  ");
}

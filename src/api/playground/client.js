// The HTTP client for the server that served this page. Every failure becomes an error that says what happened.

import { byId } from "./dom.js";

/** @typedef {{route: string, fields: Record<string, any>, seed: string}} Request */

/** Serializes a request. The seed stays a string, since it may not fit a double. @param {Request} request */
const bodyOf = ({ fields, seed }) => JSON.stringify(fields).slice(0, -1) + (seed ? `,"seed":${seed}}` : "}");

/** @param {Response} response @param {boolean} hasKey */
async function refusalOf(response, hasKey) {
  const message = (await response.json().catch(() => undefined))?.error?.message;
  if (response.status === 401 && message) {
    byId("key-field").hidden = false;
    return hasKey
      ? "The API key is wrong. Check it at the top."
      : "This server needs its API key. Enter it at the top.";
  }
  const status = `${response.status} ${response.statusText}`.trim();
  const cause = response.status >= 502 ? " The server behind it may be down or still starting." : "";
  return message ?? `A proxy answered in place of the server, with the status ${status}.${cause}`;
}

/** @param {string} route @param {string} type The content type of a right response. @param {RequestInit} options */
async function call(route, type, options) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("The API key is wrong: a key has only ASCII characters.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { ...options, headers }).catch(() => {
    throw new Error(`The server at ${location.host} cannot be reached. Check that it runs, and try again.`);
  });
  if (!response.ok) throw new Error(await refusalOf(response, key !== ""));
  if (!response.headers.get("content-type")?.startsWith(type)) {
    throw new Error("Something other than the server answered, such as a proxy's login page.");
  }
  return response;
}

/** @param {string} route @param {unknown} [body] @returns {Promise<any>} */
export async function getJson(route, body) {
  return (await call(route, "application/json", body ? { method: "POST", body: JSON.stringify(body) } : {})).json();
}

/**
 * Yields the first choice's part of each chunk, with the seed and the names of the fields that the server ignored.
 * @param {Request} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<{choice: any, seed: string, ignored: string[]}>}
 */
export async function* stream(request, signal) {
  const response = await call(request.route, "text/event-stream", { method: "POST", body: bodyOf(request), signal });
  const names = response.headers.get("x-sconce-ignored")?.split(", ") ?? [];
  const ignored = names.map((name) => new URLSearchParams(`name=${name}`).get("name"));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  let [unfinished, seed] = ["", ""];
  for (let read = await next(); !read.done; read = await next()) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.filter((event) => event.startsWith("data: ")).map((event) => event.slice(6))) {
      if (data === "[DONE]") return;
      const { error, choices } = JSON.parse(data);
      if (error) throw new Error(error.message);
      seed ||= data.match(/"seed":(-?\d+)/)?.[1];
      if (choices[0]?.index === 0) yield { choice: choices[0], seed, ignored };
    }
  }
  throw new Error("The connection broke before the answer was complete. The server or the network may be down.");
}

/** Formats a request as a curl command, with a variable in place of the API key. @param {Request} request */
export function asCurl(request) {
  const quote = (/** @type {string} */ text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const words = [`curl -N ${quote(new URL(request.route, location.href).href)}`, "-H 'Content-Type: application/json'"];
  if (byId("key").value) words.push('-H "Authorization: Bearer $SCONCE_API_KEY"');
  return [...words, `-d ${quote(bodyOf(request))}`].join(" \\\n  ");
}

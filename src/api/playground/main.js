// The conversation: sends, streams, replays and copies requests.

import { asCurl, call, stream, tokensOf } from "./client.js";
import { byId, colourByProbability, element } from "./dom.js";
import { buildSettings, readSettings } from "./settings.js";
import { clearTrace, percent, showTrace } from "./trace.js";

/** @typedef {import("./client.js").Request} Request */
/** @typedef {import("./client.js").Token} Token */
/** @typedef {{request: Request, view: HTMLElement, tokens: Token[], text: string, finish?: string}} Answer */

/** @type {{prompt: string, answer: Answer}[]} */
let turns = [];
/** @type {AbortController | undefined} */
let running;

const isChat = () => document.querySelector("[name=mode][value=chat]:checked") !== null;

/** Wraps an event handler so that the page shows its errors. @param {(event: any) => unknown} handler */
const showingErrors = (handler) => async (/** @type {Event} */ event) => {
  byId("error").textContent = "";
  try {
    await handler(event);
  } catch (error) {
    byId("error").textContent = error.message;
  }
};

function enableButtons() {
  byId("stop").disabled = !running;
  for (const id of ["send", "clear"]) byId(id).disabled = Boolean(running);
  for (const id of ["replay", "copy"]) byId(id).disabled = Boolean(running) || turns.length === 0;
  for (const mode of document.getElementsByName("mode")) mode.toggleAttribute("disabled", Boolean(running));
}

/** @param {Token} token @param {string} text */
function tokenView(token, text) {
  const view = element("span", { className: "token", title: percent(token.logprob), role: "button" }, text);
  view.tabIndex = token.trace.position === 0 ? 0 : -1;
  view.dataset.phase = token.trace.phase;
  // A newline or an incomplete character has no width, so it gets a visible mark to click on.
  if (text === "" || text.startsWith("\n")) view.dataset.mark = text ? "↵" : "·";
  view.onfocus = showingErrors(() => {
    document.querySelector(".token[aria-current]")?.removeAttribute("aria-current");
    view.ariaCurrent = "true";
    return showTrace(token);
  });
  view.onkeydown = (/** @type {KeyboardEvent} */ event) =>
    void { ArrowLeft: view.previousElementSibling, ArrowRight: view.nextElementSibling }[event.key]?.focus();
  return colourByProbability(view, token.logprob);
}

/** Sends an answer's request, and replaces its view with the streamed tokens. @param {Answer} answer */
async function streamAnswer(answer) {
  const { request, view } = answer;
  const [decoder, scroller, start] = [new TextDecoder("utf-8", { ignoreBOM: true }), byId("turns"), performance.now()];
  Object.assign(answer, { tokens: [], text: "", finish: undefined });
  view.replaceChildren(request.fields.prompt ?? "");
  byId("curl").textContent = "";
  byId("status").textContent = "Generating…";
  scroller.scrollTop = scroller.scrollHeight;
  running = new AbortController();
  enableButtons();
  try {
    for await (const { seed, choices } of stream(request, running.signal)) {
      request.seed ||= `${seed}`;
      const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
      for (const choice of choices) {
        answer.text += choice.delta?.content ?? "";
        answer.finish = choice.finish_reason;
        for (const token of tokensOf(choice)) {
          answer.tokens.push(token);
          view.append(tokenView(token, decoder.decode(token.bytes, { stream: true })));
        }
      }
      if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
    }
    // An answer can end inside a character. Its text then ends with U+FFFD.
    view.lastElementChild?.append(decoder.decode());
  } catch (error) {
    if (!running.signal.aborted) throw error;
  } finally {
    const seconds = ((performance.now() - start) / 1000).toFixed(1);
    const ending = answer.finish ?? "stopped";
    const summary = `${answer.tokens.length} tokens in ${seconds} s · seed ${request.seed} · ${ending}`;
    byId("status").textContent = answer.tokens.length > 0 ? summary : "";
    running = undefined;
    enableButtons();
  }
}

/** @param {string} prompt @returns {Request} */
function requestFor(prompt) {
  const { fields, seed } = readSettings();
  const always = { ...fields, stream: true, trace: true };
  if (!isChat()) return { route: "v1/completions", fields: { prompt, ...always, logprobs: 0 }, seed };
  const messages = [
    ...(byId("system").value ? [{ role: "system", content: byId("system").value }] : []),
    ...turns.flatMap((turn) => [
      { role: "user", content: turn.prompt },
      { role: "assistant", content: turn.answer.text },
    ]),
    { role: "user", content: prompt },
  ];
  return { route: "v1/chat/completions", fields: { messages, ...always, logprobs: true }, seed };
}

async function send() {
  const prompt = byId("prompt").value;
  if (running || prompt === "") return;
  const request = requestFor(prompt);
  if (!isChat()) clear();
  const answer = { request, view: element("div", { className: "turn model" }), tokens: [], text: "" };
  const views = isChat() ? [element("div", { className: "turn user" }, prompt), answer.view] : [answer.view];
  byId("turns").append(...views);
  turns.push({ prompt, answer });
  if (isChat()) byId("prompt").value = "";
  try {
    await streamAnswer(answer);
  } finally {
    // A turn that produced no token is removed, and its prompt is restored so that it can be fixed and resent.
    if (answer.tokens.length === 0) {
      turns.pop();
      views.forEach((view) => view.remove());
      byId("prompt").value ||= prompt;
      enableButtons();
    }
  }
}

async function replay() {
  const { answer } = turns.at(-1);
  const before = answer.tokens;
  clearTrace();
  await streamAnswer(answer);
  const common = answer.tokens.slice(0, before.length);
  const differs = common.findIndex(
    ({ trace, logprob }, at) => trace.id !== before[at].trace.id || logprob !== before[at].logprob,
  );
  const verdict = differs < 0 ? `the same ${common.length} tokens and logprobs` : `differs from position ${differs}`;
  byId("status").append(` · ${verdict}`);
}

async function copy() {
  byId("curl").textContent = asCurl(turns.at(-1).answer.request);
  getSelection().selectAllChildren(byId("curl"));
  // The clipboard API exists only on secure origins. Elsewhere the user copies the selected command by hand.
  await navigator.clipboard?.writeText(byId("curl").textContent);
}

function clear() {
  turns = [];
  for (const id of ["turns", "status", "curl"]) byId(id).replaceChildren();
  byId("system-field").hidden = !isChat();
  clearTrace();
  enableButtons();
}

async function showModel() {
  byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
}

buildSettings();
clear();
byId("composer").onsubmit = (/** @type {Event} */ event) => {
  event.preventDefault();
  showingErrors(send)(event);
};
byId("prompt").onkeydown = (/** @type {KeyboardEvent} */ event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("composer").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
byId("replay").onclick = showingErrors(replay);
byId("copy").onclick = showingErrors(copy);
byId("clear").onclick = showingErrors(clear);
byId("key").onchange = showingErrors(showModel);
for (const mode of document.getElementsByName("mode")) mode.onchange = showingErrors(clear);
showingErrors(showModel)(undefined);

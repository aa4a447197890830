// Starts the page, and connects its controls.

import { getJson } from "./client.js";
import { byId, enableButtons, showingErrors } from "./dom.js";
import { stop } from "./generation.js";
import { clearInspector } from "./inspector.js";
import { buildSettings, formValues, showDefaults } from "./settings.js";
import { load, save } from "./storage.js";
import { Thread } from "./thread.js";

const state = load();
const isIdle = () => byId("send").ariaDisabled !== "true";

/** @param {import("./conversation.js").Mode} mode @param {string} text */
function setPrompt(mode, text) {
  state.prompts[mode] = text;
  if (mode === state.mode) byId("prompt").value = text;
}

/** A prompt that got no answer goes back into the box, before what has been typed since. */
const giveBackTo = (/** @type {import("./conversation.js").Mode} */ mode) => (/** @type {string} */ prompt) => {
  const typed = state.prompts[mode];
  if (prompt !== "" && !typed.startsWith(prompt)) setPrompt(mode, typed ? `${prompt}\n\n${typed}` : prompt);
};

/** @param {import("./conversation.js").Mode} mode */
function showMode(mode) {
  document.body.dataset.mode = state.mode = mode;
  document.querySelector(`[name=mode][value=${mode}]`).checked = true;
  byId("prompt").value = state.prompts[mode];
  clearInspector();
  byId("turns").scrollTop = byId("turns").scrollHeight;
}

/** On a smaller screen, the settings take the place of the conversation. @param {boolean} isShown */
function showSettings(isShown) {
  byId("toggle-settings").ariaExpanded = String(isShown);
}

async function showServer() {
  const { model_alias, default_generation_settings } = await getJson("props");
  byId("model").textContent = model_alias;
  showDefaults(default_generation_settings.params);
}

async function send() {
  const [{ mode }, prompt] = [state, byId("prompt").value];
  // A touch screen's keyboard would cover the answer.
  if (matchMedia("(pointer: fine)").matches) byId("prompt").focus();
  if (prompt === "") throw new Error("Write a prompt first.");
  await threads[mode].send({ prompt, results: [] }, () => {
    showSettings(false);
    clearInspector();
    if (mode === "chat" && state.prompts.chat.startsWith(prompt))
      setPrompt(mode, state.prompts.chat.slice(prompt.length));
  });
  if (byId("model").textContent === "") await showServer();
}

function leaveInspector() {
  document.querySelector(".token[aria-current]")?.focus();
}

enableButtons(false);
buildSettings(state.form);
const threads = {
  chat: new Thread("chat", state.turns.chat, giveBackTo("chat")),
  completion: new Thread("completion", state.turns.completion, giveBackTo("completion")),
};
showMode(state.mode);

byId("composer").onsubmit = (/** @type {Event} */ event) => {
  event.preventDefault();
  if (isIdle()) showingErrors(send)();
};
byId("prompt").oninput = () => (state.prompts[state.mode] = byId("prompt").value);
byId("prompt").onkeydown = (/** @type {KeyboardEvent} */ event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("composer").requestSubmit();
};
byId("stop").onclick = stop;
byId("clear").onclick = showingErrors(() => isIdle() && threads[state.mode].clear());
byId("key").onchange = showingErrors(showServer);
byId("toggle-settings").onclick = () => showSettings(byId("toggle-settings").ariaExpanded !== "true");
byId("inspector").onkeydown = (/** @type {KeyboardEvent} */ event) => void (event.key === "Escape" && leaveInspector());
byId("close-inspector").onclick = () => {
  leaveInspector();
  clearInspector();
};
for (const radio of document.getElementsByName("mode")) radio.onchange = showingErrors(() => showMode(radio.value));
// A browser may discard a hidden page without another event.
document.onvisibilitychange = window.onpagehide = () => save({ ...state, form: formValues() });
showingErrors(showServer)();

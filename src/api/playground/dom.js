// DOM helpers. A string always becomes a text node, so no text is ever parsed as HTML.

/** @param {string} id @returns {any} */
export const byId = (id) => document.getElementById(id);

/**
 * @param {string} tag
 * @param {Record<string, unknown>} properties
 * @param {...(Node | string)} children
 * @returns {any}
 */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Sets the CSS variable that colours an element. @param {HTMLElement} target @param {number} logprob */
export function colourByProbability(target, logprob) {
  target.style.setProperty("--prob", `${(100 * Math.exp(logprob)).toFixed(1)}%`);
  return target;
}

/** Wraps an event handler so that the page shows its errors. @param {(event?: any) => unknown} handler */
export const showingErrors = (handler) => async (/** @type {Event} */ event) => {
  byId("error").textContent = "";
  try {
    await handler(event);
  } catch (error) {
    byId("error").textContent = error.message;
  }
};

/** A button that works only while no request runs. @param {string} label @param {() => unknown} action */
export function idleButton(label, action) {
  const button = element("button", { type: "button", ariaDisabled: byId("send").ariaDisabled }, label);
  button.dataset.when = "idle";
  button.onclick = () => button.ariaDisabled === "true" || showingErrors(action)();
  return button;
}

/** Buttons get `aria-disabled`, because a `disabled` one would lose the keyboard's focus. @param {boolean} isRunning */
export function enableButtons(isRunning) {
  for (const button of document.querySelectorAll("[data-when]")) {
    button.ariaDisabled = String((button.dataset.when === "running") !== isRunning);
  }
}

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

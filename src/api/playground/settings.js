// The form for sampling parameters and schedule rules. The server validates their ranges, and the page shows its error
// message.

import { byId, element } from "./dom.js";

const SCHEDULED = [
  "temperature",
  "top_k",
  "top_p",
  "min_p",
  "top_n_sigma",
  "repetition_penalty",
  "presence_penalty",
  "frequency_penalty",
  "dry_multiplier",
  "lz_penalty",
];
const NUMBERS = ["max_tokens", ...SCHEDULED];
const SWITCHES = ["greedy_first_token", "adaptive_sampling"];

/** @param {string} name @param {string} text @returns {number | undefined} */
function parseNumber(name, text) {
  if (text.trim() === "") return undefined;
  if (!Number.isFinite(Number(text))) {
    throw new Error(`${name} must be a number like 0.5, not ${JSON.stringify(text)}.`);
  }
  return Number(text);
}

function addRule() {
  const select = (/** @type {string} */ ariaLabel, /** @type {string[]} */ names) =>
    element("select", { ariaLabel }, ...names.map((name) => element("option", {}, name)));
  const input = (/** @type {string} */ name) =>
    element("input", { ariaLabel: `Rule ${name}`, placeholder: name, inputMode: "decimal" });
  const rule = element(
    "div",
    { className: "rule" },
    select("Rule phase", ["any phase", "thinking", "tool_call", "answer"]),
    input("from"),
    input("until"),
    select("Rule field", SCHEDULED),
    input("value"),
    element("button", { type: "button", ariaLabel: "Remove rule", onclick: () => rule.remove() }, "×"),
  );
  byId("rules").append(rule);
}

/** @param {Element} rule */
function readRule(rule) {
  const [phase, from, until, field, value] = Array.from(rule.children, (/** @type {any} */ input) => input.value);
  const [start, end] = [parseNumber("A rule's start", from), parseNumber("A rule's end", until)];
  return {
    phase: phase === "any phase" ? undefined : phase,
    positions: end === undefined ? [start ?? 0] : [start ?? 0, end],
    [field]: parseNumber(`A rule's ${field}`, value),
  };
}

export function buildSettings() {
  const field = (/** @type {string} */ id, /** @type {string} */ type) =>
    element("label", {}, id, element("input", { id, type, inputMode: "decimal" }));
  byId("fields").append(
    ...["seed", ...NUMBERS].map((name) => field(name, "text")),
    ...SWITCHES.map((name) => field(name, "checkbox")),
  );
  byId("max_tokens").value = "256";
  byId("add-rule").onclick = addRule;
  byId("settings").onsubmit = () => false;
}

/** @returns {Record<string, unknown>} */
function readExtra() {
  let extra;
  try {
    extra = JSON.parse(byId("extra").value.trim() || "{}");
  } catch (error) {
    throw new Error(`The other fields are not JSON: ${error.message}`);
  }
  if (extra === null || typeof extra !== "object" || Array.isArray(extra)) {
    throw new Error("The other fields must be a JSON object.");
  }
  const taken = ["seed", "n", "echo"].find((name) => name in extra);
  if (taken) throw new Error(`The other fields cannot set ${taken}: the page shows one output, with the seed above.`);
  return extra;
}

/** @returns {{fields: Record<string, unknown>, seed: string}} */
export function readSettings() {
  const seed = byId("seed").value.trim();
  if (!/^(-?\d+)?$/.test(seed)) throw new Error(`seed must be an integer, not ${JSON.stringify(seed)}.`);
  const rules = Array.from(byId("rules").children, readRule);
  const fields = {
    ...Object.fromEntries(NUMBERS.map((name) => [name, parseNumber(name, byId(name).value)])),
    ...Object.fromEntries(SWITCHES.filter((name) => byId(name).checked).map((name) => [name, true])),
    sampling_schedule: rules.length > 0 ? rules : undefined,
    ...readExtra(),
  };
  return { fields, seed: seed && BigInt(seed).toString() };
}

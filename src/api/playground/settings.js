// Builds the form for the settings, and turns its values into the fields of a request.

import { getJson } from "./client.js";
import { byId, element } from "./dom.js";
import { FIELDS, GROUPS } from "./fields.js";
import { addRule, ruleValues, rulesView } from "./rules.js";

/** @typedef {{fields: Record<string, unknown>, seed: string, system: string}} Settings */
/** @typedef {{values: Record<string, string | boolean>, rules: string[][]}} FormValues */

/** The page sets these itself. */
const RESERVED = ["seed", "n", "echo", "stream", "trace", "prompt", "messages"];
/** Keywords of JSON Schema that no request has. */
const SCHEMA_KEYWORDS = ["$schema", "$defs", "$ref", "type", "properties", "items", "enum", "anyOf", "oneOf", "allOf"];

/** @param {import("./fields.js").Field} field @param {string | boolean | undefined} value */
function fieldView({ name, kind, help, label = name, example, isChatOnly }, value) {
  const input = {
    number: () => element("input", { value: value ?? "", autocomplete: "off" }),
    switch: () => element("input", { type: "checkbox", checked: value }),
    text: () =>
      element("textarea", { value: value ?? "", rows: 3, placeholder: `For example:\n${example}`, spellcheck: false }),
  }[kind]();
  input.id = name;
  input.setAttribute("aria-describedby", `${name}-help`);
  const hint = element("p", { id: `${name}-help`, className: "hint" }, help);
  const className = `field ${kind} ${isChatOnly ? "chat-only" : ""}`;
  return element("div", { className }, element("label", { htmlFor: name }, label), input, hint);
}

/** @param {FormValues} form */
export function buildSettings({ values, rules } = { values: { max_tokens: "256" }, rules: [] }) {
  for (const [index, [title, fields]] of Object.entries(GROUPS).entries()) {
    const hasRules = title.endsWith("schedule");
    const open = index === 0 || fields.some(({ name }) => values[name]) || (hasRules && rules.length > 0);
    const views = [...fields.map((field) => fieldView(field, values[field.name])), ...(hasRules ? rulesView() : [])];
    byId("settings").append(element("details", { open }, element("summary", {}, title), ...views));
  }
  rules.forEach((rule) => addRule(rule));
  byId("settings").onsubmit = () => false;
}

/** @param {Record<string, unknown>} defaults */
export function showDefaults(defaults) {
  for (const { name } of FIELDS.filter(({ name, kind }) => kind === "number" && name in defaults)) {
    byId(name).placeholder = defaults[name] === -1 ? (name === "seed" ? "random" : "no limit") : defaults[name];
  }
}

/** @returns {FormValues} */
export function formValues() {
  const values = FIELDS.map(({ name, kind }) => [name, byId(name)[kind === "switch" ? "checked" : "value"]]);
  return { values: Object.fromEntries(values), rules: ruleValues() };
}

/** @param {string} name @param {string} text @returns {number | undefined} */
function parseNumber(name, text) {
  if (text.trim() === "") return undefined;
  if (!Number.isFinite(Number(text))) {
    throw new Error(`${name} must be a number like 0.5, not ${JSON.stringify(text)}.`);
  }
  return Number(text);
}

/** @param {string} label @param {string} text @returns {any} */
function parseJson(label, text) {
  try {
    return text.trim() === "" ? undefined : JSON.parse(text);
  } catch (error) {
    throw new Error(`${label} must be JSON: ${error.message}`);
  }
}

/** @param {string} text */
const linesOf = (text) => text.split("\n").filter((line) => line.trim() !== "");
/** @param {unknown[]} list */
const unlessEmpty = (list) => (list.length > 0 ? list : undefined);

/** @param {string[]} rule */
function parseRule([phase, from, until, field, value]) {
  const [start, end] = [parseNumber("A rule's start", from), parseNumber("A rule's end", until)];
  return {
    phase: phase === "any phase" ? undefined : phase,
    positions: end === undefined ? [start ?? 0] : [start ?? 0, end],
    [field]: parseNumber(`A rule's ${field}`, value),
  };
}

/** @param {string} line @returns {Promise<[number, number]>} A token's id and its bias. */
async function parseBias(line) {
  const [, token, amount] = line.trim().match(/^(".+"|\d+)(?:\s*[:=]\s*|\s+)(\S+?),?$/) ?? [];
  if (!token) throw new Error(`A line of Bias must look like " cat": -5 or 1234: 2, not ${line}`);
  const [value, bias] = [parseJson("A token in Bias", token), parseNumber(`The bias of ${token}`, amount)];
  if (typeof value === "number") return [value, bias];
  const { tokens } = await getJson("tokenize", { prompt: value, add_special_tokens: false, with_pieces: true });
  if (tokens.length === 1) return [tokens[0].id, bias];
  const pieces = tokens.map(({ id, piece }) => `${JSON.stringify(piece)} (id ${id})`).join(", ");
  throw new Error(`A bias applies to one token, but ${token} is ${tokens.length} tokens: ${pieces}.`);
}

/** @param {string} text @param {Record<string, unknown>} fields What the rest of the form sets. */
function parseExtra(text, fields) {
  const extra = parseJson("Other fields", text) ?? {};
  if (typeof extra !== "object" || Array.isArray(extra)) throw new Error("Other fields must be a JSON object.");
  if (SCHEMA_KEYWORDS.some((name) => name in extra)) {
    throw new Error("Other fields looks like a JSON schema. Move it to JSON schema, under Schema, choices and bias.");
  }
  for (const name of Object.keys(extra)) {
    if (RESERVED.includes(name)) throw new Error(`Other fields cannot set ${name}, because the page does.`);
    if (fields[name] !== undefined) throw new Error(`Both the form and Other fields set ${name}. Clear one of them.`);
  }
  return extra;
}

/** @param {import("./conversation.js").Mode} mode @returns {Promise<Settings>} */
export async function readSettings(mode) {
  const { values, rules } = formValues();
  const seed = values.seed.trim();
  if (!/^(-?\d+)?$/.test(seed)) throw new Error(`seed must be an integer, not ${JSON.stringify(seed)}.`);
  if (values.schema.trim() && values.choices.trim()) throw new Error("Give either a JSON schema or Choices, not both.");
  const simple = FIELDS.filter(({ name, kind }) => kind !== "text" && name !== "seed").map(({ name, kind }) => [
    name,
    kind === "switch" ? values[name] || undefined : parseNumber(name, values[name]),
  ]);
  const biases = await Promise.all(linesOf(values.bias).map(parseBias));
  const fields = {
    ...Object.fromEntries(simple),
    sampling_schedule: unlessEmpty(rules.map(parseRule)),
    guided_json: parseJson("The schema", values.schema),
    guided_choice: unlessEmpty(linesOf(values.choices)),
    logit_bias: unlessEmpty(biases) && Object.fromEntries(biases),
    tools: mode === "chat" ? parseJson("Tools", values.tools) : undefined,
  };
  const extra = parseExtra(values.extra, fields);
  return { fields: { ...fields, ...extra }, seed: seed && BigInt(seed).toString(), system: values.system };
}

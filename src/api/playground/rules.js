// The form's rows for the rules of `sampling_schedule`.

import { byId, element } from "./dom.js";
import { FIELDS } from "./fields.js";

/** @param {string[]} values The text of each control. */
export function addRule(values = []) {
  const select = (/** @type {string} */ ariaLabel, /** @type {string[]} */ names) =>
    element("select", { ariaLabel }, ...names.map((name) => element("option", {}, name)));
  const input = (/** @type {string} */ name) => element("input", { ariaLabel: `Rule ${name}`, placeholder: name });
  const settings = FIELDS.filter((field) => field.isScheduled).map((field) => field.name);
  const controls = [
    select("Rule phase", ["any phase", "thinking", "tool_call", "answer"]),
    input("from"),
    input("until"),
    select("Rule field", settings),
    input("value"),
  ];
  values.forEach((value, at) => (controls[at].value = value));
  const remove = () => {
    rule.remove();
    byId("add-rule").focus();
  };
  const button = element("button", { type: "button", ariaLabel: "Remove rule", onclick: remove }, "×");
  const rule = element("div", { className: "rule" }, ...controls, button);
  byId("rules").append(rule);
}

export function rulesView() {
  const help = "A rule sets one field for a phase or a range of positions. Later rules win.";
  return [
    element("div", { id: "rules" }),
    element("button", { id: "add-rule", type: "button", onclick: () => addRule() }, "Add rule"),
    element("p", { className: "hint" }, help),
  ];
}

/** @returns {string[][]} */
export function ruleValues() {
  return Array.from(byId("rules").children, (rule) =>
    Array.from(rule.querySelectorAll("select, input"), (at) => at.value),
  );
}

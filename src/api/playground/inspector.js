// The panel for the selected token: why it won, and a table of its candidates through the stages.

import { byId, colourByProbability, element, idleButton } from "./dom.js";
import { CONSTRAINTS, count, percent, tokenName, whyItWon } from "./explanation.js";

/** @typedef {import("./conversation.js").Trace} Trace */
/** @typedef {Record<string, any>} Candidate */

/** @param {string} text */
const hint = (text) => element("p", { className: "hint" }, text);
/** @param {number} value */
const signed = (value) => (value < 0 ? "−" : "+") + Number(Math.abs(value).toPrecision(Math.abs(value) < 10 ? 2 : 3));
/** @param {number} value */
const rounded = (value) => Number(value.toPrecision(4));

/** Keeps a line from breaking within a short token, whose leading space matters. @param {string} text */
function withUnbrokenTokens(text) {
  const quoted = (/** @type {string} */ part) => element("span", { className: "quoted" }, part);
  return text.split(/("(?:[^"\\]|\\.)*")/).map((part, at) => (at % 2 === 1 && part.length < 24 ? quoted(part) : part));
}

/** @param {number} logprob @param {number} [delta] @param {boolean} [isCertain] */
function probabilityCell(logprob, delta, isCertain = false) {
  const change = delta === undefined ? [] : [element("small", { className: delta < 0 ? "down" : "up" }, signed(delta))];
  return colourByProbability(
    element("td", { className: "bar-cell" }, isCertain ? "100%" : percent(logprob), ...change),
    logprob,
  );
}

/**
 * A candidate's probability from the model, and after each stage.
 * @param {Candidate} candidate
 * @param {any[]} stages
 */
function stageCells(candidate, stages) {
  const removedAt = stages.findIndex(({ stage }) => stage === candidate.removed_by);
  let logit = candidate.raw_logit;
  const cells = stages.map(({ stage, remaining, log_sum_exp }, at) => {
    if (at === removedAt) return element("td", { className: "removed", title: `Removed by ${stage}` }, "removed");
    if (removedAt >= 0 && at > removedAt) return element("td", {});
    const delta = candidate.changes.find((change) => change.stage === stage)?.delta;
    logit += delta ?? 0;
    return probabilityCell(
      at === stages.length - 1 ? candidate.final_logprob : logit - log_sum_exp,
      delta,
      remaining === 1,
    );
  });
  return [probabilityCell(candidate.raw_logprob), ...cells];
}

/** @param {string} name @param {number} [value] */
function heading(name, value) {
  const parts = name.split(/(?<=_)/).flatMap((part) => [part, element("wbr", {})]);
  return element(
    "th",
    { scope: "col" },
    ...parts,
    ...(value === undefined ? [] : [element("small", {}, `${rounded(value)}`)]),
  );
}

/** @param {Trace} trace @param {(candidate: Candidate) => unknown} onPick */
function candidateTable({ id, candidates, stages: all }, onPick) {
  // These two run without having been asked for, and get a column only if they did something.
  const isShown = ({ stage, value }) =>
    stage === "tokenizer" ? candidates.some((at) => at.removed_by === stage) : stage !== "temperature" || value !== 1;
  const stages = all.filter(isShown);
  const row = (/** @type {Candidate} */ candidate) => {
    const canPick = candidate.id !== id && !CONSTRAINTS.includes(candidate.removed_by);
    const name = canPick ? idleButton(tokenName(candidate), () => onPick(candidate)) : tokenName(candidate);
    const title = `id ${candidate.id}, raw rank ${count(candidate.raw_rank)}`;
    const cells = [element("th", { scope: "row", title }, name), ...stageCells(candidate, stages)];
    return element("tr", { className: candidate.id === id ? "chosen" : "" }, ...cells);
  };
  const left = stages.map(({ remaining }) => element("td", {}, count(remaining)));
  const headings = [heading("token"), heading("model"), ...stages.map(({ stage, value }) => heading(stage, value))];
  return element(
    "table",
    { id: "candidates" },
    element("thead", {}, element("tr", {}, ...headings)),
    element("tbody", {}, ...candidates.map(row)),
    element("tfoot", {}, element("tr", {}, element("th", { scope: "row", colSpan: 2 }, "tokens left"), ...left)),
  );
}

/** @param {Trace} trace */
function facts(trace) {
  const { adaptive, candidates } = trace;
  const score = (/** @type {Candidate} */ { final_logprob, noise }) => final_logprob + noise;
  const drawn = candidates.filter(({ noise }) => noise !== undefined).sort((a, b) => score(b) - score(a));
  const sums = drawn.slice(0, 3).map((candidate) => `${tokenName(candidate)} ${signed(score(candidate))}`);
  const entries = {
    "The draw":
      drawn.length > 1 && `The highest sum of logprob and seeded noise wins. Of these candidates: ${sums.join(", ")}`,
    Rules: trace.schedule_rules.map(({ rule, sets }) => `${rule} sets ${sets.join(", ")}`).join("; "),
    Adaptive:
      adaptive &&
      `In the zone ${adaptive.zone}, the temperature is ` +
        `(${rounded(adaptive.zone_temperature)} + ${adaptive.boost}) × ${adaptive.multiplier}`,
    Mirostat: trace.mirostat_mu !== undefined && `Keeps surprises of up to ${rounded(trace.mirostat_mu)} bits`,
    Token: `id ${trace.id}, at position ${trace.position}, in the phase ${trace.phase}`,
    Entropy: `${trace.entropy.toFixed(2)} nats`,
    "Skipped here": trace.stages_skipped.join(", "),
    Off: trace.stages_off.join(", "),
  };
  const shown = Object.entries(entries).filter(([, text]) => text);
  return element(
    "dl",
    {},
    ...shown.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, ...withUnbrokenTokens(text))]),
  );
}

export function clearInspector() {
  document.querySelector(".token[aria-current]")?.removeAttribute("aria-current");
  byId("inspector").classList.remove("open");
  byId("why").textContent = "";
  byId("details").replaceChildren(hint("Select a token to see why it won."));
}

/**
 * @param {HTMLElement} view The token in its answer.
 * @param {Trace} trace
 * @param {(candidate: Candidate) => unknown} onPick
 */
export function inspect(view, trace, onPick) {
  clearInspector();
  view.ariaCurrent = "true";
  byId("inspector").classList.add("open");
  if (trace.candidates) {
    byId("why").replaceChildren(...withUnbrokenTokens(whyItWon(trace)));
    byId("details").replaceChildren(
      element("div", { className: "scroller" }, candidateTable(trace, onPick)),
      hint("A cell has the probability after a stage, and the change of the logit. Pick a token to go on from it."),
      facts(trace),
    );
  } else {
    byId("details").replaceChildren(
      hint("The browser had no room to keep this token's trace. Replay the answer that made it."),
    );
  }
  byId("inspector").scrollTop = 0;
  view.scrollIntoView({ block: "nearest" });
}

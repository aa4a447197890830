// Puts a token's trace into words.

/** @typedef {import("./conversation.js").Trace} Trace */
/** @typedef {Record<string, any>} Candidate */

/** The stages that remove tokens before the penalties. */
export const CONSTRAINTS = [
  "tokenizer",
  "grammar",
  "allowed_token_ids",
  "banned_token_ids",
  "ban_eos_token",
  "tool_choice",
  "bad_words",
  "min_tokens",
  "thinking_token_budget",
  "min_thinking_tokens",
];

const STAGE_NAMES = {
  grammar: "the grammar",
  tokenizer: "the tokenizer",
  dry: "DRY",
  xtc: "XTC",
  mirostat: "Mirostat",
};
const ORDINAL_ENDINGS = { one: "st", two: "nd", few: "rd", other: "th" };
const ordinals = new Intl.PluralRules("en", { type: "ordinal" });

/** @param {number} value */
export const count = (value) => value.toLocaleString("en");
/** @param {number} rank */
const ordinal = (rank) => count(rank) + ORDINAL_ENDINGS[ordinals.select(rank)];
/** @param {string} stage */
const stageName = (stage) => STAGE_NAMES[stage] ?? stage;

/** It never rounds to 0% or 100%. @param {number} logprob */
export function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  if (value < 0.01) return "<0.01%";
  if (value > 99.9) return ">99.9%";
  return `${value > 99 ? value.toFixed(1) : Number(value.toPrecision(2))}%`;
}

/** A token in quotes, or its bytes if it is a part of a character. @param {Record<string, any>} token */
export function tokenName({ id, text, bytes }) {
  if (bytes) return `bytes ${bytes.map((/** @type {number} */ byte) => byte.toString(16).padStart(2, "0")).join(" ")}`;
  return text === "" ? `id ${id}` : JSON.stringify(text);
}

/** The sum of what penalties and the bias added to a logit. @param {Candidate} candidate @param {string} [only] */
function sumOfChanges({ changes }, only) {
  const counted = changes.filter(({ stage }) => (only ? stage === only : stage !== "temperature"));
  return counted.reduce((sum, { delta }) => sum + delta, 0);
}

/**
 * Says which penalty or bias did most to put `leader` above `former`.
 * @param {Candidate} leader
 * @param {Candidate} former
 * @param {string} name What the sentence calls `former`.
 */
function describePenalty(leader, former, name) {
  const gain = (/** @type {string} */ stage) => sumOfChanges(leader, stage) - sumOfChanges(former, stage);
  const stages = [...leader.changes, ...former.changes].map(({ stage }) => stage).filter((at) => at !== "temperature");
  const [stage] = stages.sort((a, b) => gain(b) - gain(a));
  const [raised, lowered] = [sumOfChanges(leader, stage), -sumOfChanges(former, stage)];
  const amount = Number(Math.max(raised, lowered).toPrecision(2));
  return raised > lowered
    ? `${stageName(stage)} raised ${tokenName(leader)} by ${amount}, past ${name}`
    : `${stageName(stage)} lowered ${name} by ${amount}`;
}

/**
 * Says how the model's favourite lost the top place before the choice: to a constraint, a penalty or a cut.
 * @param {Trace} trace
 * @param {string} [named] A stage that the sentence names anyway.
 */
function whyFavouriteLost({ candidates }, named) {
  const [favourite, leader] = [candidates[0], candidates.find(({ final_rank }) => final_rank === 1)];
  const allowed = candidates.find(({ removed_by }) => !CONSTRAINTS.includes(removed_by));
  const describe = (/** @type {Candidate} */ candidate) => {
    const name = `${tokenName(candidate)} (${percent(candidate.raw_logprob)})`;
    return candidate === favourite ? `the model's favourite ${name}` : name;
  };
  const removal = (/** @type {Candidate} */ candidate) =>
    candidate.removed_by !== named && `${stageName(candidate.removed_by)} removed ${describe(candidate)}`;
  const causes = [allowed !== favourite && removal(favourite)];
  if (allowed !== leader) {
    const gain = sumOfChanges(leader) - sumOfChanges(allowed);
    const wasCut = allowed.removed_by !== undefined && !["greedy", "temperature"].includes(allowed.removed_by);
    const isOvertaken = gain > 0 && gain >= allowed.raw_logit - leader.raw_logit;
    causes.push(wasCut && !isOvertaken ? removal(allowed) : describePenalty(leader, allowed, describe(allowed)));
  }
  return causes.filter(Boolean).join(", ");
}

/** Says why a position took its top token without a draw. @param {Trace} trace */
function greedyReason({ gate, schedule_rules, stages }) {
  if (gate) {
    const [top, threshold] = [percent(Math.log(gate.top_probability)), `${Number((100 * gate.threshold).toFixed(2))}%`];
    if (gate.name === "adaptive_sampling") {
      return `adaptive_sampling takes the top token when the model is sure (${top} reaches ${threshold})`;
    }
    const isChanged = stages.some(({ stage }) => !["tokenizer", "greedy"].includes(stage));
    const now = isChanged ? " after constraints and penalties" : "";
    return `greedy_threshold takes the top token when that is not likely enough (${top}${now} is below ${threshold})`;
  }
  if (stages.some(({ stage }) => stage === "temperature")) {
    return "the dynamic temperature fell to 0, which takes the top token";
  }
  const rule = schedule_rules.find(({ sets }) => sets.includes("temperature"))?.rule;
  return `temperature 0${rule ? `, set by ${rule},` : ""} takes the top token`;
}

/** One sentence that says why a token won. @param {Trace} trace */
export function whyItWon(trace) {
  const { stages, decided_by, raw_logprob, raw_rank, final_logprob, final_rank } = trace;
  const [name, { stage: lastStage, remaining }] = [tokenName(trace), stages.at(-1)];
  if (lastStage === "given") {
    const place = raw_rank === 1 ? "favourite" : `${ordinal(raw_rank)} choice`;
    return `${name} was picked for the model, whose ${place} it was (${percent(raw_logprob)}).`;
  }
  if (decided_by === "greedy" || decided_by === "gate") {
    const cause = whyFavouriteLost(trace);
    const standing = cause
      ? `${cause}, so ${name} came out on top`
      : `${name} was the model's favourite (${percent(raw_logprob)})`;
    return `${standing}, and ${greedyReason(trace)}.`;
  }
  const decisive = stages.find((run) => run.remaining === 1)?.stage;
  const cause = whyFavouriteLost(trace, decisive);
  const start = cause ? `${cause}, and then ${name}` : name;
  if (decisive) {
    return `${start} was the only token that ${stageName(decisive)} left; the model gave it ${percent(raw_logprob)}.`;
  }
  const place = final_rank === 1 ? "likeliest" : `${ordinal(final_rank)} likeliest`;
  const chance = `a chance of ${percent(final_logprob)} as the ${place} of ${count(remaining)} tokens`;
  return `${start} won a random draw, with ${chance}.`;
}

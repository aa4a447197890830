// The settings that the form offers, each with its line of help. The server validates their ranges.

/**
 * @typedef {object} Field
 * @property {string} name
 * @property {"number" | "switch" | "text"} kind
 * @property {string} help
 * @property {string} [label]
 * @property {string} [example]
 * @property {boolean} [isChatOnly]
 * @property {boolean} [isScheduled] Whether a rule of the schedule can set it.
 */

/** @type {(name: string, help: string) => Field} */
const number = (name, help) => ({ name, help, kind: "number" });
/** @type {typeof number} */
const scheduled = (name, help) => ({ ...number(name, help), isScheduled: true });
/** @type {typeof number} */
const toggle = (name, help) => ({ name, help, kind: "switch" });
/** @type {(name: string, label: string, example: string, help: string) => Field} */
const text = (name, label, example, help) => ({ name, label, example, help, kind: "text" });
/** @type {(field: Field) => Field} */
const chatOnly = (field) => ({ ...field, isChatOnly: true });

/** @type {Record<string, Field[]>} */
export const GROUPS = {
  Sampling: [
    number("seed", "The same seed gives the same answer."),
    number("max_tokens", "The answer ends after this many tokens."),
    scheduled("temperature", "Below 1 favours likely tokens, and above 1 evens them out. 0 takes the top token."),
    scheduled("top_k", "Keeps the k likeliest tokens."),
    scheduled("top_p", "Keeps the likeliest tokens until their probabilities add up to p."),
    scheduled("min_p", "Removes tokens with less than this share of the top probability."),
  ],
  "More truncation": [
    scheduled("top_n_sigma", "Keeps logits within this many standard deviations of the top one."),
    scheduled("typical_p", "Like top_p, but starts with the tokens that are about as surprising as is usual here."),
    scheduled("top_a", "Removes tokens below this times the square of the top probability."),
    scheduled("xtc_probability", "The chance of removing the most obvious tokens, for more variety."),
  ],
  Penalties: [
    scheduled("repetition_penalty", "Above 1, lowers every token that is in the prompt or the answer."),
    scheduled("presence_penalty", "Subtracted once from each token that is in the answer."),
    scheduled("frequency_penalty", "Subtracted for each time that a token is in the answer."),
    scheduled("dry_multiplier", "Lowers a token that would lengthen a repeated passage. Try 0.8."),
    scheduled("lz_penalty", "Lowers a token that would repeat 3 to 5 tokens of the answer."),
  ],
  "Schema, choices and bias": [
    text("schema", "JSON schema", '{"type": "array", "maxItems": 3}', "The answer must be JSON that fits this schema."),
    text("choices", "Choices", "yes\nno", "The answer must be one of these lines."),
    text(
      "bias",
      "Bias",
      '" cat": -5\n" dog": 2',
      "On each line, a token in quotes or its id, and what its logit gains.",
    ),
  ],
  "Gates and schedule": [
    toggle("greedy_first_token", "Takes the top token first, and samples the rest."),
    toggle("adaptive_sampling", "Takes the top token when the model is sure, and raises the temperature in loops."),
    number("greedy_threshold", "Takes the top token when its probability is below this, as the model is then unsure."),
  ],
  "System prompt, thinking and tools": [
    chatOnly(text("system", "System prompt", "Answer briefly.", "Instructions that come before the conversation.")),
    number("thinking_token_budget", "Ends a reasoning model's thinking after this many tokens."),
    chatOnly(
      text(
        "tools",
        "Tools",
        '[{"type": "function", "function": {"name": "roll_die"}}]',
        "Functions that the model may call.",
      ),
    ),
  ],
  "Other fields": [text("extra", "As a JSON object", '{"stop": ["."]}', "Any other field of the request.")],
};

export const FIELDS = Object.values(GROUPS).flat();

// The trace panel, which shows why the selected token was sampled.

import { textOf } from "./client.js";
import { byId, colourByProbability, element } from "./dom.js";

const DECISIONS = {
  sample: "A draw among the tokens that were left",
  greedy: "Greedy: the best token",
  gate: "The gate: the best token was likely enough",
  forced: "Forced: the constraints left one token",
};

/** @type {unknown} */
let shown;

/** @param {number} logprob */
export const percent = (logprob) => (logprob < Math.log(1e-4) ? "< 0.01%" : `${(100 * Math.exp(logprob)).toFixed(2)}%`);

/** @param {Record<string, string | number>} cells */
const table = (cells) =>
  element(
    "table",
    {},
    ...Object.entries(cells).map((row) => element("tr", {}, ...row.map((cell) => element("td", {}, `${cell}`)))),
  );

export function clearTrace() {
  shown = undefined;
  byId("trace").replaceChildren(element("p", { className: "hint" }, "Click a token to see why it was chosen."));
}

/** @param {import("./client.js").Token} token */
export async function showTrace(token) {
  const { id, raw_top, final_top, ...trace } = token.trace;
  shown = token;
  const ids = [...new Set([id, ...[...raw_top, ...final_top].map((candidate) => candidate.id)])];
  const names = new Map(await Promise.all(ids.map(async (id) => [id, JSON.stringify(await textOf(id))])));
  if (shown !== token) return;
  const row = (/** @type {{id: number, logprob: number}} */ candidate) => {
    const className = candidate.id === id ? "candidate chosen" : "candidate";
    const properties = { className, title: `id ${candidate.id}` };
    const cells = [names.get(candidate.id), percent(candidate.logprob)].map((cell) => element("td", {}, cell));
    return colourByProbability(element("tr", properties, ...cells), candidate.logprob);
  };
  byId("trace").replaceChildren(
    element("p", { className: "chosen-token" }, names.get(id)),
    element("p", { id: "decision" }, DECISIONS[trace.decided_by]),
    element("h3", {}, "Before: the model's best tokens"),
    element("table", { id: "before" }, ...raw_top.map(row)),
    element("h3", {}, "Tokens left after each stage"),
    Object.assign(table(trace.remaining), { id: "stages" }),
    element("h3", {}, "After: what was drawn from"),
    element("table", { id: "after" }, ...final_top.map(row)),
    element("h3", {}, "This token"),
    table({
      probability: percent(token.logprob),
      id,
      position: trace.position,
      phase: trace.phase,
      temperature: Number(trace.temperature.toFixed(4)),
      entropy: `${trace.entropy.toFixed(3)} nats`,
      bias: trace.bias,
    }),
  );
}

#!/usr/bin/env python3
"""Compare sconce's logprobs and routes with those of transformers in f32, on the start of Python's language reference.

pip install torch transformers
check_real_weights.py target/release/sconce ibm-granite/granite-3.1-1b-a400m-instruct [SERVER FLAGS]

The exit code is 1 if sconce's mean error exceeds that of transformers' own bf16. One model is in memory at a time.
"""

import argparse
import base64
import gc
import json
import urllib.request
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from reference_routing import record_router_logits
from server import serve
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TEXT = "\n".join(topics[name] for name in sorted(topics))


@dataclass
class Scores:
    logprobs: torch.Tensor
    """The logprob of each token but the first."""
    routes: torch.Tensor | None
    """The chosen experts, with the shape `[tokens, layers with experts, top k]`."""


@torch.no_grad()
def run_transformers(
    name: str, ids: list[int], dtype: torch.dtype, top_k: int
) -> tuple[Scores, dict[int, torch.Tensor]]:
    """Also returns the router's logits in each layer with experts."""
    gc.collect()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, experts_implementation="eager")
    tokens = torch.tensor(ids)
    with record_router_logits(model) as routers:
        logits = model(tokens[None], use_cache=False).logits[0, :-1].float()
    routes = torch.stack(list(routers.values()), 1).topk(top_k).indices if routers else None
    return Scores(logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0], routes), routers


def run_sconce(binary: str, flags: list[str], ids: list[int], top_k: int, layers: list[int]) -> Scores:
    gc.collect()
    with serve(binary, *flags, *(["--enable-return-routed-experts"] if layers else [])) as server:

        def post(route: str, body: dict[str, Any]) -> Any:
            with urllib.request.urlopen(server.url + route, json.dumps(body).encode()) as answer:
                return json.load(answer)

        choice = post("/v1/completions", {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0})["choices"][0]
        logprobs = torch.tensor(choice["logprobs"]["token_logprobs"][1:])
        if not layers:
            return Scores(logprobs, None)
        # The routes end before the last token, so one token of output gives those of the whole prompt.
        request = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}, "return_routed_experts": True}
        routes = np.frombuffer(base64.b64decode(post("/generate", request)["meta_info"]["routed_experts"]), "<i4")
        return Scores(logprobs, torch.tensor(routes).long().reshape(len(ids), -1, top_k)[:, layers])


def report(name: str, scores: Scores, exact: Scores, routers: dict[int, torch.Tensor]) -> float:
    """Prints how far `scores` are from the exact ones, and returns the mean error of the logprobs."""
    errors = (scores.logprobs - exact.logprobs).abs()
    print(f"{name}: mean logprob error {errors.mean():.5f}, largest {errors.max():.5f}")
    if scores.routes is not None and exact.routes is not None:
        differs = (scores.routes.sort().values != exact.routes.sort().values).any(-1)
        # A margin is how far the worst chosen expert's exact logit lies below that of the best one passed over.
        logits = torch.stack(list(routers.values()), 1)
        margins = logits.scatter(-1, scores.routes, -torch.inf).amax(-1) - logits.gather(-1, scores.routes).amin(-1)
        print(f"  other experts in {differs.sum()} of {differs.numel()} routes ({differs.float().mean():.2%})")
        if differs.any():
            # After a token has gone to another expert, its later routers see other inputs and not merely rounded ones.
            first = margins[differs & (differs.cumsum(1) == 1)]
            print(f"  their logit margins: median {margins[differs].median():.5f}, largest {margins.max():.5f}")
            print(f"  in the first layer where a token differs: largest {first.max():.5f}")
    return errors.mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary")
    parser.add_argument("checkpoint", help="a folder or a Hub id")
    parser.add_argument("--tokens", type=int, default=512, help="the length of the prompt")
    arguments, flags = parser.parse_known_args()
    name = arguments.checkpoint
    ids = AutoTokenizer.from_pretrained(name).encode(TEXT[: 16 * arguments.tokens])[: arguments.tokens]
    top_k = getattr(AutoConfig.from_pretrained(name).get_text_config(), "num_experts_per_tok", 0)
    exact, routers = run_transformers(name, ids, torch.float32, top_k)
    print(f"{name}, {len(ids)} tokens, perplexity {(-exact.logprobs.mean()).exp():.3f} in f32")
    theirs = report("transformers in bf16", run_transformers(name, ids, torch.bfloat16, top_k)[0], exact, routers)
    served = flags if "--model" in flags else ["--model", name, *flags]
    ours = report("sconce", run_sconce(arguments.binary, served, ids, top_k, list(routers)), exact, routers)
    raise SystemExit(0 if ours <= theirs else 1)


if __name__ == "__main__":
    main()

"""Records how transformers routes tokens to experts, and finds prompts whose routes are far from any tie."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

CANDIDATES = 32
# Experts whose logits are this far apart keep their order in any computation in f32.
MIN_ORDER_GAP = 0.005


@contextmanager
def record_router_logits(model: Any) -> Iterator[dict[int, torch.Tensor]]:
    """Yields a map from each layer with experts to its `[tokens, experts]` logits in the latest forward pass."""
    logits: dict[int, torch.Tensor] = {}
    hooks = []
    for name, module in model.named_modules():
        if type(module).__name__.endswith("TopKRouter"):
            layer = int(re.findall(r"layers\.(\d+)", name)[0])
            hooks.append(module.register_forward_hook(lambda _, __, out, at=layer: logits.update({at: out[0].float()})))
    try:
        yield logits
    finally:
        for hook in hooks:
            hook.remove()


def rank(logits: dict[int, torch.Tensor], top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the chosen experts, best first, and the gap from each one's logit to the next expert's.

    Both have the shape `[tokens, layers with experts, top_k]`. The last gap is the one to the best expert not chosen.
    """
    values, ids = torch.stack(list(logits.values()), 1).topk(top_k + 1)
    return ids[..., :-1], -values.diff()


def prompt_without_near_ties(model: Any, length: int) -> torch.Tensor:
    """Returns a random prompt. Each token is, of a few candidates, the one that its routers are most certain of.

    At a near tie, rounding can choose another expert. That moves the logprobs far more than rounding itself does, so a
    comparison of errors would only count which side had more such luck.
    """
    prompt, cache = [], None
    with record_router_logits(model) as logits:
        for _ in range(length):
            candidates = torch.randint(0, model.config.vocab_size, (CANDIDATES, 1))
            cache = model(candidates, past_key_values=cache, use_cache=True).past_key_values
            _, gaps = rank(logits, model.config.num_experts_per_tok)
            best = (gaps[..., -1].amin(1) * (gaps.amin((1, 2)) > MIN_ORDER_GAP)).argmax()
            cache.reorder_cache(best.repeat(CANDIDATES))
            prompt.append(candidates[best])
    return torch.cat(prompt)

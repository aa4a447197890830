"""What the tests of RL trainers share, and stand-ins for the parts of a trainer that need a cluster or a GPU."""

from itertools import pairwise
from types import SimpleNamespace

import torch
from conftest import MODEL
from transformers import AutoModelForCausalLM

TEMPERATURE = 0.7
# The model goes on counting for hundreds of tokens.
COUNTING = ", ".join(map(str, range(1, 20))) + ","


def load_model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@torch.no_grad()
def tempered_logits(model, tokens, count):
    """The rows from which the last `count` tokens were sampled."""
    return model(input_ids=torch.tensor([tokens[:-1]]), logits_to_keep=count).logits[0] / TEMPERATURE


def gaps(logits, tokens, logprobs):
    """The differences between the logprobs that the server gave these tokens and those of the logits."""
    expected = logits.log_softmax(-1).gather(1, torch.tensor(tokens)[:, None])[:, 0]
    return (expected - torch.tensor(logprobs)).abs()


class Actor:
    """Stands in for a Ray actor. It lives in this process, and `actor.method.remote()` returns the result itself."""

    def __init__(self, instance):
        self.instance = instance

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self.instance, name))


class ActorClass:
    """Stands in for `ray.remote`."""

    def __init__(self, cls):
        self.cls = cls

    def options(self, **_):
        return self

    def remote(self, *args, **kwargs):
        return Actor(self.cls(*args, **kwargs))


def flash_attn_varlen_func(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """Stands in for causal FlashAttention. A sequence's queries belong to the last of its keys."""
    outputs = []
    for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        q, k, v = (x[slice(*span)].transpose(0, 1) for x, span in [(query, queries), (key, keys), (value, keys)])
        mask = torch.ones(q.size(1), k.size(1), dtype=torch.bool).tril(k.size(1) - q.size(1))
        output = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)

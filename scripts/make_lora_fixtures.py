#!/usr/bin/env python3
"""Write the random adapters in tests/fixtures/lora, and what PEFT computes with them.

make_lora_fixtures.py [NAME ...]

Run make_pooling_fixtures.py first, since one adapter's base is a classifier.
"""

import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from make_fixtures import FIXTURES, VOCAB_SIZE, load, random_like, rounded, write_json
from make_pooling_fixtures import DTYPES, classify, emptied, load_classifier
from peft import LoraConfig, PeftModel, get_peft_model
from reference_routing import MIN_ORDER_GAP, prompt_without_near_ties, rank, record_router_logits

# Longer than gemma3's window and than one chunk of the gated delta rule.
PROMPT_LENGTH = 70
# The size of an adapter's output for inputs of size 1. That of a base layer is 1.3.
STRENGTH = 0.6
ALL_LINEAR = {"target_modules": "all-linear", "r": 8, "lora_alpha": 16}


@dataclass(frozen=True)
class Adapter:
    base: str
    config: dict[str, Any]
    dtype: torch.dtype = torch.bfloat16
    task: str = "CAUSAL_LM"

    def load_base(self, dtype: torch.dtype) -> Any:
        return (load_classifier if self.task == "SEQ_CLS" else load)(FIXTURES / self.base, dtype)


ADAPTERS = {
    "qwen3-all": Adapter("qwen3", ALL_LINEAR | {"lora_dropout": 0.1}),
    # The first key that matches wins, and the keys are not in alphabetical order. A key must match from a dot to the
    # end of the name, so `proj` and `self_attn` match nothing.
    "qwen3-patterns": Adapter(
        "qwen3",
        {
            "target_modules": "all-linear", "r": 6, "lora_alpha": 5, "use_rslora": True,
            "rank_pattern": {
                "proj": 7, r"layers\.1\.self_attn\.[qk]_proj": 20, "k_proj": 3,
                r"^model\.layers\.0\.mlp\.(gate|down)_proj": 1,
            },
            "alpha_pattern": {"proj": 90, "self_attn": 70, "v_proj|up_proj": 2, r"layers\.0\..*": 11, "o_proj": 1.5},
        },
        torch.float32,
    ),
    "qwen3-qv": Adapter(
        "qwen3",
        {"target_modules": ["q_proj", "v_proj", "up_proj"], "r": 4, "lora_alpha": 12, "layers_to_transform": [1]},
    ),
    "qwen3.5": Adapter("qwen3.5", ALL_LINEAR | {"r": 4}),
    "qwen3-moe": Adapter("qwen3-moe", {"target_modules": r".*\.self_attn\.[qkvo]_proj", "r": 8, "lora_alpha": 4}),
    "gemma3": Adapter("gemma3", ALL_LINEAR | {"r": 4}),
    "qwen2": Adapter("qwen2", ALL_LINEAR, torch.float16),
    "classifier": Adapter("classifier/three-labels", ALL_LINEAR | {"r": 4}, task="SEQ_CLS"),
}  # fmt: skip


def write_adapter(folder: Path, adapter: Adapter) -> None:
    config = LoraConfig(task_type=adapter.task, **adapter.config)
    model: Any = get_peft_model(adapter.load_base(adapter.dtype), config, autocast_adapter_dtype=False)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        layer, is_b, _ = name.partition(".lora_B.")
        if is_b:
            scale = model.get_submodule(layer).scaling["default"]
            values = STRENGTH / scale / math.sqrt(parameter.shape[1]) * torch.randn(parameter.shape)
        else:
            values = random_like(name, parameter.shape, False)
        parameter.copy_(values.bfloat16())
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    # PEFT writes this machine's path, and a set in an order that changes from run to run.
    saved = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": adapter.base}
    if isinstance(saved["target_modules"], list):
        saved["target_modules"].sort()
    write_json(folder / "adapter_config.json", saved)


def score(model: Any, prompt: torch.Tensor) -> tuple[torch.Tensor, dict[int, torch.Tensor]]:
    """Returns the logprob of each token after the first, and the routers' logits."""
    with record_router_logits(model) as routers:
        logits = model(prompt[None]).logits[0].float()
    return logits.log_softmax(-1)[torch.arange(len(prompt) - 1), prompt[1:]], routers


def expected_logprobs(adapter: Adapter, models: list[Any]) -> dict[str, Any]:
    top_k = getattr(models[0].config, "num_experts_per_tok", 0)
    prompt = prompt_without_near_ties(models[0], PROMPT_LENGTH) if top_k else torch.randint(VOCAB_SIZE, [PROMPT_LENGTH])
    (logprobs, routers), (bf16_logprobs, bf16_routers) = (score(model, prompt) for model in models)
    if top_k:
        (ids, gaps), (bf16_ids, _) = rank(routers, top_k), rank(bf16_routers, top_k)
        assert gaps.min() > MIN_ORDER_GAP / 2 and ids.sort().values.equal(bf16_ids.sort().values), "a near tie is left"
    errors = (logprobs - bf16_logprobs).abs()
    difference = (logprobs - score(adapter.load_base(torch.float32), prompt)[0]).abs().max()
    assert difference > 10 * errors.max(), "rounding would hide the adapter"
    return {
        "prompt": prompt.tolist(),
        "logprobs": rounded(logprobs),
        "bf16_error": errors.max().item(),
        "mean_bf16_error": errors.mean().item(),
        "base_difference": difference.item(),
    }


@torch.no_grad()
def main() -> None:
    for seed, (name, adapter) in enumerate(ADAPTERS.items()):
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        torch.manual_seed(seed)
        folder = emptied(FIXTURES / "lora" / name)
        write_adapter(folder, adapter)
        models = [PeftModel.from_pretrained(adapter.load_base(dtype), folder) for dtype in DTYPES]
        if adapter.task == "SEQ_CLS":
            expected = {"cases": classify(FIXTURES / adapter.base, models)}
        else:
            expected = expected_logprobs(adapter, models)
        write_json(folder / "expected.json", {"base": adapter.base} | expected)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Write the tiny random checkpoints in tests/fixtures, and what transformers computes from them.

Between them, the checkpoints have every supported family, storage type, file layout and rotary scaling.
"""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CORPUS = (
    "the cat sat on the mat and the dog ran to the cat\n\nuser assistant system yes no true false null "
    "a b c d e f count 1, 2, 3, 4, 5, 6, 7 name arguments"
)
# Wider than the tokenizer, as in real checkpoints, and no multiple of a tile.
VOCABULARY = 341
# Longer than one block of the tuned attention.
PROMPT_LENGTH = 300
WHOLE_ROWS = [0, 31, 32, 256, PROMPT_LENGTH - 1]


@dataclass(frozen=True)
class Fixture:
    config: dict[str, Any]
    dtype: torch.dtype
    is_sharded: bool = False
    stores_head: bool = True
    writes_bos: bool = False


CHECKPOINTS = {
    "qwen3": Fixture(
        {
            "model_type": "qwen3", "hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 4,
            "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": True, "eos_token_id": 0,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        },
        torch.bfloat16,
        stores_head=False,
    ),
    "qwen2": Fixture(
        {
            "model_type": "qwen2", "hidden_size": 70, "intermediate_size": 77, "num_attention_heads": 7,
            "num_key_value_heads": 1, "rope_theta": 5e4, "use_sliding_window": False, "sliding_window": 16,
        },
        torch.float16,
        is_sharded=True,
    ),
    "qwen2-yarn": Fixture(
        {
            "model_type": "qwen2", "hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 2,
            "num_key_value_heads": 2, "max_position_embeddings": 128, "rope_theta": 1e3,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        },
        torch.bfloat16,
    ),
    "llama": Fixture(
        {
            "model_type": "llama", "hidden_size": 48, "intermediate_size": 52, "num_attention_heads": 3,
            "num_key_value_heads": 1, "rms_norm_eps": 1e-2, "eos_token_id": [0, 1], "rope_theta": 1e4,
            "rope_scaling": {
                "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        },
        torch.float32,
        writes_bos=True,
    ),
    # It claims a tied head and stores another, which transformers then uses.
    "llama-biased": Fixture(
        {
            "model_type": "llama", "hidden_size": 36, "intermediate_size": 33, "num_attention_heads": 4,
            "num_key_value_heads": 2, "head_dim": 24, "attention_bias": True, "mlp_bias": True,
            "tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
        },
        torch.bfloat16,
    ),
}  # fmt: skip


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n")


def write_tokenizer(folder: Path, writes_bos: bool) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=326, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    if writes_bos:
        bos = SPECIAL_TOKENS[0]
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 0)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    write_json(folder / "tokenizer_config.json", names | ({"bos_token": "<|endoftext|>"} if writes_bos else {}))


def random_like(name: str, shape: torch.Size) -> torch.Tensor:
    """Large enough that a wrong rotation or a swapped head moves the logits."""
    if "norm" in name:
        return 1 + 0.3 * torch.randn(shape)
    if name.endswith("bias") or "embed" in name or "lm_head" in name:
        return 0.3 * torch.randn(shape)
    return 1.3 / math.sqrt(shape[1]) * torch.randn(shape)


def write_weights(folder: Path, fixture: Fixture) -> None:
    shapes = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).state_dict()
    names = [name for name in shapes if fixture.stores_head or name != "lm_head.weight"]
    tensors = {name: random_like(name, shapes[name].shape).to(fixture.dtype) for name in names}
    if not fixture.is_sharded:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    homes = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(names)}
    for shard in sorted(set(homes.values())):
        save_file({name: tensors[name] for name in names if homes[name] == shard}, folder / shard, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})


def write_expected(folder: Path) -> None:
    prompt = torch.randint(0, VOCABULARY, (PROMPT_LENGTH,))

    def run(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(prompt[None]).logits[0].float()
        return logits, logits.log_softmax(-1)[torch.arange(PROMPT_LENGTH - 1), prompt[1:]]

    def rounded(values: torch.Tensor) -> list[float]:
        return [round(value, 5) for value in values.tolist()]

    (logits, logprobs), (_, narrow_logprobs) = run(torch.float32), run(torch.bfloat16)
    expected = {
        "prompt": prompt.tolist(),
        "logprobs": rounded(logprobs),
        "mean_bf16_error": (logprobs - narrow_logprobs).abs().mean().item(),
        "logits": {position: rounded(logits[position]) for position in WHOLE_ROWS},
    }
    write_json(folder / "expected.json", expected)


@torch.no_grad()
def main() -> None:
    for seed, (name, fixture) in enumerate(CHECKPOINTS.items()):
        torch.manual_seed(seed)
        folder = FIXTURES / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        shared = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 4096}
        write_json(folder / "config.json", shared | fixture.config)
        write_tokenizer(folder, fixture.writes_bos)
        write_weights(folder, fixture)
        write_expected(folder)


if __name__ == "__main__":
    main()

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
from reference_mtp import draft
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
# Larger than the tokenizer's vocabulary, as in real checkpoints, and not a multiple of any tile size.
VOCAB_SIZE = 341
# Longer than one block of the tuned attention.
PROMPT_LENGTH = 300
DECODED_TOKENS = 64
MTP_DRAFTS = 3
LOGITS_POSITIONS = [0, 31, 32, 256, PROMPT_LENGTH - 1]


@dataclass(frozen=True)
class Fixture:
    config: dict[str, Any]
    dtype: torch.dtype
    is_sharded: bool = False
    stores_head: bool = True
    writes_bos: bool = False
    # The published layout of Qwen3.5, with a vision tower and an MTP head.
    is_multimodal: bool = False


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
    # This config ties the embeddings, but the checkpoint also stores a different head, which transformers then uses.
    "llama-biased": Fixture(
        {
            "model_type": "llama", "hidden_size": 36, "intermediate_size": 33, "num_attention_heads": 4,
            "num_key_value_heads": 2, "head_dim": 24, "attention_bias": True, "mlp_bias": True,
            "tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
        },
        torch.bfloat16,
    ),
    "qwen3.5": Fixture(
        {
            "model_type": "qwen3_5_text", "hidden_size": 40, "intermediate_size": 44, "num_attention_heads": 4,
            "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": True, "eos_token_id": 0,
            "num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"],
            "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32,
            "linear_value_head_dim": 16, "mtp_num_hidden_layers": 1,
            "rope_parameters": {
                "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2],
                "mrope_interleaved": True,
            },
        },
        torch.bfloat16,
        stores_head=False,
        is_multimodal=True,
    ),
    "qwen3.5-text": Fixture(
        {
            "model_type": "qwen3_5_text", "hidden_size": 36, "intermediate_size": 30, "num_attention_heads": 2,
            "num_key_value_heads": 1, "head_dim": 64, "num_hidden_layers": 3, "full_attention_interval": 2,
            "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16,
            "linear_value_head_dim": 32, "attention_bias": True, "rope_theta": 1e3,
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


def random_like(name: str, shape: torch.Size, is_qwen3_5: bool) -> torch.Tensor:
    """Random weights, large enough that a wrong RoPE or a swapped head changes the logits."""
    if "norm" in name:
        is_added_to_one = is_qwen3_5 and "linear_attn" not in name
        return (0 if is_added_to_one else 1) + 0.3 * torch.randn(shape)
    if name.endswith("A_log"):
        # The decay rates range from a memory of hundreds of tokens to one of a few.
        return torch.linspace(-5, -1, shape[0])
    if "conv1d" in name:
        return 0.6 * torch.randn(shape)
    if name.endswith("bias") or "embed" in name or "lm_head" in name:
        return 0.3 * torch.randn(shape)
    return 1.3 / math.sqrt(shape[1]) * torch.randn(shape)


def to_published_layout(folder: Path, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Convert the config and tensor names to Qwen3.5's published layout, and add an MTP head and a vision tensor."""
    text = json.loads((folder / "config.json").read_text())
    hidden = text["hidden_size"]
    outer = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "tie_word_embeddings": True}
    write_json(folder / "config.json", outer | {"text_config": text, "vision_config": {"depth": 1}})
    last = f"model.layers.{text['num_hidden_layers'] - 1}."
    shapes = {name.replace(last, "mtp.layers.0."): tensor.shape for name, tensor in tensors.items() if last in name}
    for name in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]:
        shapes[f"mtp.{name}.weight"] = torch.Size([hidden])
    shapes["mtp.fc.weight"] = torch.Size([hidden, 2 * hidden])
    shapes["model.visual.blocks.0.attn.proj.weight"] = torch.Size([8, 8])
    renamed = {name.replace("model.", "model.language_model."): tensor for name, tensor in tensors.items()}
    return renamed | {name: random_like(name, shape, True).bfloat16() for name, shape in shapes.items()}


def write_weights(folder: Path, fixture: Fixture) -> None:
    shapes = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).state_dict()
    names = [name for name in shapes if fixture.stores_head or name != "lm_head.weight"]
    is_qwen3_5 = fixture.config["model_type"] == "qwen3_5_text"
    tensors = {name: random_like(name, shapes[name].shape, is_qwen3_5).to(fixture.dtype) for name in names}
    if fixture.is_multimodal:
        tensors = to_published_layout(folder, tensors)
    if not fixture.is_sharded:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    weight_map = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(names)}
    for shard in sorted(set(weight_map.values())):
        save_file(
            {name: tensors[name] for name in names if weight_map[name] == shard}, folder / shard, {"format": "pt"}
        )
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


def decode(folder: Path, prompt: torch.Tensor) -> dict[str, Any]:
    """Decode greedily with transformers and its cache, using only the ids that the tokenizer has."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    known = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    output = model.generate(
        prompt[None],
        max_new_tokens=DECODED_TOKENS,
        eos_token_id=[],
        pad_token_id=VOCAB_SIZE,
        suppress_tokens=list(range(known, VOCAB_SIZE)),
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, len(prompt) :]
    logprobs = torch.cat(output.logits).log_softmax(-1)[torch.arange(DECODED_TOKENS), tokens]
    return {"tokens": tokens.tolist(), "logprobs": rounded(logprobs)}


def write_expected(folder: Path, fixture: Fixture) -> None:
    prompt = torch.randint(0, VOCAB_SIZE, (PROMPT_LENGTH,))

    def run(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(prompt[None]).logits[0].float()
        return logits, logits.log_softmax(-1)[torch.arange(PROMPT_LENGTH - 1), prompt[1:]]

    (logits, logprobs), (_, bf16_logprobs) = run(torch.float32), run(torch.bfloat16)
    expected: dict[str, Any] = {
        "prompt": prompt.tolist(),
        "logprobs": rounded(logprobs),
        "mean_bf16_error": (logprobs - bf16_logprobs).abs().mean().item(),
        "logits": {position: rounded(logits[position]) for position in LOGITS_POSITIONS},
    }
    if fixture.config["model_type"] == "qwen3_5_text":
        expected["decoded"] = decode(folder, prompt)
    if fixture.is_multimodal:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        hidden = model.model(prompt[None]).last_hidden_state[0]
        expected["mtp_logits"] = [rounded(row) for row in draft(folder, hidden, prompt, MTP_DRAFTS)]
    write_json(folder / "expected.json", expected)


@torch.no_grad()
def main() -> None:
    for seed, (name, fixture) in enumerate(CHECKPOINTS.items()):
        torch.manual_seed(seed)
        folder = FIXTURES / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        shared = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 2, "max_position_embeddings": 4096}
        write_json(folder / "config.json", shared | fixture.config)
        write_tokenizer(folder, fixture.writes_bos)
        write_weights(folder, fixture)
        write_expected(folder, fixture)


if __name__ == "__main__":
    main()

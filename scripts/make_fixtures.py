#!/usr/bin/env python3
"""Write the tiny random checkpoints in tests/fixtures, and what transformers computes from them.

make_fixtures.py [NAME ...]

Between them, the checkpoints have every supported family, storage type, file layout and rotary scaling.
"""

import json
import math
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from reference_mtp import draft
from reference_routing import MIN_ORDER_GAP, prompt_without_near_ties, rank, record_router_logits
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
    # The published layout of Qwen3.5 or Gemma 3, with a vision tower. Qwen3.5 also gets an MTP head.
    is_multimodal: bool = False
    # Changes to the config, by name. The same weights are run with each, and variants.json holds the results.
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)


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
    "qwen3-moe": Fixture(
        {
            "model_type": "qwen3_moe", "hidden_size": 40, "intermediate_size": 52, "num_attention_heads": 2,
            "num_key_value_heads": 1, "head_dim": 64, "num_hidden_layers": 3, "mlp_only_layers": [1],
            "decoder_sparse_step": 1, "num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 20,
            "norm_topk_prob": True, "rope_theta": 1e5,
        },
        torch.bfloat16,
        variants={
            "unnormalized": {"norm_topk_prob": False},
            "windowed": {"use_sliding_window": True, "sliding_window": 37},
        },
    ),
    "qwen3.5-moe": Fixture(
        {
            "model_type": "qwen3_5_moe_text", "hidden_size": 36, "num_attention_heads": 2, "num_key_value_heads": 1,
            "head_dim": 64, "eos_token_id": 0, "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32,
            "linear_value_head_dim": 16, "mtp_num_hidden_layers": 1, "num_experts": 7, "num_experts_per_tok": 3,
            "moe_intermediate_size": 18, "shared_expert_intermediate_size": 26,
            "rope_parameters": {
                "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2],
                "mrope_interleaved": True,
            },
        },
        torch.bfloat16,
        is_multimodal=True,
    ),
    # Its window is smaller than a page.
    "mixtral": Fixture(
        {
            "model_type": "mixtral", "hidden_size": 34, "intermediate_size": 23, "num_attention_heads": 2,
            "num_key_value_heads": 1, "head_dim": 64, "num_local_experts": 5, "num_experts_per_tok": 2,
            "sliding_window": 21, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        },
        torch.bfloat16,
        variants={"unwindowed": {"sliding_window": None}},
    ),
    # Granite's head size is always the hidden size divided by the heads.
    "granite": Fixture(
        {
            "model_type": "granite", "hidden_size": 48, "intermediate_size": 38, "num_attention_heads": 4,
            "num_key_value_heads": 2, "embedding_multiplier": 2.5, "residual_multiplier": 0.6,
            "attention_multiplier": 0.15, "logits_scaling": 1.6, "rope_theta": 1e4,
        },
        torch.bfloat16,
    ),
    "granite-moe": Fixture(
        {
            "model_type": "granitemoe", "hidden_size": 64, "intermediate_size": 10, "num_attention_heads": 1,
            "num_key_value_heads": 1, "num_local_experts": 9, "num_experts_per_tok": 4, "embedding_multiplier": 1.7,
            "residual_multiplier": 0.55, "attention_multiplier": 0.21, "logits_scaling": 2.3,
            "tie_word_embeddings": True, "rope_theta": 1.5e6,
        },
        torch.bfloat16,
        stores_head=False,
    ),
    "smollm3": Fixture(
        {
            "model_type": "smollm3", "hidden_size": 26, "intermediate_size": 30, "num_attention_heads": 2,
            "num_key_value_heads": 1, "head_dim": 64, "num_hidden_layers": 5, "no_rope_layers": [1, 1, 1, 0, 1],
            "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2, "rope_theta": 5e4,
        },
        torch.bfloat16,
        stores_head=False,
        variants={
            "interval": {"no_rope_layers": None, "no_rope_layer_interval": 2},
            "windowed": {"no_rope_layers": [0, 1, 1, 0, 1], "use_sliding_window": True, "sliding_window": 27},
        },
    ),
    "mistral": Fixture(
        {
            "model_type": "mistral", "hidden_size": 28, "intermediate_size": 46, "num_attention_heads": 4,
            "num_key_value_heads": 2, "head_dim": 64, "sliding_window": 45, "rope_theta": 1e4,
        },
        torch.bfloat16,
        variants={"unwindowed": {"sliding_window": None}},
    ),
    # Three windowed layers and two full ones do not divide into equal groups.
    "gemma3": Fixture(
        {
            "model_type": "gemma3_text", "hidden_size": 30, "intermediate_size": 42, "num_attention_heads": 2,
            "num_key_value_heads": 1, "head_dim": 64, "query_pre_attn_scalar": 28, "num_hidden_layers": 5,
            "sliding_window": 41,
            "layer_types": [f"{kind}_attention" for kind in ["sliding", "full", "sliding", "sliding", "full"]],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
                "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 2e4},
            },
        },
        torch.bfloat16,
        stores_head=False,
        variants={
            "pattern": {
                "layer_types": None, "sliding_window_pattern": 3, "rope_parameters": None, "rope_theta": 5e3,
                "rope_local_base_freq": 100.0,
            },
        },
    ),
    # Like the published configs, this one leaves out the layer types, both RoPE bases and the scale of the scores.
    "gemma3-multimodal": Fixture(
        {
            "model_type": "gemma3_text", "hidden_size": 22, "intermediate_size": 26, "num_attention_heads": 2,
            "num_key_value_heads": 1, "head_dim": 64, "num_hidden_layers": 7, "sliding_window": 19,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        torch.bfloat16,
        stores_head=False,
        is_multimodal=True,
        variants={"usual-scale": {"query_pre_attn_scalar": 64}},
    ),
    "qwen2-window": Fixture(
        {
            "model_type": "qwen2", "hidden_size": 24, "intermediate_size": 34, "num_attention_heads": 2,
            "num_key_value_heads": 1, "head_dim": 64, "num_hidden_layers": 3, "use_sliding_window": True,
            "sliding_window": 70, "max_window_layers": 1, "rope_theta": 1e4,
        },
        torch.bfloat16,
    ),
}  # fmt: skip
PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]
GEMMA_VISION: dict[str, Any] = {
    "model_type": "siglip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
    "num_attention_heads": 1, "image_size": 32, "patch_size": 2, "vision_use_head": False,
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


def random_like(name: str, shape: torch.Size, norms_add_one: bool) -> torch.Tensor:
    """Random weights, large enough that a wrong RoPE or a swapped head changes the logits."""
    if "norm" in name:
        is_added_to_one = norms_add_one and "linear_attn" not in name
        return (0 if is_added_to_one else 1) + 0.3 * torch.randn(shape)
    if name.endswith("A_log"):
        # The decay rates range from a memory of hundreds of tokens to one of a few.
        return torch.linspace(-5, -1, shape[0])
    if "conv1d" in name:
        return 0.6 * torch.randn(shape)
    if name.endswith("bias") or "embed" in name or "lm_head" in name:
        return 0.3 * torch.randn(shape)
    return 1.3 / math.sqrt(shape[-1]) * torch.randn(shape)


def split_experts(tensors: dict[str, torch.Tensor], names: list[str]) -> dict[str, torch.Tensor]:
    """Replace fused experts by a tensor for each. `names` are those of the gate, up and down projections."""
    split = {}
    for name, tensor in tensors.items():
        prefix, is_expert, kind = name.partition(".experts.")
        if not is_expert:
            split[name] = tensor
            continue
        parts = {names[2]: tensor} if kind == "down_proj" else dict(zip(names[:2], tensor.chunk(2, 1), strict=True))
        for part, experts in parts.items():
            split |= {f"{prefix}.experts.{at}.{part}.weight": expert.clone() for at, expert in enumerate(experts)}
    return split


def with_published_experts(model_type: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Store experts as the family's published checkpoints do, which is not how transformers holds them."""
    renames = {}
    if model_type == "qwen3_moe":
        tensors = split_experts(tensors, PROJECTIONS)
    elif model_type == "mixtral":
        tensors, renames = split_experts(tensors, ["w1", "w3", "w2"]), {".mlp.": ".block_sparse_moe."}
    elif model_type == "granitemoe":
        renames = {
            "router.weight": "router.layer.weight",
            "experts.gate_up_proj": "input_linear.weight",
            "experts.down_proj": "output_linear.weight",
        }
    for old, new in renames.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def to_published_gemma_layout(folder: Path, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Convert the config and tensor names to Gemma 3's multimodal layout, and add two of its vision tensors."""
    text = json.loads((folder / "config.json").read_text())
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "eos_token_id": [1, 2]}
    write_json(folder / "config.json", outer | {"text_config": text, "vision_config": GEMMA_VISION})
    vision = ["vision_tower.vision_model.post_layernorm.weight", "multi_modal_projector.mm_soft_emb_norm.weight"]
    renamed = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    return renamed | {name: torch.randn(GEMMA_VISION["hidden_size"]).bfloat16() for name in vision}


def to_published_layout(folder: Path, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Convert the config and tensor names to Qwen3.5's published layout, and add an MTP head and a vision tensor."""
    text = json.loads((folder / "config.json").read_text())
    hidden = text["hidden_size"]
    outer = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "tie_word_embeddings": True}
    if "num_experts" in text:
        outer = {"model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"]}
    write_json(folder / "config.json", outer | {"text_config": text, "vision_config": {"depth": 1}})
    last = f"model.layers.{text['num_hidden_layers'] - 1}."
    shapes = {name.replace(last, "mtp.layers.0."): tensor.shape for name, tensor in tensors.items() if last in name}
    for name in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]:
        shapes[f"mtp.{name}.weight"] = torch.Size([hidden])
    shapes["mtp.fc.weight"] = torch.Size([hidden, 2 * hidden])
    shapes["model.visual.blocks.0.attn.proj.weight"] = torch.Size([8, 8])
    renamed = {name.replace("model.", "model.language_model."): tensor for name, tensor in tensors.items()}
    added = {name: random_like(name, shape, True).bfloat16() for name, shape in shapes.items()}
    # The model's experts stay fused and those of the MTP head do not, since one checkpoint can hold both forms.
    return renamed | split_experts(added, PROJECTIONS)


def write_weights(folder: Path, fixture: Fixture) -> None:
    shapes = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).state_dict()
    names = [name for name in shapes if fixture.stores_head or name != "lm_head.weight"]
    model_type = fixture.config["model_type"]
    norms_add_one = model_type.startswith(("qwen3_5", "gemma3"))
    tensors = {name: random_like(name, shapes[name].shape, norms_add_one).to(fixture.dtype) for name in names}
    tensors = with_published_experts(model_type, tensors)
    if fixture.is_multimodal:
        tensors = (to_published_gemma_layout if model_type == "gemma3_text" else to_published_layout)(folder, tensors)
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
    model = load(folder)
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


def load(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    # The default implementation of experts needs widths that are multiples of 16 bytes.
    options = {"dtype": dtype, "experts_implementation": "eager", "output_loading_info": True}
    model, report = AutoModelForCausalLM.from_pretrained(folder, **options)
    # transformers would fill a tensor that we misnamed with random values.
    assert all("vision" in name or "multi_modal" in name for name in report["missing_keys"]), report
    return model


def choose_prompt(folder: Path) -> torch.Tensor:
    if "num_experts_per_tok" in (folder / "config.json").read_text():
        return prompt_without_near_ties(load(folder), PROMPT_LENGTH)
    return torch.randint(0, VOCAB_SIZE, (PROMPT_LENGTH,))


def score(folder: Path, prompt: torch.Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the prompt's logprobs with their error in bf16, and separately the logits and the routes."""

    def run(dtype: torch.dtype) -> tuple[Any, torch.Tensor, torch.Tensor, dict[int, torch.Tensor]]:
        model = load(folder, dtype)
        with record_router_logits(model) as routers:
            logits = model(prompt[None]).logits[0].float()
        return model.config, logits, logits.log_softmax(-1)[torch.arange(PROMPT_LENGTH - 1), prompt[1:]], routers

    (config, logits, logprobs, routers), (*_, bf16_logprobs, bf16_routers) = run(torch.float32), run(torch.bfloat16)
    scores = {
        "prompt": prompt.tolist(),
        "logprobs": rounded(logprobs),
        "mean_bf16_error": (logprobs - bf16_logprobs).abs().mean().item(),
    }
    details: dict[str, Any] = {"logits": {position: rounded(logits[position]) for position in LOGITS_POSITIONS}}
    if routers:
        (ids, gaps), (bf16_ids, _) = (rank(each, config.num_experts_per_tok) for each in (routers, bf16_routers))
        assert gaps.min() > MIN_ORDER_GAP / 2 and ids.sort().values.equal(bf16_ids.sort().values), "a near tie is left"
        # Routes are [tokens, layers, top k], with zeros for a dense layer. A margin is the smallest gap between the
        # logits of a token's top k + 1 experts in a layer. Only the order among the chosen experts is ever close.
        routes = torch.zeros(PROMPT_LENGTH, config.num_hidden_layers, ids.shape[-1], dtype=torch.long)
        margins = torch.full(routes.shape[:2], 1e3)
        routes[:, list(routers)], margins[:, list(routers)] = ids, gaps.amin(-1)
        details |= {"routes": routes.tolist(), "route_margins": [rounded(row) for row in margins]}
    return scores, details


def change_config(folder: Path, changes: dict[str, Any]) -> None:
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    write_json(folder / "config.json", config)


def score_variant(original: Path, changes: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as work:
        folder = shutil.copytree(original, Path(work) / "variant")
        change_config(folder, changes)
        return {"config": changes} | score(folder, choose_prompt(folder))[0]


def write_expected(folder: Path, fixture: Fixture) -> None:
    prompt = choose_prompt(folder)
    scores, details = score(folder, prompt)
    expected = scores | details
    if fixture.config["model_type"] == "qwen3_5_text":
        expected["decoded"] = decode(folder, prompt)
    if "mtp_num_hidden_layers" in fixture.config:
        hidden = load(folder).model(prompt[None]).last_hidden_state[0]
        expected["mtp_logits"] = [rounded(row) for row in draft(folder, hidden, prompt, MTP_DRAFTS)]
    write_json(folder / "expected.json", expected)
    if variants := {name: score_variant(folder, changes) for name, changes in fixture.variants.items()}:
        write_json(folder / "variants.json", variants)


@torch.no_grad()
def main() -> None:
    for seed, (name, fixture) in enumerate(CHECKPOINTS.items()):
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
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

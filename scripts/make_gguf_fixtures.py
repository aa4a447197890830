#!/usr/bin/env python3
"""Write tests/fixtures/gguf with llama.cpp's converter and quantiser, and the values to expect from those files.

pip install torch transformers sentencepiece llama-cpp-python
make_gguf_fixtures.py LLAMA_CPP_SOURCE_FOLDER
"""

import ctypes
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

# The converter needs the gguf package that lies beside it.
sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]

import gguf
import llama_cpp
import numpy as np
import sentencepiece
import torch
from conversion.base import TextModel
from make_fixtures import (
    CHECKPOINTS,
    CORPUS,
    FIXTURES,
    VOCAB_SIZE,
    Fixture,
    choose_prompt,
    load,
    rounded,
    write_json,
    write_tokenizer,
    write_weights,
)
from reference_mtp import draft
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

OUTPUT = FIXTURES / "gguf"
Type = gguf.GGMLQuantizationType
QUANTIZED_TYPES = [
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4",
]  # fmt: skip
CLASSES = {
    "granite": "GraniteForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
}
CONVERTER_FLAGS = {
    "qwen3": ["--outtype", "bf16"],
    "qwen2": ["--outtype", "f16", "--split-max-tensors", "12"],
    "qwen2-yarn": ["--outtype", "bf16"],
    "llama": ["--outtype", "f32"],
    "qwen3.5": ["--outtype", "bf16"],
    "qwen3.5-moe": ["--outtype", "bf16"],
    "mixtral": ["--outtype", "bf16"],
    "granite": ["--outtype", "bf16"],
    "granite-moe": ["--outtype", "bf16"],
    "smollm3": ["--outtype", "bf16"],
}
# These checkpoints are converted with a SentencePiece tokenizer: its class in transformers, and how it is trained.
SENTENCE_PIECE: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral": ("LlamaTokenizer", {}),
    "gemma3-multimodal": (
        "GemmaTokenizer",
        {
            "add_dummy_prefix": False, "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>",
            "bos_piece": "<bos>", "user_defined_symbols": ["<mask>", "\n", "\n\n"],
        },
    ),
}  # fmt: skip
TEXTS = ["the cat sat on the mat", "  two spaces\nand a line", "naïve 猫 🙂 1234", "catcatcat that the mat", "a"]

# A model whose hidden size is a multiple of the K-quants' block size. Its fused matrices mix types, and every supported
# type occurs.
MIXED = Fixture(
    {
        "model_type": "llama", "vocab_size": VOCAB_SIZE, "num_hidden_layers": 2, "max_position_embeddings": 4096,
        "hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
        "rope_theta": 1e4,
    },
    torch.bfloat16,
)  # fmt: skip
MIXED_TYPES = {
    "token_embd": "Q4_K", "output": "Q6_K",
    "blk.0.attn_q": "Q5_K", "blk.0.attn_k": "Q3_K", "blk.0.attn_v": "Q8_0", "blk.0.attn_output": "Q5_0",
    "blk.0.ffn_gate": "IQ4_XS", "blk.0.ffn_up": "Q2_K", "blk.0.ffn_down": "Q4_1",
    "blk.1.attn_q": "Q4_0", "blk.1.attn_k": "Q4_0", "blk.1.attn_v": "F16", "blk.1.attn_output": "IQ4_NL",
    "blk.1.ffn_gate": "MXFP4", "blk.1.ffn_up": "MXFP4", "blk.1.ffn_down": "Q5_1",
}  # fmt: skip
# The converter reorders this model's value heads, which permutes the columns of a quantised matrix.
RECURRENT = Fixture(
    CHECKPOINTS["qwen3.5"].config | {
        "vocab_size": VOCAB_SIZE, "max_position_embeddings": 4096, "hidden_size": 64, "intermediate_size": 32,
        "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 6,
        "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    },
    torch.bfloat16,
    stores_head=False,
    is_multimodal=True,
)  # fmt: skip
# The converter takes no dense layers in a Qwen3-MoE, so this stands in for that checkpoint. The types of the experts'
# projections differ, as they do in published files.
EXPERTS = Fixture(
    CHECKPOINTS["qwen3-moe"].config | {
        "vocab_size": VOCAB_SIZE, "max_position_embeddings": 4096, "hidden_size": 256, "num_hidden_layers": 2,
        "mlp_only_layers": [], "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
    },
    torch.bfloat16,
)  # fmt: skip
EXPERTS_TYPES = {
    "token_embd": "Q2_K", "output": "Q3_K",
    **{f"blk.{layer}.attn_{part}": "Q4_0" for layer in range(2) for part in ["q", "k", "v", "output"]},
    "blk.0.ffn_gate_exps": "Q4_K", "blk.0.ffn_up_exps": "Q4_K", "blk.0.ffn_down_exps": "Q8_0",
    "blk.1.ffn_gate_exps": "IQ4_XS", "blk.1.ffn_up_exps": "Q6_K", "blk.1.ffn_down_exps": "Q5_0",
}  # fmt: skip


def convert(checkpoint: Path, output: Path, flags: list[str]) -> None:
    """Run the converter on a copy of the checkpoint that has the config keys that it requires."""
    with tempfile.TemporaryDirectory() as work:
        folder = shutil.copytree(checkpoint, Path(work) / "tiny")
        config = json.loads((folder / "config.json").read_text())
        defaults = {"architectures": [CLASSES.get(config["model_type"])], "rms_norm_eps": 1e-6}
        if "text_config" in config:
            config["text_config"] = {"rms_norm_eps": 1e-6} | config["text_config"]
        write_json(folder / "config.json", defaults | config)
        sys.argv = ["convert", str(folder), "--outfile", str(output), *flags]
        runpy.run_path(f"{sys.path[0]}/convert_hf_to_gguf.py", run_name="__main__")


def quantize(values: np.ndarray, kind: Any) -> np.ndarray:
    """Call ggml's quantiser, since the gguf package has none for the K and IQ types."""
    ggml = ctypes.CDLL(str(Path(llama_cpp.__file__).parent / "lib" / "libggml-base.so"))
    values = np.ascontiguousarray(values, np.float32)
    blocks = np.zeros(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    pointers, sizes = (
        [ctypes.c_void_p(array.ctypes.data) for array in (values, blocks)],
        (0, values.size // values.shape[-1], values.shape[-1]),
    )
    ggml.ggml_quantize_chunk(int(kind), *pointers, *map(ctypes.c_int64, sizes), None)
    return blocks


def write_and_close(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def requantize(source: Path, output: Path, types: dict[str, str]) -> None:
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(output, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    for tensor in reader.tensors:
        kind = Type[types.get(tensor.name.removesuffix(".weight"), "F32")]
        data = tensor.data if kind == Type.F32 else quantize(tensor.data, kind)
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    write_and_close(writer)


def write_expected(name: str, fixture: Fixture, types: dict[str, str] | None) -> None:
    """Quantise a new checkpoint, and have transformers run the weights that the gguf package decodes from the file.

    To undo the converter's permutations, it is run again on matrices whose values are their own indices.
    """
    with tempfile.TemporaryDirectory() as work:
        folder, wide, output = Path(work) / name, Path(work) / "wide.gguf", OUTPUT / f"{name}.gguf"
        folder.mkdir()
        write_json(folder / "config.json", fixture.config)
        write_tokenizer(folder, writes_bos=False)
        write_weights(folder, fixture)
        convert(folder, wide, ["--outtype", "f32"])
        is_matrix = {
            tensor.name: len(tensor.shape) >= 2 and "conv1d" not in tensor.name
            for tensor in gguf.GGUFReader(wide).tensors
        }
        requantize(wide, output, types or {key.removesuffix(".weight"): "Q5_0" for key in is_matrix if is_matrix[key]})

        tensors = {key: tensor.float() for key, tensor in load_file(folder / "model.safetensors").items()}
        matrices = [key for key, tensor in tensors.items() if tensor.dim() == 2]
        sizes = [tensors[key].numel() for key in matrices]

        def save(values: torch.Tensor) -> None:
            parts = {
                key: part.reshape(tensors[key].shape).clone()
                for key, part in zip(matrices, torch.split(values, sizes), strict=True)
            }
            save_file(tensors | parts, folder / "model.safetensors", {"format": "pt"})

        save(torch.arange(sum(sizes), dtype=torch.float32))
        convert(folder, wide, ["--outtype", "f32"])
        decoded = np.zeros(sum(sizes), np.float32)
        for indices, tensor in zip(gguf.GGUFReader(wide).tensors, gguf.GGUFReader(output).tensors, strict=True):
            if is_matrix[tensor.name]:
                decoded[indices.data.astype(int)] = gguf.dequantize(tensor.data, tensor.tensor_type)
        save(torch.from_numpy(decoded))

        prompt = choose_prompt(folder)
        logits = load(folder)(prompt[None]).logits[0]
        logprobs = logits.log_softmax(-1)[torch.arange(len(prompt) - 1), prompt[1:]]
        expected = {"prompt": prompt.tolist(), "logprobs": rounded(logprobs)}
        if fixture.is_multimodal:
            hidden = load(folder).model(prompt[None]).last_hidden_state[0]
            expected["mtp_logits"] = [rounded(row) for row in draft(folder, hidden, prompt, 3)]
        write_json(OUTPUT / f"{name}.json", expected)


def write_blocks() -> None:
    """Write random blocks of each type with their decoded values. They cover codes that no quantiser writes."""
    writer, random = gguf.GGUFWriter(OUTPUT / "blocks.gguf", "none"), np.random.default_rng(0)
    for kind in (Type[name] for name in QUANTIZED_TYPES):
        while True:
            blocks = random.integers(0, 256, gguf.quant_shape_to_byte_shape((2, 512), kind), np.uint8)
            with np.errstate(all="ignore"):
                values = gguf.dequantize(blocks, kind)
            if np.isfinite(values).all():
                break
        writer.add_tensor(kind.name, blocks, raw_dtype=kind)
        writer.add_tensor(f"{kind.name}.values", values)
    write_and_close(writer)


def train_sentence_piece(folder: Path, options: dict[str, Any]) -> None:
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.split("\n\n")), model_prefix=folder / "tokenizer", model_type="bpe",
        vocab_size=330, byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
        minloglevel=2, **options,
    )  # fmt: skip


def write_sentence_piece() -> None:
    """A tiny Llama with a SentencePiece tokenizer, and the ids that SentencePiece itself gives."""
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work)
        config = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
        write_json(folder / "config.json", MIXED.config | config | {"vocab_size": 330})
        write_weights(folder, MIXED)
        train_sentence_piece(folder, {})
        convert(folder, OUTPUT / "sentencepiece.gguf", ["--outtype", "f16"])
        tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
        write_json(OUTPUT / "sentencepiece.json", {text: tokenizer.encode(text, add_bos=True) for text in TEXTS})


def convert_with_sentence_piece(name: str, tokenizer_class: str, options: dict[str, Any]) -> None:
    """Convert a checkpoint with a new SentencePiece tokenizer, and write the ids that transformers gives."""
    with tempfile.TemporaryDirectory() as work:
        folder = shutil.copytree(FIXTURES / name, Path(work) / name, ignore=shutil.ignore_patterns("tokenizer*"))
        train_sentence_piece(folder, options)
        write_json(folder / "tokenizer_config.json", {"tokenizer_class": tokenizer_class, "add_bos_token": True})
        if "bos_id" in options:
            # The converter finds the ids of such special tokens only in tokenizer.json.
            AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        convert(folder, OUTPUT / f"{name}.gguf", ["--outtype", "bf16"])
        tokenizer = AutoTokenizer.from_pretrained(folder)
        write_json(OUTPUT / f"{name}.json", {text: tokenizer.encode(text) for text in [*TEXTS, "the  cat\n\n\nsat "]})


@torch.no_grad()
def main() -> None:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    OUTPUT.mkdir()
    torch.manual_seed(0)
    # The converter recognises a pre-tokenizer only by the hash of a published vocabulary, so name ours directly.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for name, flags in CONVERTER_FLAGS.items():
        convert(FIXTURES / name, OUTPUT / f"{name}.gguf", flags)
    write_expected("mixed", MIXED, MIXED_TYPES)
    write_expected("recurrent", RECURRENT, None)
    write_blocks()
    write_sentence_piece()
    for name, (tokenizer_class, options) in SENTENCE_PIECE.items():
        convert_with_sentence_piece(name, tokenizer_class, options)
    torch.manual_seed(1)
    write_expected("experts", EXPERTS, EXPERTS_TYPES)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Write the tiny checkpoints in tests/fixtures/quantized, or those that the arguments name.

Each format's own tooling writes the checkpoint and dequantises it. expected.json holds a projection of each
dequantised weight, and the logprobs that transformers computes in f32 from those weights.

It runs on a CPU with torch 2.16.0, transformers 5.27.1, autoawq 0.2.9, gptqmodel 7.7.0, llmcompressor 0.15.0,
compressed-tensors 0.20.1, auto-round 0.16.1, mlx-lm 0.32.2 and mlx[cpu] 0.32.5. llmcompressor asks for an older torch
and transformers than these, so install it with --no-deps.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from make_fixtures import FIXTURES, VOCAB_SIZE, random_like, rounded, to_published_layout, write_json, write_tokenizer
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

Tensors = dict[str, torch.Tensor]
Settings = dict[str, Any]

PROMPT_LENGTH = 64
SHARED = {
    "vocab_size": VOCAB_SIZE, "num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "tie_word_embeddings": True,
    "max_position_embeddings": 4096, "eos_token_id": 0, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
}  # fmt: skip
QWEN2 = SHARED | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "dtype": "float16"}
QWEN3 = SHARED | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "dtype": "bfloat16"}
QWEN3_5 = SHARED | {
    "model_type": "qwen3_5_text", "dtype": "bfloat16", "num_hidden_layers": 2, "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}  # fmt: skip


def calibration() -> torch.Tensor:
    return torch.randint(0, VOCAB_SIZE, (16, 128))


def write_awq(base: Path, out: Path, settings: Settings) -> None:
    from awq import AutoAWQForCausalLM

    model = AutoAWQForCausalLM.from_pretrained(str(base), device_map="cpu")
    model.quantize(AutoTokenizer.from_pretrained(base), settings, calib_data=calibration().tolist())
    model.save_quantized(str(out))


def dequantize_awq(module: Tensors, config: Settings) -> torch.Tensor:
    from awq.utils.packing_utils import dequantize_gemm

    scales = module["scales"].float()
    return torch.as_tensor(
        dequantize_gemm(module["qweight"], module["qzeros"], scales, config["bits"], config["group_size"]).T
    )


def write_gptq(base: Path, out: Path, settings: Settings) -> None:
    # Pack without compiling an extension. The default of one worker on a small machine is too few for the loader.
    os.environ.update(GPTQMODEL_DISABLE_PACK_EXT="1", GPTQMODEL_CPU_WORKERS="2")
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(base), config)
    rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in calibration().tolist()]
    model.quantize(rows, backend=BACKEND.TORCH)
    model.save(str(out))


def dequantize_gptq(module: Tensors, config: Settings) -> torch.Tensor:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    settings = {key: config[key] for key in ["bits", "group_size", "sym", "desc_act"]}
    layer = TorchLinear(in_features=len(module["g_idx"]), out_features=module["scales"].shape[1], **settings)
    layer.qweight, layer.qzeros, layer.g_idx = module["qweight"], module["qzeros"].clone(), module["g_idx"]
    layer.scales = module["scales"].float()
    convert_gptq_v1_to_v2_format_module(layer, config["bits"], torch.int32)
    return torch.as_tensor(layer.dequantize_weight().T)


def write_compressed(base: Path, out: Path, settings: Settings) -> None:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = AutoModelForCausalLM.from_pretrained(base)
    recipe = QuantizationModifier(**({"targets": "Linear", "ignore": ["lm_head"]} | settings))
    if settings.get("scheme") == "FP8":
        # The activations' scales are static, so they need calibration.
        rows: Any = [{"input_ids": row[None]} for row in calibration()]
        oneshot(model=model, recipe=recipe, dataset=torch.utils.data.DataLoader(rows, batch_size=None))
    else:
        oneshot(model=model, recipe=recipe)
    model.save_pretrained(out, save_compressed=True)


def dequantize_compressed(module: Tensors, config: Settings) -> torch.Tensor:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    [group] = config["config_groups"].values()
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    widened = module | {"weight_scale": module["weight_scale"].float()}
    return torch.as_tensor(compressor.decompress(widened, QuantizationScheme(**group))["weight"])


def write_fp8(base: Path, out: Path, settings: Settings) -> None:
    """Use AutoRound, because transformers' own quantiser needs a GPU and skips weights with a partial block."""
    from auto_round import AutoRound

    rounder = AutoRound(str(base), iters=0, disable_opt_rtn=True, **settings)
    model, _ = rounder.quantize()
    # On a CPU without bf16 the model is now in f32, and the cast in saving would make a copy of the tied head.
    model.get_input_embeddings().bfloat16()
    rounder.save_quantized(str(out), format="fp8")


def dequantize_fp8(module: Tensors, config: Settings) -> torch.Tensor:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    widened = module | {"weight_scale_inv": module["weight_scale_inv"].float()}
    return torch.as_tensor(Fp8Dequantize(None).convert(widened)["weight"])


def write_mlx(base: Path, out: Path, settings: Settings) -> None:
    from mlx_lm import convert

    convert(str(base), str(out), quantize=True, **settings)


def dequantize_mlx(module: Tensors, config: Settings) -> torch.Tensor:
    import mlx.core as mx

    arrays = [
        mx.array(tensor.numpy()) for tensor in [module["weight"], module["scales"].float(), module["biases"].float()]
    ]
    return torch.tensor(mx.dequantize(*arrays, **config).tolist())


def undo_mlx_qwen3_5(tensors: Tensors) -> Tensors:
    """Restore transformers' tensor names, its zero-centred norm weights and its order of convolution axes."""
    restored = {}
    for name, tensor in tensors.items():
        if "norm" in name and "linear_attn" not in name:
            tensor = tensor.float() - 1
        restored[name.removeprefix("language_model.")] = tensor.transpose(1, 2) if "conv1d" in name else tensor
    return restored


@dataclass(frozen=True)
class Format:
    package: str
    write: Callable[[Path, Path, Settings], None]
    dequantize: Callable[[Tensors, Settings], torch.Tensor]
    # The tensor that marks a module as quantised.
    scale: str


@dataclass(frozen=True)
class Fixture:
    format: Format
    settings: Settings
    config: Settings = field(default_factory=QWEN3.copy)
    # A row without negative weights has a zero point of 0, which underflows when GPTQ stores it minus 1.
    has_positive_row: bool = False


AWQ = Format("autoawq", write_awq, dequantize_awq, "scales")
GPTQ = Format("gptqmodel", write_gptq, dequantize_gptq, "scales")
COMPRESSED = Format("llmcompressor", write_compressed, dequantize_compressed, "weight_scale")
FP8 = Format("auto-round", write_fp8, dequantize_fp8, "weight_scale_inv")
MLX = Format("mlx-lm", write_mlx, dequantize_mlx, "scales")

ASYMMETRIC = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}
CHECKPOINTS = {
    "awq": Fixture(AWQ, {"version": "GEMM", "w_bit": 4, "q_group_size": 64, "zero_point": True}, QWEN2),
    "gptq": Fixture(GPTQ, {"bits": 4, "group_size": 128, "sym": True, "desc_act": False}, QWEN2),
    "gptq-desc-act": Fixture(
        GPTQ, {"bits": 4, "group_size": 32, "sym": False, "desc_act": True}, has_positive_row=True
    ),
    "gptq-int8": Fixture(GPTQ, {"bits": 8, "group_size": -1, "sym": True, "desc_act": False, "act_group_aware": False}),
    "ct-w4": Fixture(COMPRESSED, {"scheme": "W4A16", "ignore": ["lm_head", "re:.*o_proj"]}),
    "ct-w4-asymmetric": Fixture(
        COMPRESSED, {"config_groups": {"group_0": {"targets": ["Linear"], "weights": ASYMMETRIC}}}
    ),
    "ct-w8": Fixture(COMPRESSED, {"scheme": "W8A16"}),
    "ct-int8": Fixture(COMPRESSED, {"scheme": "W8A8"}),
    "ct-fp8": Fixture(COMPRESSED, {"scheme": "FP8_DYNAMIC"}),
    "ct-fp8-tensor": Fixture(COMPRESSED, {"scheme": "FP8"}),
    "fp8-block": Fixture(FP8, {"scheme": "FP8_BLOCK"}),
    "mlx-4bit": Fixture(MLX, {"q_bits": 4}),
    "mlx-8bit": Fixture(MLX, {"q_bits": 8}),
    "mlx-qwen3.5": Fixture(MLX, {"q_bits": 4}, QWEN3_5),
}


def write_base(base: Path, fixture: Fixture) -> tuple[Any, Tensors]:
    """Write the unquantised checkpoint. Return an f32 model of its shape, and its weights by transformers' names."""
    base.mkdir()
    write_json(base / "config.json", fixture.config)
    write_tokenizer(base, writes_bos=False)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base), dtype=torch.float32).eval()
    dtype, is_qwen3_5 = getattr(torch, fixture.config["dtype"]), fixture.config == QWEN3_5
    tensors = {name: random_like(name, value.shape, is_qwen3_5).to(dtype) for name, value in model.named_parameters()}
    if fixture.has_positive_row:
        tensors["model.layers.0.mlp.down_proj.weight"][3].abs_()
    save_file(
        to_published_layout(base, tensors) if is_qwen3_5 else tensors, base / "model.safetensors", {"format": "pt"}
    )
    return model, tensors


def write_expected(folder: Path, fixture: Fixture, model: Any, originals: Tensors) -> None:
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    tensors = load_file(folder / "model.safetensors")
    if fixture.config == QWEN3_5:
        tensors = undo_mlx_qwen3_5(tensors)
    projections = {}
    for name, parameter in model.named_parameters():
        prefix = name.removesuffix("weight")
        module = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        if fixture.format.scale not in module:
            parameter.copy_(tensors[name])
            continue
        weight, original = fixture.format.dequantize(module, config), originals[name].float()
        error = (weight - original).norm() / original.norm()
        print(f"{folder.name}: {name} is {error:.1%} from the original")
        assert weight.dtype == torch.float32 and error < 0.2
        parameter.copy_(weight)
        probe = torch.arange(1, weight.shape[1] + 1, dtype=torch.float64).sin()
        projections[name] = [float(f"{value:.7g}") for value in (weight.double() @ probe).tolist()]
    prompt = torch.randint(0, VOCAB_SIZE, (PROMPT_LENGTH,))
    logprobs = model(prompt[None]).logits[0].log_softmax(-1)[torch.arange(PROMPT_LENGTH - 1), prompt[1:]]
    expected = {
        "written_by": f"{fixture.format.package} {version(fixture.format.package)}",
        "prompt": prompt.tolist(),
        "logprobs": rounded(logprobs),
        "projections": projections,
    }
    write_json(folder / "expected.json", expected)


@torch.no_grad()
def main() -> None:
    for name in sys.argv[1:] or CHECKPOINTS:
        fixture, folder = CHECKPOINTS[name], FIXTURES / "quantized" / name
        torch.manual_seed(zlib.crc32(name.encode()))
        # The tools leave logs in the working directory, and record the paths that they are given.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            model, originals = write_base(Path("base"), fixture)
            fixture.format.write(Path("base"), Path("out"), fixture.settings)
            [weights] = Path("out").rglob("model.safetensors")
            folder.mkdir(parents=True, exist_ok=True)
            for file in [weights, weights.with_name("config.json")]:
                shutil.copyfile(file, folder / file.name)
        torch.manual_seed(zlib.crc32(name.encode()))
        write_expected(folder, fixture, model, originals)


if __name__ == "__main__":
    main()

"""Times label scores, embeddings and LoRA adapters, each in turns with the plain work that it is compared with.

python scripts/measure_tasks.py MODEL_FOLDER [--binary PATH] [--rounds N] [--only TASK] [FLAGS OF THE SERVER]
"""

import argparse
import json
import random
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from server import serve

ADAPTERS, RANK, STREAMS = 8, 16, 16
WORDS = "the of and to in is that it was for on are as with they at be this from have or by one had not but"


def write_adapter(folder: Path, config: dict[str, Any]) -> None:
    """Saves an adapter with random weights on all linear layers of a dense model, in f32 as PEFT does."""
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_size = config.get("head_dim", hidden // heads)
    query, kv = heads * head_size, config["num_key_value_heads"] * head_size
    shapes = {
        "self_attn.q_proj": (query, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, query),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            module = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(RANK, inputs) / inputs**0.5
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, RANK) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))


def post(url: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        return json.load(response)


def ids(count: int) -> list[int]:
    return [random.randrange(1000, 30000) for _ in range(count)]


def prefill(url: str, tokens: int) -> int:
    post(f"{url}/v1/completions", {"prompt": ids(tokens), "max_tokens": 1})
    return tokens


def score_labels(url: str) -> int:
    """Counts only the prompt's tokens, so that the ratio of the rates is the inverse of that of the times."""
    post(f"{url}/v1/score", {"prompt": ids(1000), "labels": [ids(3) for _ in range(20)]})
    return 1000


def embed(url: str) -> int:
    texts = [" ".join(random.choices(WORDS.split(), k=random.randint(8, 24))) for _ in range(256)]
    return int(post(f"{url}/v1/embeddings", {"input": texts})["usage"]["prompt_tokens"])


def generate(url: str, models: list[str], prompt_tokens: int) -> int:
    def stream(index: int) -> None:
        body = {"model": models[index % len(models)], "prompt": ids(prompt_tokens), "max_tokens": 64}
        post(f"{url}/v1/completions", body | {"ignore_eos": True, "temperature": 0.7, "top_k": 20, "top_p": 0.95})

    with ThreadPoolExecutor(STREAMS) as clients:
        list(clients.map(stream, range(STREAMS)))
    return STREAMS * 64


def compare(name: str, rounds: int, plain: Callable[[], int], task: Callable[[], int]) -> None:
    def rate(work: Callable[[], int]) -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    pairs = [(rate(plain), rate(task)) for _ in range(rounds)]
    plain_rate, task_rate = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    ratios = sorted(own / other for other, own in pairs)
    spread = f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
    print(
        f"{name}: {task_rate:.1f} tokens/s against {plain_rate:.1f}, ratio {statistics.median(ratios):.3f} ({spread})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--binary", default="target/release/sconce")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="labels, embeddings or adapters")
    arguments, flags = parser.parse_known_args()
    config = json.loads((arguments.model / "config.json").read_text())
    names = [f"adapter{index}" for index in range(ADAPTERS)]
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            write_adapter(Path(folder) / name, config)
        flags += ["--model", str(arguments.model), "--served-model-name", "base", "--pooling", "last"]
        with serve(
            arguments.binary, *flags, "--lora-modules", *(f"{name}={folder}/{name}" for name in names)
        ) as server:
            url = server.url
            prefill(url, 512)
            comparisons: dict[str, tuple[Callable[[], int], Callable[[], int]]] = {
                "labels": (lambda: prefill(url, 1000), lambda: score_labels(url)),
                "embeddings": (lambda: prefill(url, 512), lambda: embed(url)),
                "adapters, batch": (lambda: generate(url, ["base"], 64), lambda: generate(url, names, 64)),
                "adapters, decoding": (lambda: generate(url, ["base"], 1), lambda: generate(url, names, 1)),
            }
            for name, (plain, task) in comparisons.items():
                if name.startswith(arguments.only):
                    compare(name, arguments.rounds, plain, task)


if __name__ == "__main__":
    main()

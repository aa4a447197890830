"""Copies a test checkpoint with a longer context and, if wanted, a real model's vocabulary size."""

import json
import shutil
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
EMBEDDING = "model.embed_tokens.weight"
RERANK = """
[rerank]
frame = "<|im_start|>user\\n{query}\\n{document}<|im_end|>"
yes_token = "a"
no_token = "b"
"""


def write(family: str, folder: Path, context: int, vocabulary: int | None = None) -> list[str]:
    """Write the copy, and return flags that serve it with chat and rerank. `vocabulary` needs tied embeddings."""
    shutil.copytree(FIXTURES / family, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": context}
    if vocabulary:
        config["vocab_size"] = vocabulary
        add_tokens(folder / "tokenizer.json", vocabulary)
        repeat_embedding(folder / "model.safetensors", vocabulary)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "sconce.toml").write_text(RERANK)
    template = FIXTURES / "templates/json_calls.jinja"
    return ["--model", str(folder), "--config", str(folder / "sconce.toml"), "--chat-template", str(template)]


def add_tokens(path: Path, vocabulary: int) -> None:
    tokenizer = json.loads(path.read_text())
    tokens = tokenizer["model"]["vocab"]
    tokens |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    for name in ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]:
        tokens[name] = len(tokens)
    for number in range(len(tokens), vocabulary):
        tokens["".join(chr(ord("a") + number // 26**place % 26) for place in range(5))] = number
    path.write_text(json.dumps(tokenizer))


def repeat_embedding(path: Path, rows: int) -> None:
    stored = path.read_bytes()
    start = 8 + int.from_bytes(stored[:8], "little")
    header, data = json.loads(stored[8:start]), bytearray()
    header.pop("__metadata__", None)
    for name, tensor in header.items():
        values = stored[start:][slice(*tensor["data_offsets"])]
        if name == EMBEDDING:
            known = tensor["shape"][0]
            values = (values * (rows // known + 1))[: len(values) // known * rows]
            tensor["shape"][0] = rows
        tensor["data_offsets"] = [len(data), len(data) + len(values)]
        data += values
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)

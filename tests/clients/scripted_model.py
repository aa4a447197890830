"""A model that recites two turns: thinking and a tool call, and after the call's result an answer."""

import json
import shutil

import numpy as np
from conftest import TEMPLATE, TINY_MODEL
from safetensors.numpy import save_file
from tokenizers import Tokenizer

WIDTH = 16
CALL = ['\n{"name": "exec_command", "arguments": {"', "cmd", '": "cat note.txt"}}\n']
PARAMETERS = {"type": "object", "properties": {"cmd": {"type": "string"}}}
FIRST_TURN = ["<think>", "I need the note.", "</think>", "<tool_call>", *CALL, "</tool_call>", "<|im_end|>"]
# The template ends with `~` after a result, which is all that a bigram model can tell the turns apart by.
SECOND_TURN = ["~", "I have read it.", "<|im_end|>"]


def write_model(folder):
    """Each token of the script has a dimension of its own, which the head maps to the next. The layer adds nothing."""
    folder.mkdir()
    tokenizer = Tokenizer.from_file(str(TINY_MODEL / "tokenizer.json"))
    tokenizer.add_tokens([piece for piece in FIRST_TURN + SECOND_TURN if tokenizer.token_to_id(piece) is None])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(TINY_MODEL / "tokenizer_config.json", folder)
    ending = '{% if messages[-1].role == "tool" %}~{% endif %}'
    (folder / "chat_template.jinja").write_text(TEMPLATE.read_text() + ending)

    size, index = tokenizer.get_vocab_size(), tokenizer.token_to_id
    embedding, head = np.zeros((2, size, WIDTH), np.float32)
    embedding[:, 0], head[index(FIRST_TURN[0]), 0] = 1, 10
    pairs = [(turn[at], turn[at + 1]) for turn in (FIRST_TURN, SECOND_TURN) for at in range(len(turn) - 1)]
    for dimension, (piece, follower) in enumerate(pairs, 1):
        embedding[index(piece)], head[index(follower), dimension] = np.eye(WIDTH)[dimension], 10
    tensors = {"model.embed_tokens": embedding, "lm_head": head}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}"] = np.ones(WIDTH, np.float32)
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj"] = np.zeros((WIDTH, WIDTH), np.float32)
    save_file({f"{name}.weight": tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    # Codex's prompt has some 30,000 of these short tokens, and a sliding window makes them quick.
    config = {"model_type": "mistral", "sliding_window": 32, "max_position_embeddings": 65536, "vocab_size": size}
    config |= dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], WIDTH)
    config |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    (folder / "config.json").write_text(json.dumps(config))
    return folder

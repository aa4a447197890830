"""Qwen3.5's multi-token prediction head in plain PyTorch, since transformers ignores its weights."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file


class MtpHead:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())["text_config"]
        self.weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
        self.embedding = self.weights["model.language_model.embed_tokens.weight"]
        self.lm_head = self.weights.get("lm_head.weight", self.embedding)

    def norm(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        scale = torch.rsqrt(rows.square().mean(-1, keepdim=True) + 1e-6)
        return rows * scale * (1 + self.weights[f"mtp.{name}.weight"])

    def linear(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        return rows @ self.weights[f"mtp.{name}.weight"].T

    def rotate(self, heads: torch.Tensor) -> torch.Tensor:
        rope = self.config["rope_parameters"]
        pairs = int(heads.shape[-1] * rope["partial_rotary_factor"]) // 2
        angles = torch.arange(len(heads))[:, None, None] * rope["rope_theta"] ** (-torch.arange(pairs) / pairs)
        rotated = torch.complex(heads[..., :pairs], heads[..., pairs : 2 * pairs]) * torch.exp(1j * angles)
        return torch.cat([rotated.real, rotated.imag, heads[..., 2 * pairs :]], -1)

    def attend(self, rows: torch.Tensor) -> torch.Tensor:
        name, size = "layers.0.self_attn", self.config["head_dim"]
        queries, gates = self.linear(f"{name}.q_proj", rows).view(len(rows), -1, 2, size).unbind(2)
        keys, values = (self.linear(f"{name}.{part}_proj", rows).view(len(rows), -1, size) for part in "kv")
        queries, keys = (
            self.rotate(self.norm(f"{name}.q_norm", queries)),
            self.rotate(self.norm(f"{name}.k_norm", keys)),
        )
        mixed = torch.nn.functional.scaled_dot_product_attention(
            queries.transpose(0, 1), keys.transpose(0, 1), values.transpose(0, 1), is_causal=True, enable_gqa=True
        )
        return self.linear(f"{name}.o_proj", (mixed.transpose(0, 1) * gates.sigmoid()).flatten(1))

    def mlp(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        gate, up = (self.linear(f"{name}.{part}_proj", rows) for part in ["gate", "up"])
        return self.linear(f"{name}.down_proj", torch.nn.functional.silu(gate) * up)

    def experts(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        logits, ids = self.linear(f"{name}.gate", rows).topk(self.config["num_experts_per_tok"])
        outputs = torch.stack([self.mlp(f"{name}.experts.{at}", rows) for at in range(self.config["num_experts"])], 1)
        routed = (outputs.take_along_dim(ids[..., None], 1) * logits.softmax(-1)[..., None]).sum(1)
        shared = self.mlp(f"{name}.shared_expert", rows)
        return routed + self.linear(f"{name}.shared_expert_gate", rows).sigmoid() * shared

    def forward(self, hidden: torch.Tensor, next_tokens: torch.Tensor) -> torch.Tensor:
        embedded = self.norm("pre_fc_norm_embedding", self.embedding[next_tokens])
        rows = self.linear("fc", torch.cat([embedded, self.norm("pre_fc_norm_hidden", hidden)], -1))
        rows = rows + self.attend(self.norm("layers.0.input_layernorm", rows))
        normed = self.norm("layers.0.post_attention_layernorm", rows)
        feed_forward = self.experts if "num_experts" in self.config else self.mlp
        return self.norm("norm", rows + feed_forward("layers.0.mlp", normed))


def draft(folder: Path, hidden: torch.Tensor, tokens: torch.Tensor, count: int) -> list[torch.Tensor]:
    """The logits of `count` greedy drafts after `tokens`, whose final hidden states are `hidden`."""
    head, rows = MtpHead(folder), []
    hidden, tokens = hidden[:-1], tokens[1:]
    for _ in range(count):
        output = head.forward(hidden, tokens)[-1:]
        rows.append(head.lm_head @ output[0])
        hidden, tokens = torch.cat([hidden, output]), torch.cat([tokens, rows[-1].argmax()[None]])
    return rows

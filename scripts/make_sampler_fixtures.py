"""Writes tests/fixtures/samplers.json: the candidates that llama.cpp's samplers leave on random rows.

Usage: python scripts/make_sampler_fixtures.py PATH/TO/libllama.so

Where transformers has the sampler too, the script checks that it leaves the same ones.
"""

import ctypes
import json
import math
import random
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import TypicalLogitsWarper

WIDTH = 1500
OUTPUT = Path(__file__).resolve().parents[1] / "tests/fixtures/samplers.json"
Float, Size, Seed = ctypes.c_float, ctypes.c_size_t, ctypes.c_uint32


class Token(ctypes.Structure):
    _fields_ = [("id", ctypes.c_int32), ("logit", Float), ("p", Float)]


class Tokens(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.POINTER(Token)),
        ("size", Size),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    ]


def make_row(seed: int, spread: int) -> list[float]:
    """Logits from a linear congruential generator, which the test repeats. All are exact in f32."""
    row = []
    for _ in range(WIDTH):
        total = 0
        for _ in range(3):
            seed = (seed * 1664525 + 1013904223) % 2**32
            total += seed >> 14
        row.append(spread * total / 2**18)
    return row


class Chain:
    """llama.cpp's samplers for a request's fields, in the order that those ask for."""

    def __init__(self, library: ctypes.CDLL, fields: dict[str, Any]) -> None:
        self.library = library
        values = [fields["temperature"], fields.get("dynatemp_range", 0), fields.get("dynatemp_exponent", 1)]
        temperature = [self.sampler("temp_ext", *map(Float, values))]
        cuts = [
            self.sampler("top_k", ctypes.c_int32(fields.get("top_k", 0))),
            self.sampler("typical", Float(fields.get("typical_p", 1)), Size(0)),
            self.sampler("top_p", Float(fields.get("top_p", 1)), Size(0)),
            self.sampler("min_p", Float(fields.get("min_p", 0)), Size(0)),
            self.sampler(
                "xtc", Float(fields.get("xtc_probability", 0)), Float(fields.get("xtc_threshold", 0)), Size(0), Seed(1)
            ),
        ]
        if "mirostat" in fields:
            cuts = [self.sampler("mirostat_v2", Seed(1), Float(fields["mirostat_tau"]), Float(fields["mirostat_eta"]))]
        self.samplers = cuts + temperature if fields.get("temperature_last") else temperature + cuts

    def sampler(self, name: str, *arguments: object) -> ctypes.c_void_p:
        function = getattr(self.library, f"llama_sampler_init_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def apply(self, row: list[float]) -> tuple[dict[int, float], int | None]:
        """Returns the probability of each token that is left, and the token that Mirostat has drawn."""
        tokens = Tokens((Token * WIDTH)(*(Token(id, logit, 0) for id, logit in enumerate(row))), WIDTH, -1, False)
        for sampler in self.samplers:
            self.library.llama_sampler_apply(sampler, ctypes.byref(tokens))
        logits = {token.id: token.logit for token in tokens.data[: tokens.size] if token.logit > -math.inf}
        best = max(logits.values())
        total = sum(math.exp(logit - best) for logit in logits.values())
        drawn = tokens.data[tokens.selected].id if tokens.selected >= 0 else None
        return {id: math.exp(logit - best) / total for id, logit in logits.items()}, drawn


def make_case(library: ctypes.CDLL, fields: dict[str, Any], generator: random.Random) -> dict[str, Any]:
    chain, spread, positions = Chain(library, fields), generator.choice([2, 7, 20]), []
    for _ in range(12 if "mirostat" in fields else 1):
        seed = generator.getrandbits(32)
        row = make_row(seed, spread)
        kept, drawn = chain.apply(row)
        if fields.keys() == {"temperature", "typical_p"}:
            scores = torch.tensor([row], dtype=torch.float64) / fields["temperature"]
            theirs = TypicalLogitsWarper(fields["typical_p"])(None, scores)[0].isfinite().nonzero().flatten()
            assert set(theirs.tolist()) == kept.keys(), fields
        position = {"seed": seed, "count": len(kept), "id_sum": sum(kept), "top": round(max(kept.values()), 6)}
        positions.append(position | ({} if drawn is None else {"drawn": drawn}))
    return {"fields": fields, "spread": spread, "positions": positions}


def main() -> None:
    library, generator = ctypes.CDLL(sys.argv[1]), random.Random(1)
    stages: list[dict[str, list[Any]]] = [
        {"typical_p": [0.2, 0.6, 0.95]},
        {"xtc_probability": [1], "xtc_threshold": [0.003, 0.02, 0.1]},
        {"dynatemp_range": [0.3, 1.5], "dynatemp_exponent": [0.5, 1, 2]},
        {"temperature_last": [True]},
        {"top_k": [5, 40, 1200]},
        {"top_p": [0.5, 0.9]},
        {"min_p": [0.01, 0.2]},
    ]
    mirostat: dict[str, list[Any]] = {"mirostat": [2], "mirostat_tau": [1, 3, 5], "mirostat_eta": [0.1, 0.5]}
    chosen = [[stage] for stage in [*stages[:3], mirostat] for _ in range(12)]
    chosen += [[stage for stage in stages if generator.random() < 0.5] for _ in range(150)]
    cases = []
    for some in chosen:
        options = [("temperature", [0.6, 1.0, 1.4]), *(option for stage in some for option in stage.items())]
        cases.append(make_case(library, {name: generator.choice(values) for name, values in options}, generator))
    OUTPUT.write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Print the perplexity of GGUF files in sconce and in llama.cpp, on the start of Python's language reference.

pip install llama-cpp-python
measure_perplexity.py target/release/sconce FILE.gguf ...
"""

import json
import math
import sys
import urllib.request
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

from llama_cpp import Llama
from server import serve

PROMPTS, PROMPT_TOKENS = 2, 512
TEXT = "\n".join(topics[name] for name in sorted(topics))[: 8 * PROMPTS * PROMPT_TOKENS]


def post(url: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as answer:
        return json.load(answer)


def split_into_prompts(ids: list[int]) -> list[list[int]]:
    return [ids[start : start + PROMPT_TOKENS] for start in range(0, PROMPTS * PROMPT_TOKENS, PROMPT_TOKENS)]


def logprobs_in_sconce(binary: str, *flags: str) -> list[float]:
    with serve(binary, *flags) as server:
        prompts = split_into_prompts(post(f"{server.url}/tokenize", {"prompt": TEXT})["tokens"])
        answer = post(f"{server.url}/v1/completions", {"prompt": prompts, "echo": True, "logprobs": 0, "max_tokens": 0})
    return [logprob for choice in answer["choices"] for logprob in choice["logprobs"]["token_logprobs"][1:]]


def logprobs_in_llama_cpp(path: str) -> list[float]:
    model, logprobs = Llama(path, n_ctx=PROMPT_TOKENS, logits_all=True, verbose=False), []
    for prompt in split_into_prompts(model.tokenize(TEXT.encode())):
        model.reset()
        model.eval(prompt)
        rows = model.logits_to_logprobs(model.scores[: len(prompt) - 1])
        logprobs += [float(row[token]) for row, token in zip(rows, prompt[1:], strict=True)]
    return logprobs


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-fmean(logprobs))


def main(binary: str, paths: list[str]) -> None:
    for path in paths:
        ours, theirs = perplexity(logprobs_in_sconce(binary, "--model", path)), perplexity(logprobs_in_llama_cpp(path))
        print(f"{path}: sconce {ours:.3f}, llama.cpp {theirs:.3f}, {ours / theirs - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])

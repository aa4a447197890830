#!/usr/bin/env python3
"""Check that the default limits allow realistic large requests: a rerank, RL rollouts and an agent's prompt."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import tiny_checkpoint
from server import Server, serve

WORDS = ["the", "cat", "sat", "on", "a", "mat", "with", "7", "🦜", "friends."]


def post(server: Server, route: str, body: dict[str, Any]) -> Any:
    with urlopen(server.url + route, json.dumps(body).encode()) as response:
        return json.load(response)


def text(words: int) -> str:
    return " ".join(random.choices(WORDS, k=words))


def rerank(server: Server) -> None:
    results = post(server, "/v1/rerank", {"query": text(20), "documents": [text(200) for _ in range(4096)]})["results"]
    assert sorted(result["index"] for result in results) == list(range(4096))


def rollouts(server: Server) -> None:
    prompts = [random.choices(range(3, 300), k=100) for _ in range(1024)]
    params = {"max_new_tokens": 4096, "ignore_eos": True}
    answers = post(server, "/generate", {"input_ids": prompts, "sampling_params": params, "return_logprob": True})
    assert [len(answer["meta_info"]["output_token_logprobs"]) for answer in answers] == [4096] * 1024


def agent(server: Server) -> None:
    properties = {f"argument_{at}": {"type": "string", "description": text(8)} for at in range(5)}
    functions = [
        {"name": f"tool_{at}", "description": text(30), "parameters": {"properties": properties}} for at in range(100)
    ]
    request: dict[str, Any] = {"tools": [{"type": "function", "function": function} for function in functions]}
    request["messages"] = [{"role": "user", "content": text(20)}]
    while post(server, "/tokenize", request)["count"] < 100_000:
        request["messages"] += [{"role": role, "content": text(200)} for role in ["assistant", "user"]]
    # A random model that began to think would never stop.
    request |= {"tool_choice": "required", "max_tokens": 200, "thinking_token_budget": 0}
    answer = post(server, "/v1/chat/completions", request)
    assert answer["usage"]["prompt_tokens"] >= 100_000 and answer["choices"][0]["message"]["tool_calls"]


def main() -> None:
    workloads = {run.__name__: run for run in [rerank, agent, rollouts]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/sconce")
    parser.add_argument("--only", nargs="+", choices=workloads, default=list(workloads))
    options = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        flags = tiny_checkpoint.write("llama", Path(folder), 131_072)
        for name in options.only:
            with serve(options.binary, *flags) as server:
                start = time.monotonic()
                workloads[name](server)
                print(
                    f"{name}: passed in {time.monotonic() - start:.0f} s, with {server.peak_mib()} MiB resident at most"
                )


if __name__ == "__main__":
    main()

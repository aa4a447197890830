#!/usr/bin/env python3
"""Time speculation against a server without it. Runs alternate between the servers, so noise affects all alike.

measure_speculation.py tasks           each drafter on copying, on prose and on 16 streams
measure_speculation.py plot FILE.svg   the speed-up against forced acceptance
"""

import argparse
import json
import random
import statistics
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import server
from matplotlib.figure import Figure

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFTERS = {"ngram": {"method": "ngram"}, "draft_model": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}}
CODE = """def summarise(readings):
    total = 0.0
    lowest = highest = readings[0].level
    for reading in readings:
        total += reading.level
        if reading.level < lowest:
            lowest = reading.level
        if reading.level > highest:
            highest = reading.level
    mean = total / len(readings)
    flooded = [reading.day for reading in readings if reading.level > 2 * mean]
    print(f"{len(flooded)} of {len(readings)} days were far above the mean")
    return {"mean": mean, "lowest": lowest, "highest": highest, "flooded": flooded}
"""
EDIT = f"Rename the variable `total` to `level_sum` in this function, and print all of it.\n\n```python\n{CODE}```"
PROSE = "Write a long story about a lighthouse keeper who finds a message in a bottle."
ROUNDS = 5


@contextmanager
def serve(binary: str, config: dict[str, Any] | None) -> Iterator[str]:
    flags = ["--speculative-config", json.dumps(config)] if config else []
    with server.serve(binary, "--model", MODEL, *flags) as running:
        yield running.url


def stream(url: str, body: dict[str, Any]) -> list[float]:
    """Stream a request, and return the arrival time of each token."""
    request = urllib.request.Request(url, json.dumps(body | {"stream": True, "return_token_ids": True}).encode())
    with urllib.request.urlopen(request) as lines:
        chunks = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
        return [time.perf_counter() for chunk in chunks if chunk["choices"][0]["token_ids"]]


def one_stream(text: str, temperature: float, max_tokens: int) -> Callable[[str, int], float]:
    """Return a function that measures one stream's decode rate in tokens per second."""

    def rate(url: str, seed: int) -> float:
        body = {"messages": [{"role": "user", "content": text}], "temperature": temperature, "max_tokens": max_tokens}
        times = stream(f"{url}/v1/chat/completions", body | {"seed": seed, "top_p": 0.9})
        return (len(times) - 1) / (times[-1] - times[0])

    return rate


def sixteen_streams(url: str, seed: int) -> float:
    """The total tokens per second of 16 streams, each with 64 random prompt tokens and 64 output tokens."""
    ids = random.Random(seed).choices(range(1000, 30000), k=16 * 64)
    body = {"max_tokens": 64, "ignore_eos": True, "temperature": 0.7, "top_k": 20, "top_p": 0.95, "seed": seed}
    start = time.perf_counter()
    with ThreadPoolExecutor(16) as pool:
        streams = pool.map(lambda at: stream(f"{url}/v1/completions", body | {"prompt": ids[at::16]}), range(16))
        return sum(map(len, streams)) / (time.perf_counter() - start)


def speed_ups(rate: Callable[[str, int], float], plain: str, others: list[str], rounds: int) -> list[float]:
    table = [[rate(url, seed) for url in [plain, *others]] for seed in range(rounds)]
    return [statistics.median(row[1 + index] / row[0] for row in table) for index in range(len(others))]


def tasks(binary: str, plain: str) -> None:
    workloads = {
        "copy and edit": one_stream(EDIT, 0, 160),
        "prose, greedy": one_stream(PROSE, 0, 160),
        "prose at 0.8": one_stream(PROSE, 0.8, 160),
        "16 streams": sixteen_streams,
    }
    with ExitStack() as stack:
        urls = [stack.enter_context(serve(binary, config)) for config in DRAFTERS.values()]
        for name, rate in workloads.items():
            ratios = zip(DRAFTERS, speed_ups(rate, plain, urls, ROUNDS), strict=True)
            print(f"{name:14}", "  ".join(f"{drafter} {ratio:.2f}" for drafter, ratio in ratios), flush=True)


def plot(binary: str, plain: str, path: Path) -> None:
    figure, rates = Figure(figsize=(6, 3.8), layout="constrained"), [0, 0.25, 0.5, 0.75, 1]
    axes = figure.subplots()
    for drafts in [1, 3, 7, 15]:
        config = {"method": "ngram", "num_speculative_tokens": drafts, "rejection_sample_method": "synthetic"}
        with ExitStack() as stack:
            urls = [stack.enter_context(serve(binary, config | {"synthetic_acceptance_rate": p})) for p in rates]
            axes.plot(rates, speed_ups(one_stream(PROSE, 0, 65), plain, urls, 3), "o-", label=f"k = {drafts}")
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="Forced share of accepted drafts", ylabel="Speed-up of one stream", ylim=(0, None))
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["tasks", "plot"])
    parser.add_argument("file", type=Path, nargs="?", default=Path("docs/speculation.svg"))
    parser.add_argument("--binary", default="target/release/sconce")
    options = parser.parse_args()
    with serve(options.binary, None) as plain:
        if options.command == "tasks":
            tasks(options.binary, plain)
        else:
            plot(options.binary, plain, options.file)


if __name__ == "__main__":
    main()

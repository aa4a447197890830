"""Times `sconce verify`, a restart from `--cache-dir` and a transfer between servers, each beside a plain prefill.

python scripts/measure_reuse.py MODEL [--binary PATH] [--rounds N] [--only TASK] [FLAGS OF THE SERVER]
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

from measure_tasks import ids, post
from server import serve

SAMPLING = {"seed": 1, "temperature": 0.7, "top_k": 20, "top_p": 0.95, "ignore_eos": True, "logprobs": 0}
LONG_PROMPT_TOKENS = 4096


def complete(url: str, body: dict[str, Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = post(f"{url}/v1/completions", SAMPLING | body)
    return time.perf_counter() - start, answer


def report(name: str, rounds: int, measure: Callable[[], tuple[float, float]]) -> None:
    """`measure` returns the seconds of the prefill, and those of the task."""
    pairs = [measure() for _ in range(rounds)]
    plain, task = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratios = sorted(other / own for other, own in pairs)
    spread = f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
    print(f"{name}: {task:.2f} s against {plain:.2f}, {statistics.median(ratios):.3f} times as fast ({spread})")


def verify(binary: str, flags: list[str], rounds: int) -> None:
    """Checks one answer of 512 tokens in all, in turns with a prefill of as many."""
    with serve(binary, *flags) as server:
        for prompt_tokens in [256, 64, 1]:
            request = {"prompt": ids(prompt_tokens), "max_tokens": 512 - prompt_tokens, "return_token_ids": True}
            line = json.dumps({"request": SAMPLING | request, "response": complete(server.url, request)[1]})

            def measure(line: str = line) -> tuple[float, float]:
                plain, _ = complete(server.url, {"prompt": ids(512), "max_tokens": 1})
                command = [binary, "verify", "-", *flags]
                log = subprocess.run(command, input=line, capture_output=True, text=True, check=True).stderr
                return plain, float(re.findall(r"in ([\d.]+) s", log)[-1])

            report(f"verify, {prompt_tokens} tokens in and {512 - prompt_tokens} out", rounds, measure)


def restart(binary: str, flags: list[str]) -> tuple[float, float]:
    """The first token of a long prompt, before and after a restart. The files are in the system's file cache."""
    request, runs = {"prompt": ids(LONG_PROMPT_TOKENS), "max_tokens": 1}, []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            with serve(binary, *flags, "--cache-dir", folder) as server:
                runs.append(complete(server.url, request))
                server.process.terminate()
                server.process.wait()
    assert runs[0][1]["choices"] == runs[1][1]["choices"]
    return runs[0][0], runs[1][0]


def transfer(binary: str, flags: list[str]) -> tuple[float, float]:
    """The first token of a long prompt on a prefill server, and then on a decode server on the same host."""
    request, flags = {"prompt": ids(LONG_PROMPT_TOKENS), "max_tokens": 1}, [*flags, "--kv-transfer-key", "key"]
    with (
        serve(binary, *flags, "--disaggregation-mode", "prefill") as prefill,
        serve(binary, *flags, "--disaggregation-mode", "decode", "--prefill-urls", prefill.url) as decode,
    ):
        plain, first = complete(prefill.url, request)
        task, second = complete(decode.url, request | {"kv_transfer_params": first["kv_transfer_params"]})
    assert first["choices"] == second["choices"]
    return plain, task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--binary", default="target/release/sconce")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["verify", "restart", "transfer"])
    arguments, flags = parser.parse_known_args()
    binary, flags = arguments.binary, [*flags, "--model", arguments.model]
    if arguments.only in [None, "verify"]:
        verify(binary, flags, arguments.rounds)
    if arguments.only in [None, "restart"]:
        report("restart", arguments.rounds, lambda: restart(binary, flags))
    if arguments.only in [None, "transfer"]:
        report("transfer", arguments.rounds, lambda: transfer(binary, flags))


if __name__ == "__main__":
    main()

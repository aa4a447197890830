#!/usr/bin/env python3
"""Start a server, and soak-test it with valid, invalid, slow and disconnecting clients.

It fails on a 5xx, a hang, a wrong status, a probe whose bits change, a page that stays held, or memory that grows.
It reads the server's memory from /proc, so it needs Linux.
"""

import argparse
import json
import random
import re
import socket
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

from server import Server, serve
from tiny_checkpoint import FIXTURES, RERANK

# The cache is small, so that sequences are preempted and pages are evicted all the time.
CONFIG = f"""
kv_cache_tokens = 8192
state_cache_mib = 32
pooling = "mean"
[speculative]
method = "ngram"
{RERANK}"""
ADAPTER = "adapter"
HANG_SECONDS = 120
MEMORY_GROWTH = 1.1
WORDS = ["the", "cat", "sat", "on", "a", "mat", "7", "🦜", "𠮷", "<|im_end|>", "<think>", "\\", '"', "{{x}}"]
PROBE = {"prompt": "the cat sat on a mat " * 9, "seed": 7, "max_tokens": 24, "ignore_eos": True, "logprobs": 3, "n": 2}
BAD_BODIES = [
    b"",
    b"\xff\xfe{",
    b'{"prompt": "a", "prompt": "b"}',
    b'{"prompt": [99999999]}',
    b'{"prompt": "a", "max_tokens": 99999999}',
    b'{"prompt": "a", "guided_regex": "("}',
    b'{"prompt": "a", "guided_json": {"contains": {"type": "string"}}}',
    b'{"prompt": "a", "logit_bias": {"99999999": 1}}',
    b'{"prompt": ' + b"[" * 5000,
]


def text(rng: random.Random) -> str:
    """A random prompt. Many share a prefix, so that the prefix cache is hit."""
    return f"{rng.randrange(8)} the cat " * rng.choice([0, 12]) + " ".join(rng.choices(WORDS, k=rng.randint(1, 30)))


def sampling(rng: random.Random) -> dict[str, Any]:
    bound = rng.randrange(1000)
    extras: list[dict[str, Any]] = [
        {},
        {"temperature": 0},
        {"top_p": 0.9, "n": 3},
        {"top_k": 20, "return_sampling_mask": True},
        {"dry_multiplier": 0.8, "repetition_penalty": 1.2, "adaptive_sampling": True, "trace": True},
        {"stop": ["a t", "7"], "priority": rng.randint(-2, 2)},
        {"guided_regex": f"[a-z]{{1,{bound + 1}}}"},
        {"guided_choice": ["yes", "no"]},
        {"guided_json": {"type": "array", "items": {"type": "integer", "maximum": bound}}},
    ]
    return rng.choice(extras) | {"max_tokens": rng.randint(1, 60)}


def good_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    fields, stream = sampling(rng), {"stream": rng.random() < 0.5}
    params = {"max_new_tokens": fields["max_tokens"], "top_p": 0.95}
    requests: list[tuple[str, dict[str, Any]]] = [
        ("/v1/completions", fields | stream | {"prompt": [text(rng), text(rng)], "logprobs": 2}),
        ("/v1/completions", {"prompt": text(rng), "echo": True, "logprobs": 1, "max_tokens": 0}),
        ("/v1/chat/completions", fields | stream | {"messages": [{"role": "user", "content": text(rng)}]}),
        ("/generate", stream | {"text": text(rng), "sampling_params": params, "return_sampling_mask": True}),
        ("/v1/rerank", {"query": text(rng), "documents": [text(rng) for _ in range(3)]}),
        ("/v1/embeddings", {"input": [text(rng) for _ in range(3)]}),
        ("/v1/score", {"prompt": text(rng), "labels": [text(rng) for _ in range(3)]}),
        ("/tokenize", {"prompt": text(rng)}),
    ]
    route, body = rng.choice(requests)
    return route, body | {"model": rng.choice([None, ADAPTER])}


class Client:
    def __init__(self, url: str, seed: int) -> None:
        self.address, self.rng = url.removeprefix("http://"), random.Random(seed)

    def connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection(self.address, timeout=HANG_SECONDS))

    def call(self, route: str, body: bytes | None, expected: int = 200) -> bytes:
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", route, body)
            return check(connection.getresponse(), b"", expected)

    def good(self) -> None:
        route, body = good_request(self.rng)
        self.call(route, json.dumps(body).encode())

    def bad(self) -> None:
        self.call("/v1/completions", self.rng.choice(BAD_BODIES), 400)

    def watch(self) -> None:
        self.call(self.rng.choice(["/health", "/health_generate", "/metrics", "/v1/models", "/"]), None)

    def slow(self) -> None:
        body = {"prompt": text(self.rng), "max_tokens": 100, "ignore_eos": True, "logprobs": 20, "stream": True}
        with self.connect() as connection:
            connection.connect()
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.request("POST", "/v1/completions", json.dumps(body))
            response = connection.getresponse()
            start = response.read(100)
            time.sleep(self.rng.uniform(0, 3))
            check(response, start, 200)

    def vanish(self) -> None:
        """Disconnect while sending the body, while the request is queued, or during the response."""
        fields = {"prompt": text(self.rng), "max_tokens": 2000, "ignore_eos": True, "stream": self.rng.random() < 0.5}
        body = json.dumps(fields | {"n": 2}).encode()
        with self.connect() as connection:
            sent = self.rng.choice([body, body, body[:9]])
            connection.request("POST", "/v1/completions", sent, {"Content-Length": str(len(body))})
            time.sleep(self.rng.choice([0, 0.05, 1, 3]))

    def run(self, is_over: Callable[[], bool]) -> Counter[str]:
        done: Counter[str] = Counter()
        while not is_over():
            [act] = self.rng.choices([self.good, self.bad, self.watch, self.slow, self.vanish], [10, 3, 1, 1, 3])
            act()
            done[act.__name__] += 1
        return done

    def probe(self) -> Any:
        return json.loads(self.call("/v1/completions", json.dumps(PROBE).encode()))["choices"]

    def metric(self, name: str) -> float:
        return float(re.findall(rf"^vllm:{name}{{.* (\S+)$", self.call("/metrics", None).decode(), re.MULTILINE)[0])


def check(response: HTTPResponse, start: bytes, expected: int) -> bytes:
    answer = start + response.read()
    assert response.status == expected, (response.status, answer[:300])
    if response.headers.get_content_type() == "text/event-stream":
        assert answer.endswith(b"data: [DONE]\n\n") and b'data: {"error"' not in answer, answer[-300:]
    return answer


def resident_mib(server: Server) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0]) / 1024


def soak(server: Server, clients: int, seconds: float) -> None:
    watcher = Client(server.url, -1)
    expected, memory, end = watcher.probe(), [], time.monotonic() + seconds
    with ThreadPoolExecutor(clients) as pool:
        runs = [pool.submit(Client(server.url, seed).run, lambda: time.monotonic() > end) for seed in range(clients)]
        try:
            while time.monotonic() < end and not any(run.done() for run in runs):
                assert watcher.probe() == expected, "the probe's bits changed"
                memory.append(resident_mib(server))
        finally:
            end = 0
        done: Counter[str] = sum((run.result() for run in runs), Counter())

    deadline = time.monotonic() + HANG_SECONDS
    while any(
        map(
            watcher.metric,
            ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "request_memory_bytes"],
        )
    ):
        assert time.monotonic() < deadline, "sequences, pages or memory are still held"
        time.sleep(0.1)
    assert watcher.probe() == expected, "the probe's bits changed"
    thirds = [statistics.median(memory[at * len(memory) // 3 : (at + 1) * len(memory) // 3]) for at in range(3)]
    print(f"requests: {dict(done)}, and {len(memory)} equal probes")
    for name in ["generation_tokens", "prefix_cache_hits", "num_preemptions"]:
        print(f"{name}: {watcher.metric(f'{name}_total'):.0f}")
    print("resident MiB in each third:", *(f"{third:.0f}" for third in thirds))
    # The first third fills the caches.
    assert thirds[2] < MEMORY_GROWTH * thirds[1], "memory grows"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", default="target/release/sconce")
    parser.add_argument("--model", default=str(FIXTURES / "qwen3.5"))
    parser.add_argument("--adapter", default=str(FIXTURES / "lora/qwen3.5"), help="a LoRA adapter for that model")
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    with tempfile.NamedTemporaryFile("w") as config, tempfile.TemporaryDirectory() as cache_dir:
        print(CONFIG, file=config, flush=True)
        flags = ["--config", config.name, "--chat-template", str(FIXTURES / "templates/json_calls.jinja")]
        flags += ["--lora-modules", f"{ADAPTER}={options.adapter}", "--cache-dir", cache_dir, "--cache-dir-mib", "8"]
        with serve(options.binary, "--model", options.model, *flags) as server:
            soak(server, options.clients, options.seconds)


if __name__ == "__main__":
    main()

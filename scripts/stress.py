#!/usr/bin/env python3
"""Start a server with a memory cap of 2 GiB, and send it requests that combine the largest values of all limits.

It fails if the server dies or answers with a 5xx, if memory stays reserved, or if a bystander's one-token request
changes its bits, waits for a second of the engine's time or is refused for anything but a full queue. It needs Linux.
"""

import argparse
import json
import os
import random
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import urlopen

import tiny_checkpoint
from server import Server, serve

CONTEXT, VOCAB_SIZE, MEMORY_CAP = 8192, 151_936, 2 << 30
# The default limits.
BODY, CHOICES, SAMPLES, PROMPT_TOKENS, GRAMMAR = 32 << 20, 4096, 128, 1 << 24, 256 << 10
NAMED_TOKENS = 512
BYSTANDER = {"prompt": "the cat", "max_tokens": 1, "seed": 1, "logprobs": 2}

# Each field's value is serialized JSON, so that large values are serialized only once.
Fields = dict[str, str]


def fields(**values: Any) -> Fields:
    return {name: json.dumps(value) for name, value in values.items()}


def to_json(values: Fields) -> str:
    return "{" + ",".join(f'"{name}":{value}' for name, value in values.items()) + "}"


def repeated(item: str, count: int) -> str:
    return "[" + ",".join([item] * count) + "]"


@cache
def sampling_extremes() -> list[Fields]:
    rules = [{"positions": [at], "temperature": 1 + at / 99, "dry_multiplier": 1} for at in range(256)]
    return [
        fields(logit_bias={str(token): token % 7 - 3 for token in range(VOCAB_SIZE)}),
        fields(allowed_token_ids=list(range(VOCAB_SIZE))),
        fields(stop_token_ids=list(range(400, VOCAB_SIZE, 1000))),
        fields(stop=[f"{'ab' * 254}{at:04}" for at in range(64)]),
        fields(bad_words=[f"{'a b ' * 63}{at:04}" for at in range(1024)]),
        fields(sampling_schedule=rules),
        fields(repetition_penalty=0.9, presence_penalty=1, lz_penalty=1, dry_multiplier=1),
        fields(dry_sequence_breakers=[f"{at:064}" for at in range(32)], dry_multiplier=1),
        fields(temperature=100, top_p=0.999, top_n_sigma=99, return_sampling_mask=True),
        fields(trace=True, adaptive_sampling=True, greedy_threshold=1e-9),
        fields(ignore_eos=True),
        fields(unknown=[0] * 500_000),
        fields(nested=json.loads("[" * 120 + "]" * 120)),
    ]


def grammar(rng: random.Random) -> Fields:
    salt = rng.randrange(1000)
    chain = "".join(f'R{at}: R{at + 1} "a"?\n' for at in range(9000))
    grammars: list[Callable[[], Fields]] = [
        lambda: fields(guided_grammar="start: s\ns: s s | /[a-z ]/"),
        lambda: fields(guided_choice=[f"w{(word * 7919 + salt) % 100_000}x" for word in range(15_000)]),
        lambda: fields(guided_regex=rng.choice([r"\w", "a?", r"(?i)\pL"]) * (GRAMMAR // 8 - salt)),
        lambda: fields(guided_regex=f"[a-z]*a[a-z]{{{20 + salt % 9}}}!"),
        lambda: fields(guided_grammar=f'start: R0\n{chain}R9000: "{salt}"'),
        lambda: fields(guided_json={"properties": {f"p{salt}_{at}": {} for at in range(rng.choice([500, 15_000]))}}),
    ]
    return rng.choice(grammars)()


def sampling(rng: random.Random, room: int, is_rerank: bool = False) -> Fields:
    chosen = fields(max_tokens=rng.choice([1, 64, room]))
    for extreme in rng.sample(sampling_extremes(), rng.randrange(5)):
        chosen |= {} if is_rerank and extreme.keys() & {"trace", "return_sampling_mask"} else extreme
    return chosen | (grammar(rng) if not is_rerank and rng.random() < 0.35 else {})


def text(rng: random.Random, length: int) -> str:
    piece = rng.choice(["the cat sat. ", " ", "a", "7", "🦜", "<|im_end|>", "\n"])
    written = json.dumps(piece, ensure_ascii=False)[1:-1]
    return f'"{written * max(1, length // len(written.encode()))}"'


def prompts(rng: random.Random) -> tuple[str, int, int]:
    """Return the prompts as JSON lists of ids, a value for `n`, and the context length left for the output."""
    samples = rng.choice([1, 8, SAMPLES])
    count = rng.choice([1, CHOICES // samples])
    length = rng.choice([1, 500, min(CONTEXT - 64, PROMPT_TOKENS // (count * samples), BODY // 3 // count)])
    rest = ",5" * (length - 1)
    return "[" + ",".join(f"[{3 + at % 300}{rest}]" for at in range(count)) + "]", samples, CONTEXT - length


def conversation(rng: random.Random) -> Fields:
    schema = {"properties": {f"p{at}": {"type": "string"} for at in range(rng.choice([1, 40]))}}
    tools = [{"function": {"name": f"f{at}", "parameters": schema, "strict": at < 99}} for at in range(512)]
    count = rng.choice([1, 100_000])
    message = to_json({"role": '"user"', "content": text(rng, rng.choice([9, BODY // 2]) // count)})
    return {"messages": repeated(message, count)} | (fields(tools=tools) if rng.random() < 0.5 else {})


def request(rng: random.Random) -> tuple[str, Fields]:
    rare = ["/v1/embeddings", "/v1/score", "/infill", "/tokenize", "/detokenize"]
    route = rng.choice(["/v1/completions", "/generate"] * 3 + ["/v1/chat/completions", "/v1/rerank"] * 2 + rare)
    named = fields(logprob_token_ids=list(range(rng.choice([0, NAMED_TOKENS]))))
    stream = fields(stream=rng.random() < 0.5)
    reply = stream | fields(return_token_ids=True, stream_options={"continuous_usage_stats": True})
    if route == "/v1/completions":
        ids, samples, room = prompts(rng)
        prompt = ids if rng.random() < 0.8 else text(rng, BODY - (6 << 20))
        own = fields(n=samples, echo=rng.random() < 0.5, logprobs=20, truncate_prompt_tokens=CONTEXT - room)
        return route, {"prompt": prompt} | own | named | reply | sampling(rng, room)
    if route == "/generate":
        ids, samples, room = prompts(rng)
        own = fields(return_logprob=True, top_logprobs_num=rng.choice([0, 20]), return_text_in_logprobs=True)
        own |= fields(logprob_start_len=rng.choice([-1, 0]), sampling_logprobs_mode="support")
        return route, {
            "input_ids": ids,
            "sampling_params": to_json(sampling(rng, room) | fields(n=samples)),
        } | own | stream
    if route == "/v1/chat/completions":
        own = fields(n=rng.choice([1, SAMPLES]), logprobs=True, top_logprobs=20, truncate_prompt_tokens=CONTEXT // 2)
        return route, conversation(rng) | own | reply | sampling(rng, CONTEXT // 2)
    if route == "/v1/rerank":
        documents = repeated(text(rng, rng.choice([9, 3000])), CHOICES)
        own = fields(generate=rng.random() < 0.5, top_n=rng.choice([1, CHOICES]))
        return route, {"query": text(rng, rng.choice([9, 1000])), "documents": documents} | own | sampling(
            rng, 99, is_rerank=True
        )
    if route == "/v1/embeddings":
        texts = repeated(text(rng, rng.choice([9, 7000])), CHOICES)
        return route, {"input": rng.choice([texts, prompts(rng)[0]])} | fields(truncate_prompt_tokens=-1)
    if route == "/v1/score":
        ids, _, room = prompts(rng)
        prompt = repeated("5", rng.choice([1, room]))
        items = {"query": prompt, "items": ids} | fields(label_token_ids=list(range(NAMED_TOKENS)))
        return route, rng.choice([items, {"prompt": prompt, "labels": ids}])
    if route == "/infill":
        count = rng.choice([1, 100_000])
        own = {"input_extra": repeated(to_json({"text": text(rng, rng.choice([9, BODY // 2]) // count)}), count)}
        own |= {"input_prefix": text(rng, 1000), "input_suffix": text(rng, 1000)} | fields(n=rng.choice([1, SAMPLES]))
        return route, own | stream | sampling(rng, CONTEXT // 2)
    if route == "/tokenize":
        return route, conversation(rng) if rng.random() < 0.5 else {"prompt": text(rng, BODY // 2)}
    token = rng.choice(["5", "150000"])
    return route, {"tokens": repeated(token, BODY // (len(token) + 1) - 9)}


def run_client(address: str, seed: int, end: float) -> Counter[str]:
    """Send requests until `end`. Each response is read for a few seconds or left unread, and then dropped."""
    rng, outcomes = random.Random(seed), Counter[str]()
    while time.monotonic() < end:
        route, body = request(rng)
        timeout, reads = rng.uniform(1, 12), rng.random() < 0.7
        with closing(HTTPConnection(address, timeout=timeout)) as connection:
            try:
                connection.request("POST", route, to_json(body).encode())
                deadline, response = time.monotonic() + timeout, connection.getresponse()
                start = response.read1(400)
                assert response.status in (200, 400, 413, 429), (seed, response.status, start)
                limit = re.search(rb"limits\.\w+|--max-[\w-]+", start)
                cause = "" if response.status == 200 else (limit[0] if limit else start[21:80]).decode(errors="replace")
                outcomes[f"{route} {response.status} {cause}"] += 1
                while response.status == 200 and time.monotonic() < deadline and (not reads or response.read1(1 << 20)):
                    time.sleep(0.001)
            except TimeoutError:
                outcomes[f"{route} left"] += 1
    return outcomes


def ask_bystander(server: Server) -> tuple[Any, str]:
    with urlopen(f"{server.url}/v1/completions", json.dumps(BYSTANDER).encode(), timeout=120) as response:
        answer = json.load(response)
    return answer["choices"], answer["id"]


def held_resources(server: Server) -> float:
    with urlopen(f"{server.url}/metrics") as response:
        gauges = r"^vllm:(?:request_memory_bytes|num_requests_\w+|kv_cache_usage_perc){.* (\S+)$"
        return sum(map(float, re.findall(gauges, response.read().decode(), re.MULTILINE)))


def stress(server: Server, clients: int, seconds: float, seed: int) -> None:
    (expected, _), asked, end = ask_bystander(server), set(), time.monotonic() + seconds
    queue_was_full = 0
    with ThreadPoolExecutor(clients) as pool:
        runs = [
            pool.submit(run_client, server.url.removeprefix("http://"), seed * 1000 + at, end) for at in range(clients)
        ]
        while not all(run.done() for run in runs):
            try:
                choices, name = ask_bystander(server)
                assert choices == expected, "the bystander's bits changed"
                asked.add(name)
            except HTTPError as error:
                # Several batches together can fill the queue, which then refuses everyone at once.
                assert b"limits.queue_length" in (message := error.read()), message
                queue_was_full += 1
            time.sleep(0.1)
        outcomes = sum((run.result() for run in runs), Counter[str]())
    deadline = time.monotonic() + 120
    while held_resources(server):
        assert time.monotonic() < deadline, "memory or sequences are still held"
        time.sleep(0.1)

    print(*(f"{count:5} {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")
    log = list(server.log)
    lines = [re.search(r'id="([^"]+)".* first_token_ms=(\d+) total_ms=(\d+)', line) for line in log]
    engine, total = (sorted(int(line[at]) for line in lines if line and line[1] in asked) for at in (2, 3))
    print(f"{len(engine)} bystanders: median {engine[len(engine) // 2]} ms and at most {engine[-1]} ms in the engine,")
    print(f"at most {total[-1]} ms in the server; peak of {server.peak_mib()} MiB resident")
    print(f"{queue_was_full} more found the queue full")
    assert len(engine) == len(asked) and engine[-1] < 1000, "a bystander waited for a second"
    assert not any("panicked" in line or "ERROR" in line for line in log), "the log has an error"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", default="target/release/sconce")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = tiny_checkpoint.write("qwen3", Path(folder), CONTEXT, VOCAB_SIZE)
        with serve(options.binary, *flags, "--device", "cpu", "--pooling", "mean", memory_cap=MEMORY_CAP) as server:
            # Real clients would run on other machines, so these get only the CPU time that the server does not use.
            os.nice(10)
            try:
                stress(server, options.clients, options.seconds, options.seed)
            finally:
                print(*(line for line in list(server.log) if " INFO " not in line), sep="", end="")


if __name__ == "__main__":
    main()

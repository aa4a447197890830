"""Two servers behind the smg gateway."""

import subprocess
import time
from contextlib import contextmanager, suppress

import openai
import pytest
from conftest import free_port, serve, tool


@contextmanager
def smg(*flags):
    """Runs the gateway on loopback, and yields its port."""
    port = free_port()
    command = [tool("smg"), "launch", "--host", "127.0.0.1", "--port", port, "--disable-tokenizer-autoload"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), *flags]
    with subprocess.Popen(command) as process:
        try:
            yield port
        finally:
            process.kill()


def complete(client, prompt="The capital of France is", **extra):
    return client.completions.create(model="test", prompt=prompt, max_tokens=12, seed=3, logprobs=1, extra_body=extra)


@pytest.fixture(scope="module")
def fleet():
    with (
        serve("--threads", "1") as first,
        serve("--threads", "1") as second,
        smg("--worker-urls", first.address, second.address, "--policy", "cache_aware") as port,
    ):
        gateway = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        deadline, attempt = time.monotonic() + 120, 0
        while not all(any("/v1/completions" in line for line in worker.log) for worker in [first, second]):
            assert time.monotonic() < deadline, "the gateway does not use both servers"
            with suppress(openai.APIError):
                complete(gateway, f"{attempt} apples")
            attempt += 1
            time.sleep(0.2)
        yield gateway, [first, second]


def test_a_seed_gives_the_same_output_on_every_worker_and_extra_fields_pass_through(fleet):
    gateway, workers = fleet
    extra = {"greedy_first_token": True, "top_p": 0.95, "return_sampling_mask": True}
    routed, *direct = (complete(client, **extra).choices[0] for client in [gateway, *workers])
    assert direct == [routed, routed]
    assert (
        len(routed.sampling_mask[0])
        == 1
        < len(complete(gateway, **extra | {"greedy_first_token": False}).choices[0].sampling_mask[0])
    )


def test_streams_arrive_token_by_token(fleet):
    gateway, workers = fleet
    request = {"model": "test", "messages": [{"role": "user", "content": "Name a river."}], "seed": 1, "max_tokens": 9}
    pieces = [
        chunk.choices[0].delta.content
        for chunk in gateway.chat.completions.create(**request, stream=True)
        if chunk.choices
    ]
    assert len(pieces) > 3
    assert "".join(filter(None, pieces)) == workers[0].chat.completions.create(**request).choices[0].message.content


def test_a_shared_prefix_stays_on_one_worker(fleet):
    gateway, _ = fleet
    for topic in ["Rivers", "Mills", "Bridges"]:
        prefix = f"{topic} are the subject of this long report. " * 12
        answers = [complete(gateway, f"{prefix}Part {part}:") for part in range(5)]
        assert [answer.usage.prompt_tokens_details.cached_tokens >= 64 for answer in answers] == [False] + [True] * 4


def test_requests_succeed_after_a_worker_stops(fleet):
    gateway, workers = fleet
    prompts = [f"{number} sheep stood in the rain" for number in range(8)]
    before = [complete(gateway, prompt).choices for prompt in prompts]
    workers[0].process.terminate()
    assert workers[0].process.wait() == 0
    assert [complete(gateway, prompt).choices for prompt in prompts] == before

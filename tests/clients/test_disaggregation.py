"""A prefill server and a decode server behind the smg gateway."""

import json
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
from conftest import metric, serve, wait_until
from test_gateway import smg

KEYS = {"Authorization": "Bearer client-key", "Content-Type": "application/json"}
FLAGS = ["--threads", "1", "--kv-transfer-key", "between-servers", "--kv-transfer-timeout", "20"]
SAMPLING = {"model": "test", "seed": 3, "temperature": 0.5, "greedy_first_token": True, "top_k": 20}
SAMPLING |= {"return_sampling_mask": True, "return_token_ids": True, "trace": True}


def report(topic, repeats=12):
    return f"{topic} are the subject of this long report. " * repeats + "In short,"


def post(address, route, body):
    with urllib.request.urlopen(urllib.request.Request(address + route, json.dumps(body).encode(), KEYS)) as response:
        text = response.read().decode()
    if not body.get("stream"):
        return json.loads(text)
    return [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]


def computed_tokens(server):
    return metric(server, "prefix_cache_queries_total") - metric(server, "prefix_cache_hits_total")


@contextmanager
def pair():
    with (
        serve(*FLAGS, "--disaggregation-mode", "prefill", key="client-key") as prefill,
        serve(*FLAGS, "--disaggregation-mode", "decode", "--prefill-urls", prefill.address, key="client-key") as decode,
        smg(
            *["--pd-disaggregation", "--prefill", prefill.address, "--decode", decode.address],
            *["--api-key", "client-key", "--retry-max-retries", "1"],
        ) as port,
    ):
        gateway = f"http://127.0.0.1:{port}"

        def is_ready():
            with suppress(OSError):
                return post(gateway, "/v1/completions", {"model": "test", "prompt": "a", "max_tokens": 2})

        wait_until(is_ready, 120)
        yield SimpleNamespace(gateway=gateway, prefill=prefill, decode=decode)


@pytest.fixture(scope="module")
def fleet():
    with pair() as fleet:
        yield fleet


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_tokens_logprobs_masks_and_traces_equal_those_of_one_server(fleet, client, route, stream):
    text = report(f"Rivers and {len(route)} {stream} mills")
    chat = {"messages": [{"role": "user", "content": text}], "logprobs": True, "top_logprobs": 2}
    body = SAMPLING | (chat if "chat" in route else {"prompt": text, "logprobs": 2})
    body |= {"max_tokens": 12, "stream": stream, "guided_regex": "( [a-z]{2,8})+"}
    before = computed_tokens(fleet.decode)
    routed, direct = (post(address, route, body) for address in [fleet.gateway, client.address])
    routed, direct = (
        [choice for chunk in (answer if stream else [answer]) for choice in chunk["choices"]]
        for answer in [routed, direct]
    )
    assert routed == direct
    masks = [mask for choice in routed for mask in choice["sampling_mask"]]
    assert len(masks) > 3
    assert len(masks[0]) == 1 < len(masks[1])
    assert 1 <= computed_tokens(fleet.decode) - before <= 32


def test_a_rollout_is_generated_only_once(fleet, client):
    params = {"max_new_tokens": 10, "min_new_tokens": 10, "sampling_seed": 1, "top_k": 5}
    body = {"text": report("Bridges"), "sampling_params": params, "return_logprob": True, "return_sampling_mask": True}
    before = metric(fleet.prefill, "generation_tokens_total")
    routed, direct = (post(address, "/generate", body)["meta_info"] for address in [fleet.gateway, client.address])
    for field in ["output_token_logprobs", "output_token_sampling_mask"]:
        assert routed[field] == direct[field]
    assert routed["prompt_tokens"] - routed["cached_tokens"] <= 32 < routed["cached_tokens"]
    assert metric(fleet.prefill, "generation_tokens_total") - before == 1


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/responses"])
def test_the_other_chat_protocols_transfer_their_prompts(fleet, client, route):
    messages = [{"role": "user", "content": report(route)}]
    body = (
        {"messages": messages, "max_tokens": 8} if "messages" in route else {"input": messages, "max_output_tokens": 8}
    )
    body |= {"model": "test", "temperature": 0}
    before = computed_tokens(fleet.decode)
    routed, direct = (post(address, route, body) for address in [fleet.gateway, client.address])
    assert routed.get("output", [routed])[0]["content"] == direct.get("output", [direct])[0]["content"]
    assert 1 <= computed_tokens(fleet.decode) - before <= 32


@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_server_that_is_killed_during_a_transfer_leaves_no_page_held_and_no_request_hanging(client, victim):
    body = SAMPLING | {"prompt": report("Canals", 60), "max_tokens": 4, "logprobs": 1}
    with pair() as fleet, ThreadPoolExecutor() as pool:
        # Each server is stopped in turn, so that the kill comes after the prefill and before the last page.
        fleet.decode.process.send_signal(signal.SIGSTOP)
        finished = metric(fleet.prefill, "request_success_total")
        answer = pool.submit(post, fleet.gateway, "/v1/completions", body)
        logged = len([line for line in fleet.prefill.log if "finished" in line])
        wait_until(lambda: metric(fleet.prefill, "request_success_total") > finished)
        wait_until(lambda: len([line for line in fleet.prefill.log if "finished" in line]) > logged)
        fleet.prefill.process.send_signal(signal.SIGSTOP)
        fleet.decode.process.send_signal(signal.SIGCONT)
        wait_until(lambda: metric(fleet.decode, "kv_cache_usage_perc") > 0)
        getattr(fleet, victim).process.kill()
        fleet.prefill.process.send_signal(signal.SIGCONT)
        if victim == "prefill":
            assert answer.result(60)["choices"] == post(client.address, "/v1/completions", body)["choices"]
        else:
            assert isinstance(answer.exception(60), urllib.error.HTTPError)
        survivor = fleet.decode if victim == "prefill" else fleet.prefill
        wait_until(lambda: metric(survivor, "kv_cache_usage_perc") == 0)

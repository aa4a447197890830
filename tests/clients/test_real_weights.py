"""Accuracy and reproducibility on trained weights."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import BINARY, MODEL, serve
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = """The river rose for three days before anyone in the valley thought to move the grain. By then the lower road was
under water, and the carts had to go round by the quarry. An old engineer, who had built the first bridge and watched the
second one fall, said that the mill would hold if the sluices were opened at once. Nobody wanted to lose the pond.

def flood_level(rain_mm: list[float], drainage: float = 0.3) -> float:
    level = 0.0
    for rain in rain_mm:
        level = max(0.0, level * (1 - drainage) + rain / 100)
    return level

In 1927 the gauge read 4.2 metres; in 1954, 3.8; and in 2003, after the new embankment, only 2.9. Photosynthesis converts
light into chemical energy, and the capital of Australia is Canberra, not Sydney. Le fleuve est rentré dans son lit au
bout d'une semaine, et les champs étaient couverts d'un limon fertile. The harvest that followed was the best in memory."""


@pytest.fixture(scope="module")
def reference():
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids

    @torch.no_grad()
    def logprobs(dtype):
        logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)(ids).logits[0, :-1].float()
        return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]

    exact = logprobs(torch.float32)
    return exact, (logprobs(torch.bfloat16) - exact).abs().mean().item()


def test_logprobs_are_as_accurate_as_transformers_bf16(reference, client):
    exact, their_error = reference
    answer = client.completions.create(model="test", prompt=TEXT, echo=True, logprobs=0, max_tokens=0)
    error = (torch.tensor(answer.choices[0].logprobs.token_logprobs[1:]) - exact).abs().mean().item()
    print(f"{answer.system_fingerprint}: {error:.4f} against {their_error:.4f} on {len(exact)} tokens")
    assert error <= their_error


def generate(client, clients):
    def one(seed):
        answer = client.completions.create(
            model="test",
            prompt=TEXT[: 20 + 25 * seed],
            max_tokens=128,
            temperature=0.8,
            seed=seed,
            logprobs=0,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
        choice = answer.choices[0]
        return choice.prompt_token_ids + choice.token_ids, choice.logprobs.token_logprobs

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(one, range(16)))


def test_seeded_requests_are_reproducible_bit_for_bit():
    with serve() as client:
        alone = generate(client, 1)
        assert generate(client, 16) == alone
        for ids, logprobs in alone:
            scored = client.completions.create(model="test", prompt=ids, echo=True, logprobs=0, max_tokens=0)
            assert scored.choices[0].logprobs.token_logprobs[-128:] == logprobs
    for flags in [[], ["--max-num-batched-tokens", "32"], ["--threads", "1"], ["--kv-cache-tokens", "1024"]]:
        with serve(*flags) as client:
            assert generate(client, 16) == alone, flags
            assert any("preempted" in line for line in client.log) == ("--kv-cache-tokens" in flags)


def test_what_the_sdk_saved_is_verified_on_a_cpu_without_simd(client, tmp_path):
    request = {"model": "test", "messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 6}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request).model_dump()
    chunks = [chunk.model_dump() for chunk in client.chat.completions.create(**request, seed=1, stream=True)]
    records = [(request, whole), (request | {"seed": 1, "stream": True}, chunks)]
    path = tmp_path / "answers.jsonl"
    path.write_text("".join(json.dumps({"request": sent, "response": saved}) + "\n" for sent, saved in records))
    command = [BINARY, "verify", path, "--model", MODEL, "--served-model-name", "test"]
    result = subprocess.run(
        command, check=False, env=os.environ | {"SCONCE_ISA": "plain"}, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.count(": ok")) == (0, 2), result.stdout + result.stderr

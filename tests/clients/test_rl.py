"""Sampling masks on trained weights, routed experts, and the example trainer."""

import base64
import io
import json
import subprocess
import sys

import numpy as np
from conftest import ROOT, serve


def test_a_top_p_mask_with_thousands_of_tokens_is_complete(tmp_path):
    with serve("--dump-logits", tmp_path) as client:
        extra = {"return_sampling_mask": True, "return_token_ids": True, "ignore_eos": True}
        answer = client.completions.create(
            model="test", prompt="Her name was", temperature=1.5, top_p=0.95, seed=1, max_tokens=8, extra_body=extra
        )
    choice, rows = answer.choices[0], np.load(tmp_path / f"{answer.id}-0.v1.npy").astype(np.float64)
    assert max(map(len, choice.sampling_mask)) > 5000
    for row, token, mask, logprob in zip(
        rows, choice.token_ids, choice.sampling_mask, choice.sampling_logprobs, strict=True
    ):
        order = np.argsort(-row, kind="stable")
        weights = np.exp((row[order] - row.max()) / 1.5)
        # The server's exponentials are f32, so a token within their error of the boundary may fall on either side.
        fewest, most = np.searchsorted(weights.cumsum() / weights.sum(), [0.95 - 1e-6, 0.95 + 1e-6]) + 1
        size = len(mask)
        assert fewest <= size <= most and mask == order[:size].tolist()
        assert abs(logprob - np.log(weights[mask.index(token)] / weights[:size].sum())) < 1e-5


def test_numpy_reads_the_routed_experts_of_transformers_from_both_forms():
    model = ROOT / "tests/fixtures/qwen3-moe"
    expected = json.loads((model / "expected.json").read_text())
    request = {"model": "test", "prompt": expected["prompt"], "max_tokens": 1}
    with serve("--enable-return-routed-experts", "--dtype", "f32", model=model) as client:
        vllm = client.completions.create(**request, extra_body={"routed_experts_prompt_start": 3})
        sglang = client.completions.create(**request, extra_body={"return_routed_experts": True})
        *_, last = client.completions.create(**request, extra_body={"return_routed_experts": True}, stream=True)
    routes, saved = np.array(expected["routes"], np.uint8), io.BytesIO()
    file = base64.b64decode(vllm.choices[0].routed_experts)
    np.testing.assert_array_equal(np.load(io.BytesIO(file)), routes[3:], strict=True)
    np.save(saved, routes[3:])
    assert file == saved.getvalue()
    flat = np.frombuffer(base64.b64decode(sglang.sglext["routed_experts"]), np.int32)
    np.testing.assert_array_equal(flat.reshape(routes.shape), routes)
    assert last.sglext == sglang.sglext


def train(client, folder, steps, *flags):
    """Runs the example trainer, and checks at each step that its logprobs agree with the server's."""
    command = [sys.executable, ROOT / "examples/grpo.py", "--url", client.address, "--folder", folder, *flags]
    lines = subprocess.check_output([*command, "--steps", str(steps), "--questions", "2"], text=True).splitlines()
    for line in lines[1:]:
        _, _, masked_gap, unmasked_gap = map(float, line.split())
        assert masked_gap < 0.03 and masked_gap < unmasked_gap
    assert len(lines) == 1 + steps


def test_the_example_trainer_updates_the_server_and_its_logprobs_agree(tmp_path):
    with serve("--config", ROOT / "configs/rl-rollout.toml", "--weights-root", tmp_path) as client:
        users_own = tmp_path / "step-1/model.safetensors"
        users_own.parent.mkdir()
        users_own.write_text("precious")
        train(client, tmp_path, 2)
        assert users_own.read_text() == "precious"
        assert client.completions.create(model="test", prompt="a").weight_version == "step-2"


def test_the_example_trainer_replaces_an_adapter_and_leaves_the_base_model_alone(tmp_path):
    def score(model):
        answer = client.completions.create(model=model, prompt="2 + 3 = 5.", max_tokens=0, echo=True, logprobs=0)
        return np.array(answer.choices[0].logprobs.token_logprobs[1:])

    with serve("--config", ROOT / "configs/rl-rollout.toml", "--weights-root", tmp_path, "--enable-lora") as client:
        base = score("test")
        # From the second step on, the logprobs agree only if the rollouts came from the latest adapter.
        train(client, tmp_path, 3, "--lora")
        assert [model.id for model in client.models.list()] == ["test", "policy"]
        assert abs(score("policy") - base).max() > 0.05
        np.testing.assert_array_equal(score("test"), base)

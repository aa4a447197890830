"""Sampling masks on trained weights, and the example trainer."""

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
        size = np.searchsorted(weights.cumsum(), 0.95 * weights.sum()) + 1
        assert mask == order[:size].tolist()
        assert abs(logprob - np.log(weights[mask.index(token)] / weights[:size].sum())) < 1e-5


def test_the_example_trainer_updates_the_server_and_its_logprobs_agree(tmp_path):
    with serve("--config", ROOT / "configs/rl-rollout.toml", "--weights-root", tmp_path) as client:
        command = [sys.executable, ROOT / "examples/grpo.py", "--url", client.address, "--folder", tmp_path]
        lines = subprocess.check_output([*command, "--steps", "2", "--questions", "2"], text=True).splitlines()
        assert client.completions.create(model="test", prompt="a").weight_version == "step-2"
    for line in lines[1:]:
        _, _, masked_gap, unmasked_gap = map(float, line.split())
        assert masked_gap < 0.03 and masked_gap < unmasked_gap
    assert len(lines) == 3

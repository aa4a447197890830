"""slime's own argument parser, rollout manager, engine client and update code, with sconce as an external engine.

SCONCE_SLIME names a checkout of github.com/THUDM/slime. The tests were written against its commit 624b824.

These have stand-ins, and none of them talks to an engine:

- Ray. Its actors are plain objects in this process.
- Megatron: its argument parser, and the training actor, which here saves a checkpoint with transformers.
- SGLang's Python package, from which slime takes the names of flags, and the choice of a GPU.
- wandb and pylatexenc, which slime imports and these tests do not use.

The router is smg, the successor of SGLang's, which slime is given with --sglang-router-ip.
"""

import argparse
import json
import os
import sys
from contextlib import suppress
from dataclasses import make_dataclass
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import requests
import torch
from conftest import MODEL, free_port, metric, serve, wait_until
from test_gateway import smg
from trainers import COUNTING, TEMPERATURE, Actor, ActorClass, gaps, load_model, tempered_logits

pytestmark = pytest.mark.skipif("SCONCE_SLIME" not in os.environ, reason="SCONCE_SLIME is not set")

QUESTION = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
STORY = "Once upon a time, in a village by the sea,"
PROBE = {"input_ids": [1], "sampling_params": {"max_new_tokens": 1}}
STREAMING = ["--custom-generate-function-path", "slime.rollout.sglang_streaming_rollout.generate_streaming"]
# The server computes in bf16, and transformers in f32.
TOLERANCE = 0.1


def parse_megatron_args(extra_args_provider, **_):
    parser = extra_args_provider(argparse.ArgumentParser(allow_abbrev=False))
    parser.add_argument("--fp16", action="store_true")
    return parser.parse_known_args()[0]


def stand_ins():
    names = ["ray", "ray.util.placement_group", "ray.util.scheduling_strategies", "wandb", "pylatexenc"]
    names += ["sglang.srt.constants", "sglang.srt.server_args", "sglang.srt.utils", "sglang_router.launch_router"]
    names += ["slime.backends.megatron_utils.arguments", "slime.utils.accelerator"]
    modules = {name: MagicMock(name=name) for name in names}
    modules["ray"].configure_mock(remote=ActorClass, get=lambda results: results)
    modules["slime.backends.megatron_utils.arguments"].megatron_parse_args = parse_megatron_args

    # With deterministic inference, slime sends a seed with each request.
    defaults = {f"sglang_{kind}_size": 1 for kind in ["dp", "pp", "ep", "moe_dp"]}
    defaults["sglang_enable_deterministic_inference"] = True
    fields = ["host", "port", "node_rank", "dtype", "enable_memory_saver", "enable_return_routed_experts"]
    server_args = make_dataclass("ServerArgs", fields)
    server_args.add_cli_args = lambda parser: parser.set_defaults(**defaults)
    modules["sglang.srt.server_args"].ServerArgs = server_args
    return modules


@pytest.fixture(scope="module")
def model():
    return load_model()


@pytest.fixture
def server(tmp_path):
    with serve("--enable-admin", "--weights-root", tmp_path) as server:
        yield server


@pytest.fixture
def router():
    def workers():
        with suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/workers").json()["workers"]

    with smg("--log-level", "warn") as port:
        wait_until(lambda: workers() is not None)
        yield SimpleNamespace(port=port, workers=workers)


@pytest.fixture
def start(model, server, router, tmp_path, monkeypatch):
    """Starts slime's rollout manager. slime has global state, so each test imports it anew."""
    monkeypatch.syspath_prepend(os.environ["SCONCE_SLIME"])
    # Without this, slime finds its own address by probing a public one.
    monkeypatch.setenv("SLIME_HOST_IP", "127.0.0.1")
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    for name, module in stand_ins().items():
        monkeypatch.setitem(sys.modules, name, module)

    def start(prompts, *flags):
        from slime.ray.rollout import RolloutManager
        from slime.utils.arguments import parse_args

        data = tmp_path / "prompts.jsonl"
        data.write_text("".join(json.dumps({"input": prompt, "label": "Paris"}) + "\n" for prompt in prompts))
        command = ["train.py", "--hf-checkpoint", MODEL, "--prompt-data", data, "--label-key", "label"]
        command += ["--rollout-external-engine-addrs", server.address, "--rollout-temperature", TEMPERATURE]
        command += ["--sglang-router-ip", "127.0.0.1", "--sglang-router-port", router.port, "--rm-type", "f1"]
        command += ["--num-rollout", 2, "--rollout-batch-size", len(prompts), "--n-samples-per-prompt", 2]
        command += ["--rollout-max-response-len", 16, "--rollout-stop", "Paris", "--debug-rollout-only"]
        command += ["--save-debug-rollout-data", tmp_path / "samples.pt", *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, command)))
        manager = RolloutManager.remote(parse_args(), None).instance
        wait_until(lambda: [worker["is_healthy"] for worker in router.workers()] == [True])
        # slime would retry a failing request for a minute.
        answer = requests.post(f"http://127.0.0.1:{router.port}/generate", json=PROBE)
        assert answer.ok, answer.text
        return manager

    yield start
    for name in [name for name in sys.modules if name.split(".")[0] == "slime"]:
        del sys.modules[name]


def roll_out(manager):
    from slime.utils.types import Sample

    manager.generate(manager.rollout_id + 1)
    saved = torch.load(manager.args.save_debug_rollout_data, weights_only=False)
    return [Sample.from_dict(sample) for sample in saved["samples"]]


def sample_gap(model, sample):
    count = sample.response_length
    logits = tempered_logits(model, sample.tokens, count)
    if sample.rollout_top_p_token_ids is not None:
        is_kept = torch.zeros_like(logits, dtype=torch.bool)
        for row, (first, end) in zip(is_kept, pairwise(sample.rollout_top_p_token_offsets), strict=True):
            row[sample.rollout_top_p_token_ids[first:end]] = True
        logits = logits.masked_fill(~is_kept, -torch.inf)
    return gaps(logits, sample.tokens[-count:], sample.rollout_log_probs).max().item()


@pytest.mark.parametrize("flags", [[], ["--rollout-top-p", 0.9, *STREAMING]], ids=["plain", "top-p and streamed"])
def test_rollouts_have_the_logprobs_of_transformers(start, model, flags):
    samples = roll_out(start([QUESTION, STORY], *flags))
    assert [sample.status.value for sample in samples] == ["completed"] * 2 + ["truncated"] * 2
    assert [sample.reward > 0 for sample in samples] == [True] * 2 + [False] * 2
    assert samples[2].tokens != samples[3].tokens
    for sample in samples:
        assert (sample.rollout_top_p_token_ids is not None) == bool(flags)
        assert sample_gap(model, sample) < TOLERANCE


@pytest.mark.parametrize(
    ("flag", "mismatch"),
    [
        ("--fp16", "'dtype' expect_value='float16' actual_value='bfloat16'"),
        ("--use-rollout-routing-replay", "'enable_return_routed_experts' expect_value=True actual_value=False"),
    ],
)
def test_the_start_up_check_finds_a_mismatch(start, flag, mismatch):
    with pytest.raises(AssertionError, match=mismatch):
        start([QUESTION], flag)


def test_surplus_rollouts_are_aborted_and_later_continued(start, server, model, caplog):
    flags = ["--rollout-batch-size", 1, "--over-sampling-batch-size", 2, "--partial-rollout"]
    manager = start([QUESTION, COUNTING], *flags, "--rollout-max-response-len", 64)
    assert [sample.prompt for sample in roll_out(manager)] == [QUESTION] * 2
    # slime only logs a failure to abort or to read the server's load.
    assert "Failed to abort" not in caplog.text and "Failed to get SGLang server load" not in caplog.text
    assert metric(server, "num_requests_running") == 0
    [aborted] = manager.data_source.buffer
    assert all(sample.status.value == "aborted" and 0 < sample.response_length < 64 for sample in aborted)

    beginnings = [list(sample.tokens) for sample in aborted]
    manager.args.over_sampling_batch_size = 1
    for sample, beginning in zip(roll_out(manager), beginnings, strict=True):
        assert sample.tokens[: len(beginning)] == beginning
        assert sample.response_length == 64
        assert sample_gap(model, sample) < TOLERANCE


def test_the_load_counts_a_request_until_it_is_aborted(start, server):
    start([QUESTION])
    from slime.backends.sglang_utils.server_control import _get_server_num_requests, abort_server_until_idle
    from slime.utils.async_utils import run

    with server.completions.create(model="test", prompt=COUNTING, temperature=0, max_tokens=500, stream=True) as stream:
        next(stream)
        assert run(_get_server_num_requests(server.address)) == 1
        run(abort_server_until_idle(server.address))
        assert run(_get_server_num_requests(server.address)) == 0
        assert list(stream)[-1].choices[0].finish_reason == "abort"


def test_rollouts_follow_an_update_from_disk(start, model, tmp_path):
    # With --ci-test, slime checks the version that the server reports.
    manager = start([STORY], "--update-weight-transport", "disk", "--update-weight-disk-dir", tmp_path, "--ci-test")
    from slime.ray.actor_group import RayTrainGroup

    before = roll_out(manager)
    trained, checkpoint = load_model(), tmp_path / "weight_v000001"
    for layer in trained.model.layers:
        layer.mlp.down_proj.weight.data *= 0.8
    group = RayTrainGroup(manager.args, num_nodes=1, num_gpus_per_node=1, pg=None)
    group.set_rollout_manager(Actor(manager))
    group._actor_handlers = [Actor(SimpleNamespace(update_weights=lambda: trained.save_pretrained(checkpoint)))]
    group.update_weights()
    assert not checkpoint.exists(), "slime deletes a checkpoint that the server has loaded"

    for old, new in zip(before, roll_out(manager), strict=True):
        assert new.tokens != old.tokens
        assert new.weight_versions == ["1"] != old.weight_versions
        assert sample_gap(trained, new) < TOLERANCE < 0.3 < sample_gap(model, new)


def test_updates_over_nccl_and_from_tensors_are_refused_with_a_remedy(start):
    manager = start([QUESTION])
    [engine] = manager.rollout_engines
    for update, arguments in [
        (engine.init_weights_update_group, ["127.0.0.1", int(free_port()), 1, 2, "slime-pp_0", "nccl"]),
        (engine.update_weights_from_distributed, [["model.norm.weight"], [torch.bfloat16], [[576]], "slime-pp_0"]),
        (engine.update_weights_from_tensor, [["AAAA"], "flattened_bucket"]),
    ]:
        with pytest.raises(requests.HTTPError) as refusal:
            update.remote(*arguments)
        assert "/update_weights_from_disk" in refusal.value.__notes__[0]
    assert "Paris" in roll_out(manager)[0].response

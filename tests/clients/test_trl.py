"""TRL's AsyncGRPOTrainer, with its own HTTP client, rollout worker and adapter updates.

These have stand-ins, and none of them talks to the server:

- The trainer's FlashAttention kernel, and its look-up of the device's peak speed, which both need a GPU.
- vLLM's Python package, from which the trainer takes its own end of an NCCL group.
"""

import asyncio
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from conftest import MODEL, metric, serve, wait_until
from datasets import Dataset
from peft import LoraConfig
from trainers import TEMPERATURE, flash_attn_varlen_func, gaps, load_model, tempered_logits
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.generation import weight_transfer
from trl.trainer import async_grpo_trainer

STORY = "Tell me a long story."
# The server computes in bf16, and transformers in f32.
# Rounding to bf16 gives gaps of about 0.025, and twice that on a short sample. Other weights give 0.18 or more.
TOLERANCE = 0.1


def length_reward(completions, **_):
    return [float(len(completion[0]["content"])) for completion in completions]


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    kernel = SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)
    monkeypatch.setattr(async_grpo_trainer, "_flash_attn", lambda _: kernel)
    monkeypatch.setattr(async_grpo_trainer, "get_peak_flops_per_device", lambda *_: None)
    vllm = {"get_ip": lambda: "127.0.0.1", "get_open_port": lambda: 0, "NCCLWeightTransferEngine": MagicMock()}
    for name, value in (vllm | {"is_vllm_available": lambda: True}).items():
        monkeypatch.setattr(weight_transfer, name, value, raising=False)


@pytest.fixture(autouse=True)
def one_thread():
    """The server generates while the trainer trains, and on two cores PyTorch's threads would wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def base_model():
    return load_model()


@pytest.fixture
def server(tmp_path):
    flags = ["--enable-admin", "--weights-root", tmp_path, "--enable-lora", "--max-loras", "3"]
    with serve("--logprobs-mode", "processed_logprobs", "--max-model-len", "1024", *flags) as server:
        yield server


def make_trainer(server, folder, rank=8, **settings):
    """A rank of None trains all weights."""
    defaults = {"num_generations": 4, "max_concurrent_rollouts": 4, "max_completion_length": 12, "max_staleness": 1}
    defaults |= {"temperature": TEMPERATURE, "token_budget": 96, "learning_rate": 1e-3, "max_steps": 4}
    defaults |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
    defaults |= {"report_to": "none", "save_strategy": "no", "vllm_server_timeout": 60}
    config = AsyncGRPOConfig(str(folder), vllm_server_base_url=server.address, **defaults | settings)
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": STORY}]}] * 8)
    adapter = rank and LoraConfig(r=rank, lora_alpha=16, target_modules="all-linear")
    return AsyncGRPOTrainer(MODEL, length_reward, config, prompts, peft_config=adapter)


@contextmanager
def rollout_loop(trainer):
    """Runs the rollout worker's loop in a thread, which starts much sooner than the process that TRL gives it.

    Leaving cancels the loop. That closes its connections, as the end of TRL's process would.
    """
    worker = trainer.rollout_worker
    loop = async_grpo_trainer.AsyncRolloutLoop(
        **worker._loop_kwargs,
        rollout_buffer=queue.Queue(),
        model_version_value=worker._model_version_value,
        token_allowance=worker.token_allowance,
        heartbeat_value=SimpleNamespace(value=0),
        failed_event=threading.Event(),
        exception_info_queue=queue.Queue(),
        metrics_queue=queue.Queue(),
    )
    random.seed(0)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(loop._run)
        try:
            yield loop
        finally:
            if not loop._failed_event.is_set():
                loop._loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks()])
            with suppress(asyncio.CancelledError):
                running.result()


def next_group(loop):
    return [loop.rollout_buffer.get(timeout=60) for _ in range(loop.config.num_generations)]


def sample_gap(model, sample):
    """The mean over the sampled tokens and the likeliest tokens at each position, which TRL trains with too."""
    count = int(sample.completion_mask.sum())
    logits = tempered_logits(model, sample.input_ids.tolist(), count)
    tokens = [sample.input_ids, *sample.sampler_ids.T[:8]]
    logprobs = [sample.old_log_probs, *sample.sampler_log_probs.T[:8]]
    columns = [gaps(logits, a[-count:].tolist(), b[-count:].tolist()) for a, b in zip(tokens, logprobs, strict=True)]
    return torch.cat(columns).mean().item()


def test_the_trainer_trains_an_adapter_and_rollouts_follow_it(server, base_model, tmp_path):
    trainer = make_trainer(server, tmp_path)
    trainer.train()
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/mean"] < TOLERANCE
    # There is one version before the first step and one after each. TRL unloads those that are too stale.
    assert [model.id for model in server.models.list()] == ["test", "trl-policy-v4", "trl-policy-v5"]
    with rollout_loop(trainer) as loop:
        samples = next_group(loop)
    for sample in samples:
        assert sample_gap(trainer.model, sample) < TOLERANCE < sample_gap(base_model, sample)


def test_running_rollouts_keep_their_adapter_when_it_is_replaced_and_unloaded(server, base_model, tmp_path):
    trainer = make_trainer(server, tmp_path, max_staleness=0, max_completion_length=40)

    def perturb():
        for name, weight in trainer.model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.02)

    perturb()
    first = {name: weight.clone() for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    trainer._sync_weight()
    perturb()
    with rollout_loop(trainer) as loop:
        wait_until(lambda: metric(server, "num_requests_running") == 4)
        trainer.vllm_client.pause()
        trainer._sync_weight()
        assert [model.id for model in server.models.list()] == ["test", "trl-policy-v2"]
        assert loop.rollout_buffer.empty()
        old, new = next_group(loop)[0], next_group(loop)[0]
    assert (old.model_version, new.model_version, old.completion_mask.sum()) == (1, 2, 40)
    assert sample_gap(trainer.model, new) < TOLERANCE < sample_gap(trainer.model, old)
    trainer.model.load_state_dict(first, strict=False)
    assert sample_gap(trainer.model, old) < TOLERANCE < sample_gap(base_model, old)


def test_cancelling_the_rollout_loop_aborts_its_requests(server, tmp_path):
    trainer = make_trainer(server, tmp_path, max_completion_length=900)
    trainer._sync_weight()
    with rollout_loop(trainer):
        wait_until(lambda: metric(server, "num_requests_running") == 4)
        # Paused requests cannot finish, so they leave only if they are aborted.
        trainer.vllm_client.pause()
        assert metric(server, "num_requests_running") == 4
    wait_until(lambda: metric(server, "num_requests_running") + metric(server, "num_requests_waiting") == 0)


def test_trl_reads_the_limits_of_the_server(server, tmp_path):
    with pytest.raises(ValueError, match="started with `--max-lora-rank 64`"):
        make_trainer(server, tmp_path, rank=65)
    with pytest.raises(ValueError, match="started with `--max-loras 3`"):
        make_trainer(server, tmp_path, max_staleness=2)
    trainer = make_trainer(server, tmp_path, max_concurrent_rollouts=1_000_000)
    assert (trainer.vllm_client.get_max_model_len(), trainer.vllm_client.get_dtype()) == (1024, "torch.bfloat16")
    trainer._sync_weight()
    with rollout_loop(trainer) as loop:
        next_group(loop)
    assert loop._kv_cap < 1_000_000, "TRL did not find the size of the KV cache"


def test_trl_refuses_raw_logprobs_at_another_temperature(tmp_path):
    with serve("--enable-admin", "--weights-root", tmp_path, "--enable-lora") as server:
        trainer = make_trainer(server, tmp_path)
        with pytest.raises(RuntimeError, match="processed_logprobs"), rollout_loop(trainer) as loop:
            wait_until(loop._failed_event.is_set)


def test_an_update_over_nccl_is_refused_with_a_remedy(server, tmp_path):
    with pytest.raises(RuntimeError, match="Failed to set up the NCCL weight-transfer group") as refusal:
        make_trainer(server, tmp_path, rank=None).train()
    assert "lora" in str(refusal.value.__cause__).lower()

#!/usr/bin/env python3
"""A small GRPO loop: sconce generates rollouts, PyTorch trains on them, and sconce loads the new weights.

    sconce serve --config configs/rl-rollout.toml &
    python examples/grpo.py

With --lora it trains an adapter, and the server's own weights stay as they are:

    sconce serve --config configs/rl-rollout.toml --enable-lora &
    python examples/grpo.py --lora

The task is to add two one-digit numbers and to say nothing else.
"""

import argparse
import json
import random
import re
import shutil
import tempfile
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = "policy"
GROUP_SIZE = 8
MAX_TOKENS = 14
TEMPERATURE = 1.0
TOP_P = 0.95
CLIP = 0.2


@dataclass
class Group:
    """The answers to one question."""

    prompt: list[int]
    answers: list[dict[str, Any]]
    rewards: torch.Tensor


def post(url: str, route: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(urllib.request.Request(url + route, json.dumps(body).encode())) as response:
        is_json = response.headers.get_content_type() == "application/json"
        return json.load(response) if is_json else response.read()


def wait_until_ready(url: str) -> None:
    """The server answers 503 while it downloads and loads its model."""
    while True:
        try:
            with urllib.request.urlopen(url + "/health"):
                return
        except urllib.error.HTTPError as error:
            if error.code != 503:
                raise
        time.sleep(1)


def add_adapter(model: Any) -> Any:
    """Freeze the model and give it an adapter to train, which changes nothing at first."""
    from peft import LoraConfig, get_peft_model  # Only this mode needs peft.

    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


def reward(answer: dict[str, Any], total: int) -> float:
    """A correct sum earns 0.5, plus up to 0.5 for a short answer."""
    is_right = re.findall(r"\d+", answer["text"])[-1:] == [str(total)]
    return is_right * (1 - len(answer["output_ids"]) / MAX_TOKENS / 2)


def roll_out(url: str, tokenizer: Any, questions: int, lora: bool) -> list[Group]:
    pairs = [(random.randint(1, 5), random.randint(1, 4)) for _ in range(questions)]
    chats = [
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]
        for a, b in pairs
    ]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    shared = {"n": GROUP_SIZE, "max_new_tokens": MAX_TOKENS, "temperature": TEMPERATURE, "top_p": TOP_P}
    params = [shared | {"sampling_seed": random.getrandbits(32)} for _ in prompts]
    request = {"input_ids": prompts, "sampling_params": params, "return_sampling_mask": True}
    # Despite its name, `lora_path` takes the name under which an adapter was loaded.
    answers = post(url, "/generate", request | ({"lora_path": ADAPTER} if lora else {}))
    groups = []
    for index, (prompt, pair) in enumerate(zip(prompts, pairs, strict=True)):
        own = answers[index * GROUP_SIZE : (index + 1) * GROUP_SIZE]
        groups.append(Group(prompt, own, torch.tensor([reward(answer, sum(pair)) for answer in own])))
    return groups


def accumulate_gradient(model: Any, group: Group) -> torch.Tensor:
    """Add the group's gradient. Return each token's logprob gap to the server, with and without the sampling mask."""
    outputs = [answer["output_ids"] for answer in group.answers]
    length = max(map(len, outputs))
    inputs = torch.tensor([group.prompt + ids[:-1] + [0] * (length - len(ids)) for ids in outputs])
    logits = model(inputs, logits_to_keep=length).logits / TEMPERATURE

    is_real = torch.arange(length) < torch.tensor([[len(ids)] for ids in outputs])
    rows, tokens = logits[is_real], torch.tensor([[token] for ids in outputs for token in ids])
    metas = [answer["meta_info"] for answer in group.answers]
    is_kept = torch.zeros_like(rows, dtype=torch.bool)
    for row, mask in enumerate(mask for meta in metas for mask in meta["output_token_sampling_mask"]):
        is_kept[row, mask] = True
    sampled = torch.tensor([logprob for meta in metas for logprob in meta["output_token_sampling_logprobs"]])
    # The policy is the distribution that was sampled from, so the loss renormalises over the same tokens.
    logprobs = rows.masked_fill(~is_kept, -torch.inf).log_softmax(-1).gather(1, tokens)[:, 0]

    advantages = (group.rewards - group.rewards.mean()) / (group.rewards.std() + 1e-4)
    advantages, ratios = advantages[:, None].expand_as(is_real)[is_real], (logprobs - sampled).exp()
    loss = -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
    torch.autograd.backward(loss)
    unmasked = rows.detach().log_softmax(-1).gather(1, tokens)[:, 0]
    return (torch.stack([logprobs.detach(), unmasked], 1) - sampled[:, None]).abs()


@torch.no_grad()
def apply_gradients(weights: list[torch.Tensor], masters: list[torch.Tensor], optimizer: torch.optim.Optimizer) -> None:
    """Update the f32 master weights. The model gets them rounded to bf16, like the server, so the two stay equal."""
    for weight, master in zip(weights, masters, strict=True):
        master.grad, weight.grad = weight.grad, None
    optimizer.step()
    for weight, master in zip(weights, masters, strict=True):
        weight.copy_(master.bfloat16())


def update_server(url: str, model: Any, folder: Path, step: int, lora: bool) -> None:
    """Each step gets a folder of its own, so that the files of the weights in use are never written."""
    path = folder.resolve() / f"step-{step}"
    model.save_pretrained(path)
    if lora:
        post(url, "/v1/load_lora_adapter", {"lora_name": ADAPTER, "lora_path": str(path), "load_inplace": True})
    else:
        post(url, "/update_weights_from_disk", {"model_path": str(path), "weight_version": path.name})
    shutil.rmtree(folder / f"step-{step - 1}", ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--folder", type=Path, default=Path("checkpoints"), help="below the server's --weights-root")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--questions", type=int, default=4, help="in each step")
    parser.add_argument("--lora", action="store_true", help="train an adapter; needs peft")
    options = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if options.lora:
        model = add_adapter(model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    masters = [weight.detach().clone() for weight in weights]
    optimizer = torch.optim.Adam(masters, lr=4e-4 if options.lora else 3e-5)
    wait_until_ready(options.url)
    # Old steps are deleted, so each run has a new folder that holds nothing else.
    options.folder.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="grpo-", dir=options.folder))
    # A server that runs as another user must be able to read it.
    shutil.copymode(options.folder, folder)
    update_server(options.url, model, folder, 0, options.lora)
    print("step  reward  gap with masks  without")
    for step in range(1, options.steps + 1):
        groups = roll_out(options.url, tokenizer, options.questions, options.lora)
        masked_gap, unmasked_gap = torch.cat([accumulate_gradient(model, group) for group in groups]).mean(0)
        apply_gradients(weights, masters, optimizer)
        update_server(options.url, model, folder, step, options.lora)
        mean_reward = torch.cat([group.rewards for group in groups]).mean()
        print(f"{step:4}  {mean_reward:6.3f}  {masked_gap:14.4f}  {unmasked_gap:7.4f}", flush=True)


if __name__ == "__main__":
    main()

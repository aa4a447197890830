"""LoRA adapters on trained weights, against PEFT."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import MODEL, serve
from peft import LoraConfig, PeftModel, get_peft_model
from test_real_weights import TEXT
from transformers import AutoModelForCausalLM, AutoTokenizer

ADAPTERS = {
    "all": {"target_modules": "all-linear", "r": 16, "lora_alpha": 32},
    "attention": {
        "target_modules": ["q_proj", "v_proj"],
        "r": 5,
        "lora_alpha": 12,
        "use_rslora": True,
        "rank_pattern": {r"layers\.1\d\.self_attn\.v_proj": 24},
        "alpha_pattern": {"q_proj": 20},
    },
}
# This changes the logprobs far more than rounding does, and leaves the model fluent.
B_DEVIATION = 0.08


def load(dtype):
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch.manual_seed(0)
    folders = {name: tmp_path_factory.mktemp(name) for name in ADAPTERS}
    for name, config in ADAPTERS.items():
        model = get_peft_model(load(torch.bfloat16), LoraConfig(task_type="CAUSAL_LM", **config))
        for key, parameter in model.named_parameters():
            if "lora_B" in key:
                torch.nn.init.normal_(parameter, std=B_DEVIATION)
        model.save_pretrained(folders[name], save_embedding_layers=False)
    return folders


@pytest.fixture(scope="module")
def flags(folders):
    return ["--lora-modules", *(f"{name}={folder}" for name, folder in folders.items())]


@pytest.fixture(scope="module")
def references(folders):
    """For each adapter, PEFT's logprobs in f32, their mean error in bf16, and their mean distance from the base's."""
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids

    @torch.no_grad()
    def logprobs(model):
        return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]

    base, references = logprobs(load(torch.float32)), {}
    for name, folder in folders.items():
        models = (PeftModel.from_pretrained(load(dtype), folder) for dtype in [torch.float32, torch.bfloat16])
        exact, bf16 = map(logprobs, models)
        references[name] = exact, (bf16 - exact).abs().mean().item(), (base - exact).abs().mean().item()
    return references


def score(client, model):
    answer = client.completions.create(model=model, prompt=TEXT, echo=True, logprobs=0, max_tokens=0)
    assert answer.model == model
    return answer.choices[0].logprobs.token_logprobs[1:]


@pytest.mark.parametrize(("weights", "limit"), [([], 1), (["--quantize", "q8_0"], 3)], ids=["bf16", "q8_0"])
def test_logprobs_stay_near_pefts(flags, references, weights, limit):
    with serve(*flags, *weights) as client:
        for name, (exact, their_error, effect) in references.items():
            error = (torch.tensor(score(client, name)) - exact).abs().mean().item()
            print(
                f"{name}: {error:.4f} against {their_error:.4f}, ratio {error / their_error:.2f}, effect {effect:.2f}"
            )
            assert effect > 3 * limit * their_error, "the bound would let a server ignore much of the adapter"
            assert error <= limit * their_error


def generate(client, model):
    """Continues one prompt, which is long enough to be cached, with a fixed seed."""
    answer = client.completions.create(
        model=model, prompt=TEXT[:400], max_tokens=24, seed=1, logprobs=0, extra_body={"ignore_eos": True}
    )
    return answer.choices[0].text, tuple(answer.choices[0].logprobs.token_logprobs)


def test_adapters_share_a_batch_and_a_cache_without_changing_each_others_bits(folders, flags):
    with serve() as client:
        alone = {"test": generate(client, "test")}
    for name, folder in folders.items():
        with serve("--lora-modules", f"{name}={folder}") as client:
            alone[name] = generate(client, name)
    assert len(set(alone.values())) == len(alone)

    names = list(alone) * 2
    with serve(*flags) as client, ThreadPoolExecutor(len(names)) as pool:
        assert {model.id for model in client.models.list()} == set(alone)
        # In the second round, every model's copy of the prompt is in the prefix cache.
        for _ in range(2):
            assert list(pool.map(lambda name: generate(client, name), names)) == [alone[name] for name in names]

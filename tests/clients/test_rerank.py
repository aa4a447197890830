"""The shipped rerank presets against transformers, on small random models with Qwen's own tokenizer."""

import shutil
import tomllib

import pytest
import torch
from conftest import ROOT, serve
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

QUERY = "Why did the river flood in 1927?"
DOCUMENTS = [
    "Three days of rain fell on frozen ground, and the sluices stayed shut.",
    "  Le fleuve est rentré dans son lit.\n\n",
    "河水在一九二七年泛滥。",
    "1927: the gauge read 4.2 metres. " * 30,
    "",
]
SIZES = {
    "vocab_size": 151936,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "initializer_range": 0.15,
}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}


@pytest.mark.parametrize(("preset", "family"), [("qwen3-reranker", "qwen3"), ("prism-reranker", "qwen3_5_text")])
@torch.no_grad()
def test_scores_are_those_of_transformers(qwen_files, tmp_path, preset, family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **(DELTA if "5" in family else {}))
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(qwen_files / name, tmp_path / name)
    path = ROOT / "configs" / f"{preset}.toml"
    settings, tokenizer = tomllib.loads(path.read_text())["rerank"], AutoTokenizer.from_pretrained(tmp_path)
    prompts = [
        tokenizer(
            settings["frame"].format(instruction=settings["instruction"], query=QUERY, document=document)
        ).input_ids
        for document in DOCUMENTS
    ]
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    answers = tokenizer.convert_tokens_to_ids(["no", "yes"])
    logits = torch.stack([model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1, answers] for ids in prompts])
    assert logits.diff().std() > 0.3

    for dtype, tolerance in [("f32", 1e-4), ("bf16", 0.02)]:
        with serve("--config", path, "--dtype", dtype, model=tmp_path) as client:
            answer = client.post("/rerank", cast_to=object, body={"query": QUERY, "documents": DOCUMENTS})
        assert answer["usage"]["prompt_tokens"] == sum(map(len, prompts))
        scores = {result["index"]: result["relevance_score"] for result in answer["results"]}
        assert scores == pytest.approx(dict(enumerate(logits.softmax(-1)[:, 1].tolist())), abs=tolerance)

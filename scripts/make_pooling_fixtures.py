#!/usr/bin/env python3
"""Write the embedding models and classifiers in tests/fixtures, and what the reference libraries compute from them.

A folder holds the files that differ from the checkpoint that its expected.json names as `base`. The references are
computed from a copy of the base with those files laid over it, which is also what the tests serve.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from make_fixtures import FIXTURES, random_like, write_json
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import Tokenizer, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

DTYPES = [torch.float32, torch.bfloat16]
PAD = "<|endoftext|>"
LONG_TEXT = (
    "The river rose for three days before anyone in the valley thought to move the grain. By then the lower road was "
    "under water, and the carts had to go round by the quarry."
)
TEXTS = ["the cat sat on the mat", "a", "Où est le chat ? 猫", "count 1, 2, 3 and the dog ran", LONG_TEXT]
# sentence-transformers 5.1 strips this text, and the present version does not.
SPACED_TEXT = " the dog ran\n"
PAIRS = [("the cat", TEXTS[0]), ("the cat", LONG_TEXT), ("the ca", "t sat"), (TEXTS[2], "yes"), ("yes", TEXTS[2])]
# A classifier's head shares a file with its other weights, so classifiers have weights of their own, and few of them.
CLASSIFIER_SIZE = {"hidden_size": 28, "intermediate_size": 22, "num_attention_heads": 2, "num_key_value_heads": 1}
CLASSIFIERS: dict[str, dict[str, Any]] = {
    "three-labels": {"id2label": {0: "negative", 1: "neutral", 2: "positive"}, "pad_token_id": 0},
    "one-label": {"num_labels": 1, "pad_token_id": 0},
    # Only the tokenizer has a pad token here, so a trailing one is pooled.
    "multi-label": {"num_labels": 4, "problem_type": "multi_label_classification"},
}
# This is the order of the keys in old files. The results are concatenated in another, with `max` before `mean`.
OLD_MODES = ["cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


@contextmanager
def overlay(*folders: Path) -> Iterator[Path]:
    """Yields a temporary folder with the files of all `folders`. Later ones replace earlier ones."""
    with tempfile.TemporaryDirectory() as work:
        for folder in folders:
            shutil.copytree(folder, work, dirs_exist_ok=True)
        yield Path(work)


def randomize(module: Any) -> Any:
    for name, parameter in module.named_parameters():
        parameter.copy_(random_like(name, parameter.shape, False).bfloat16())
    return module


def compare(key: str, exact: torch.Tensor, bf16: torch.Tensor) -> dict[str, Any]:
    """The f32 result under `key`, and the largest error of the bf16 result."""
    values = exact.double().round(decimals=7).tolist()
    return {key: values, "bf16_error": (exact - bf16.float()).abs().max().item()}


def set_post_processor(folder: Path, single: str, pair: str, token: str) -> None:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = [(token, tokenizer.token_to_id(token))]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=special)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def save_embedder(name: str, source: Path, modules: list[Any], **options: Any) -> Path:
    folder = emptied(FIXTURES / "embedding" / name)
    transformer = Transformer(str(source), model_kwargs={"dtype": torch.bfloat16})
    SentenceTransformer(modules=[transformer, *modules], **options).save(str(folder), create_model_card=False)
    return folder


def save_over_base(name: str, base: str, modules: list[Any], **options: Any) -> Path:
    """Save an embedding model that uses its base's config, weights and tokenizer as they are."""
    folder = save_embedder(name, FIXTURES / base, modules, **options)
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]:
        (folder / file).unlink()
    return folder


def to_old_format(folder: Path, width: int) -> None:
    """Rewrite the files as sentence-transformers 5.1 saves them, with every pooling mode turned on."""
    modules = json.loads((folder / "modules.json").read_text())
    for module in modules:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
    write_json(folder / "modules.json", modules)
    modes = {f"pooling_mode_{mode}": True for mode in OLD_MODES}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, **modes, "include_prompt": True})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 512, "do_lower_case": False})
    (folder / "config_sentence_transformers.json").unlink()


def embed(model: Any, request: dict[str, Any]) -> Any:
    # The library truncates after its last module, so a model that normalises has to be asked to do so again.
    return model.encode(
        request["input"],
        prompt_name=request.get("prompt_name"),
        truncate_dim=request.get("dimensions"),
        normalize_embeddings="dimensions" in request and isinstance(model[-1], Normalize),
        convert_to_tensor=True,
    )


def write_embeddings(folder: Path, base: str, *extra_requests: dict[str, Any]) -> None:
    cases = []
    with overlay(FIXTURES / base, folder) as whole:
        # transformers would fill a tensor that it did not find with random values.
        assert not AutoModel.from_pretrained(whole, output_loading_info=True)[1]["missing_keys"]
        models: list[Any] = [SentenceTransformer(str(whole), model_kwargs={"dtype": dtype}) for dtype in DTYPES]
    for request in [*({"input": text} for text in TEXTS), *extra_requests]:
        prompt = models[0].prompts.get(request.get("prompt_name", models[0].default_prompt_name))
        tokens = models[0].preprocess([request["input"]], prompt=prompt)["input_ids"].shape[1]
        results = compare("embedding", *(embed(model, request) for model in models))
        cases.append({"request": request, "tokens": tokens} | results)
    write_json(folder / "expected.json", {"base": base, "cases": cases})


def hidden_size(base: str) -> int:
    return int(json.loads((FIXTURES / base / "config.json").read_text())["hidden_size"])


def write_embedders() -> None:
    width = hidden_size("qwen3")
    text = TEXTS[0]
    truncated = {"input": text, "dimensions": 13}

    with overlay(FIXTURES / "qwen3") as source:
        set_post_processor(source, f"$A {PAD}", f"$A $B {PAD}", PAD)
        prompts = {"query": "Instruct: find the cat\nQuery:", "document": "name: "}
        folder = save_embedder("last", source, [Pooling(width, "lasttoken"), Normalize()], prompts=prompts)
    named = [{"input": text, "prompt_name": name} for name in prompts]
    write_embeddings(folder, "qwen3", *named, truncated, {"input": SPACED_TEXT})

    # The space that ends the default prompt is a token by itself, but joins the first word of some texts.
    prompts = {"topic": "the name: ", "query": "Query:", "document": ""}
    modules = [
        Pooling(width, "mean", include_prompt=False),
        randomize(Dense(width, 37)),
        randomize(Dense(37, 21, bias=False, activation_function=None)),
        Normalize(),
    ]
    folder = save_over_base("mean-dense", "qwen3", modules, prompts=prompts, default_prompt_name="topic")
    write_embeddings(folder, "qwen3", *named, truncated, {"input": SPACED_TEXT})

    folder = save_over_base("all-modes", "qwen3", [Pooling(width)])
    to_old_format(folder, width)
    write_embeddings(folder, "qwen3", truncated)

    # These two do not normalise, which would hide a wrong scale.
    folder = save_over_base("granite", "granite", [Pooling(hidden_size("granite"), "mean")])
    write_embeddings(folder, "granite", truncated)
    folder = save_over_base("recurrent", "qwen3.5-text", [Pooling(hidden_size("qwen3.5-text"), "lasttoken")])
    write_embeddings(folder, "qwen3.5-text", truncated)


def load_classifier(folder: Path, dtype: torch.dtype) -> Any:
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"], report
    return model


def classify(folder: Path, models: list[Any]) -> list[dict[str, Any]]:
    """The cases of a classifier whose tokenizer is in `folder`. `models` has one for each of `DTYPES`."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    cases = []
    for text in [*TEXTS, f"the dog{PAD} ran{PAD}{PAD}", PAD * 2]:
        ids = tokenizer(text, return_tensors="pt").input_ids
        cases.append({"input": text} | compare("logits", *(model(ids).logits[0] for model in models)))
    return cases


def rerank(folder: Path) -> list[dict[str, Any]]:
    models: list[Any] = [CrossEncoder(str(folder), model_kwargs={"dtype": dtype}) for dtype in DTYPES]
    pairs = []
    for pair in PAIRS:
        logits = (model.predict(pair, activation_fn=torch.nn.Identity(), convert_to_tensor=True) for model in models)
        pairs.append({"query": pair[0], "document": pair[1]} | compare("logit", *logits))
    return pairs


def write_classifier(name: str, changes: dict[str, Any]) -> None:
    folder = emptied(FIXTURES / "classifier" / name)
    config = AutoConfig.from_pretrained(FIXTURES / "qwen3", **CLASSIFIER_SIZE, **changes)
    config.label2id = {label: index for index, label in config.id2label.items()}
    randomize(AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16)).save_pretrained(folder)
    # With its tokenizer the folder is complete, and can be the base of an adapter.
    for file in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(FIXTURES / "qwen3" / file, folder)
    expected: dict[str, Any] = {"base": "qwen3"}
    if config.num_labels == 1:
        set_post_processor(folder, "$A", "$A <|im_end|> $B", "<|im_end|>")
        # A CrossEncoder saves a modules.json too, although it is no embedding model.
        with overlay(folder) as source:
            CrossEncoder(str(source)).save(str(folder), create_model_card=False)
        expected["pairs"] = rerank(folder)
    expected["cases"] = classify(folder, [load_classifier(folder, dtype) for dtype in DTYPES])
    write_json(folder / "expected.json", expected)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    write_embedders()
    for seed, (name, changes) in enumerate(CLASSIFIERS.items()):
        torch.manual_seed(seed)
        write_classifier(name, changes)


if __name__ == "__main__":
    main()

"""A checkpoint's tokenizer gives the ids and the text of transformers' AutoTokenizer."""

import json
import random
import shutil
from pathlib import Path

import pytest
from conftest import MODEL, ROOT, serve
from huggingface_hub import snapshot_download
from test_gguf import write_gguf
from transformers import AutoTokenizer

FIXTURES = ROOT / "tests/fixtures"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
FRAGMENTS = [
    *("the", " cat", "The", "'s", "'LL", " ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "1", "234", ".", "!?", "\x04"),
    *(
        "e\u0301",
        "\u0323",
        "\u0344",
        "\u1100\u1161",
        "\u11a8",
        "東京",
        "。",
        "हिन्दी",
        "🦜",
        "▁",
        "<s>",
        "</s>",
        "▁<PRE>",
    ),
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "<new>", "<other>", "<image>", "<pad>", "<unk>"),
]
NAMES = "bos_token, eos_token, unk_token, pad_token, sep_token, image_token"
TEMPLATE = "{{ [" + NAMES + "] | select | join('|') }}{{ messages[0].content }}"


def random_text(seed, length):
    return "".join(random.Random(seed).choices(FRAGMENTS, k=length))


def post(client, route, **body):
    return client.post(f"{client.address}{route}", body=body, cast_to=object)


def assert_same(client, theirs, texts):
    for number, text in enumerate(texts):
        is_even = number % 2 == 0
        ids = theirs.encode(text, add_special_tokens=is_even)
        ours = post(client, "/tokenize", prompt=text, add_special_tokens=is_even)["tokens"]
        is_same = ours == ids  # pytest would take minutes to show the difference of two long lists.
        assert is_same, (text[:200], ours[:60], ids[:60])
        decoded = post(client, "/detokenize", tokens=ids[:50_000], skip_special_tokens=is_even)["prompt"]
        is_same = decoded == theirs.decode(ids[:50_000], skip_special_tokens=is_even)
        assert is_same, (text[:200], decoded[:200])


def long_texts():
    runs = [run * 40_000 + " the  end 12" for run in ("a", "ab", "=", "\n", "7", "🦜", "東京", "e\u0301", "a\x04")]
    letters = "".join(random.Random(0).choices("etaoinshr", k=100_000))
    return [*runs, letters, " " * 1_100_000 + "the  end 12", *(random_text(seed, 30_000) for seed in range(2))]


def test_long_texts_with_smollm(client):
    assert_same(client, AutoTokenizer.from_pretrained(MODEL), long_texts())


def resize_embedding(folder, size):
    """Replaces the tiny model's embedding with `size` rows of zeros, so that a real tokenizer's ids fit."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensors[name] = torch.zeros(size, tensor.shape[1], dtype=tensor.dtype)
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", {"vocab_size": size})


def edit(path, changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def test_long_texts_with_qwen(qwen_files, tmp_path):
    shutil.copytree(FIXTURES / "qwen3", tmp_path, dirs_exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(qwen_files / name, tmp_path / name)
    resize_embedding(tmp_path, 151_936)
    with serve(model=tmp_path) as client:
        assert_same(client, AutoTokenizer.from_pretrained(tmp_path), long_texts())


def copy_tokenizer(repository, fixture, folder):
    """Makes `folder` a tiny checkpoint with a published tokenizer, and returns that as transformers loads it."""
    shutil.copytree(FIXTURES / fixture, folder, dirs_exist_ok=True)
    patterns = ["tokenizer*.json", "chat_template.jinja"]
    source = Path(snapshot_download(repository, allow_patterns=patterns))
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    resize_embedding(folder, len(tokenizer))
    return tokenizer


@pytest.mark.parametrize(
    ("repository", "fixture", "pre_tokenizer"), [(GRANITE, "granite-moe", "refact"), (SMOLLM3, "smollm3", "smaug-bpe")]
)
def test_a_published_tokenizer_from_json_and_from_gguf(repository, fixture, pre_tokenizer, tmp_path):
    theirs = copy_tokenizer(repository, fixture, tmp_path)
    texts = ["x =    1\n\n2", " Việt nghiệp", *(random_text(seed, seed) for seed in range(60))]
    with serve(model=tmp_path) as client:
        assert_same(client, theirs, texts)
    write_gguf(tmp_path / "model.gguf", theirs, pre_tokenizer)
    with serve(model=tmp_path / "model.gguf") as client:
        assert [post(client, "/tokenize", prompt=text)["tokens"] for text in texts] == theirs(texts)["input_ids"]


def token(content, **flags):
    return {"content": content, **flags}


def sentence_piece():
    """A tokenizer.json in the form of Llama 2's."""
    merges = [["▁", "t"], ["h", "e"], ["▁t", "he"], ["▁", "▁"], ["a", "t"], ["▁", "c"], ["▁c", "at"]]
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theca", *map("".join, merges)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    to_space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    from_space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    vocab = {text: number for number, text in enumerate(texts)}
    return {
        "added_tokens": [token(text, id=vocab[text], special=True, **flags) for text in texts[:3]],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, from_space]},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": [to_space, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True, "unk_token": "<unk>"},
    }


GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
QWEN = {"tokenizer_class": "Qwen2Tokenizer"}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
PIECES = {"tokenizer.json": sentence_piece()}
NO_JSON = {"tokenizer.json": None}
DECODER = {
    "added_tokens_decoder": {
        "0": token("<|endoftext|>", special=True),
        "2": token("<|im_end|>", special=False, lstrip=True),
        "900": token("<other>", special=True, single_word=True),
        "800": token("<new>", rstrip=True),
    },
    "eos_token": "<|im_end|>",
}
OLDER_FILES = {
    "special_tokens_map.json": {"pad_token": token("<pad>", lstrip=True), "additional_special_tokens": ["<other>"]},
    "added_tokens.json": {"<new>": 400, "<s>": 401},
}
LOOKBEHIND = {"type": "Split", "pattern": {"Regex": r"(?<=h)e|\s+$|^\p{L}"}, "behavior": "Isolated", "invert": False}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
# Each case has a fixture's name, its tokenizer_config.json, and the changes to its other files.
CHECKPOINTS = {
    "no class": ("llama", {}, {}),
    "the class of the model's type": ("qwen3", {}, {}),
    "the class in config.json": ("llama", {}, {"config.json": {"tokenizer_class": "GPT2Tokenizer"}}),
    "a generic class is believed": ("qwen3", GENERIC, {}),
    "qwen2 overrules the class": ("qwen2", {"tokenizer_class": "LlamaTokenizerFast", "unk_token": None}, {}),
    "qwen3.5 overrules the class": ("qwen3.5", QWEN, {}),
    "qwen3.5's text model does not": ("qwen3.5-text", QWEN, {}),
    "qwen with a prefix space": ("qwen3", QWEN | {"add_prefix_space": True}, {}),
    "gpt-2 with a prefix space": ("llama", {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}, {}),
    "a generic class has no prefix space": ("llama", GENERIC | {"add_prefix_space": True}, {}),
    "llama over bytes": ("llama", LLAMA, {}),
    "llama": ("llama", LLAMA, PIECES),
    "legacy llama": ("llama", LLAMA | {"legacy": True}, PIECES),
    "llama without a prefix space": ("llama", LLAMA | {"add_prefix_space": False}, PIECES),
    "code llama": ("llama", {"tokenizer_class": "CodeLlamaTokenizer"}, PIECES),
    "gemma": ("gemma3", {"add_prefix_space": True}, PIECES),
    "mistral overrules the class": ("mistral", LLAMA, PIECES),
    "granite overrules the class": ("granite", QWEN, {}),
    "qwen3 with experts": ("qwen3-moe", {}, {}),
    "qwen3.5 with experts overrules the class": ("qwen3.5-moe", QWEN, {}),
    "generic sentencepiece": ("llama", GENERIC, PIECES),
    "tokenizer.json decides on bos": ("llama", GENERIC | {"add_bos_token": False, "add_eos_token": True}, {}),
    "added_tokens_decoder amends": ("qwen3", GENERIC | DECODER, OLDER_FILES),
    "added_tokens_decoder replaces": ("qwen3", QWEN | DECODER, OLDER_FILES),
    "added_tokens_decoder keeps its flags": ("qwen3.5", DECODER, {}),
    "older files": ("qwen3", GENERIC | {"bos_token": "<s>", "pad_token": "<unk>"}, OLDER_FILES),
    "older files with a class": ("qwen3", QWEN | {"additional_special_tokens": ["<new>"]}, OLDER_FILES),
    "named tokens": ("qwen3", GENERIC | {"image_token": "<image>", "sep_token": "<new>", "eos_token": "<think>"}, {}),
    "a named object": ("qwen3", GENERIC | {"pad_token": token("<pad>", __type="AddedToken", rstrip=True)}, {}),
    "extra tokens": ("qwen3", QWEN | {"extra_special_tokens": ["<new>"], "additional_special_tokens": ["<pad>"]}, {}),
    "extra tokens by name": (
        "qwen3",
        GENERIC | {"extra_special_tokens": {"image_token": "<image>"}, "additional_special_tokens": ["<pad>", "cat"]},
        {},
    ),
    "split special tokens": ("qwen3", GENERIC | {"split_special_tokens": True}, {}),
    "vocab.json": ("qwen3", QWEN | {"bos_token": "<s>", "add_bos_token": True}, NO_JSON | OLDER_FILES),
    "vocab.json of gpt-2": ("llama", {"tokenizer_class": "GPT2Tokenizer", "add_eos_token": True} | DECODER, NO_JSON),
    "an unusual pattern": (
        "llama",
        GENERIC,
        {"tokenizer.json": {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [LOOKBEHIND, BYTES]}}},
    ),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_is_read_as_transformers_reads_it(name, tmp_path):
    fixture, settings, files = CHECKPOINTS[name]
    shutil.copytree(FIXTURES / fixture, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"]))
    for file, changes in files.items():
        if changes is None:
            (tmp_path / file).unlink()
        else:
            edit(tmp_path / file, changes)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    with serve(model=tmp_path) as client:
        assert_same(client, theirs, ["", "", *(random_text(seed, seed) for seed in range(60))])
        messages = [{"role": "user", "content": " the end"}]
        expected = theirs.apply_chat_template(messages, return_dict=False)
        assert post(client, "/tokenize", messages=messages)["tokens"] == expected

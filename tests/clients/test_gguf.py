"""A published tokenizer gives the same ids from a GGUF file as in transformers."""

import json

import gguf
import pytest
from conftest import MODEL, ROOT, serve
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen3_5Tokenizer

TEXTS = [
    "Hello, world! It's 2026; they'RE   here\r\n\r\n\tand  gone.  ",
    "1234567 + 0.5e-10 = ١٢٣ or ²³, １２３",
    "def f(x):\n    return {'a': x[0]} # ok\n\n\n\t\tpass\n",
    "水在一百度沸腾。東京タワー 한국어 Привет, мир! مرحبا नमस्ते दुनिया สวัสดีครับ",
    "🙂👩‍👩‍👧‍👦 🇫🇷 ❤️\u00a0\u200b\x00",
    "cafe\u0301 A\u030a \u212b ﬁ",
    "<|im_start|>user\n<think> a</think><|im_end|> <|endoftext|>x<|im_sta",
    "",
]


def write_gguf(path, tokenizer, pre_tokenizer):
    """The tiny Qwen3 file with this tokenizer, stored as llama.cpp's converter stores one."""
    reader, writer = gguf.GGUFReader(ROOT / "tests/fixtures/gguf/qwen3.gguf"), gguf.GGUFWriter(path, "qwen3")
    for key, field in reader.fields.items():
        if key.startswith("qwen3."):
            writer.add_key_value(key, field.contents(), field.types[0])
    added = {id: 3 if token.special else 4 for id, token in tokenizer.added_tokens_decoder.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([added.get(id, 1) for id in range(len(tokenizer))])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def assert_same_ids(folder, tokenizer, pre_tokenizer):
    write_gguf(folder / "model.gguf", tokenizer, pre_tokenizer)
    with serve(model=folder) as client:
        for text in TEXTS:
            ids = client.post(f"{client.address}/tokenize", body={"prompt": text}, cast_to=object)["tokens"]
            assert ids == tokenizer.encode(text), text


def test_smollm2(tmp_path):
    # AutoTokenizer would drop the stage of the published tokenizer.json that isolates digits.
    assert_same_ids(tmp_path, PreTrainedTokenizerFast.from_pretrained(MODEL), "smollm")


@pytest.mark.parametrize(("kind", "pre_tokenizer"), [(AutoTokenizer, "qwen2"), (Qwen3_5Tokenizer, "qwen35")])
def test_qwen(tmp_path, qwen_files, kind, pre_tokenizer):
    assert_same_ids(tmp_path, kind.from_pretrained(qwen_files), pre_tokenizer)

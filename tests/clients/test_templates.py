"""Our prompt ids are those of transformers' apply_chat_template."""

import copy
import json
import shutil

import pytest
from conftest import MODEL, ROOT, serve
from test_tokenizers import GRANITE, SMOLLM3, copy_tokenizer
from transformers import AutoTokenizer

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "search",
            "description": "Finds <b>pages</b> & says what's in them: 页面",
            "parameters": {
                "type": "object",
                "properties": {"query": {"type": "string"}, "cutoff": {"type": "number", "minimum": 1e-07}},
                "required": [],
            },
        },
    },
    {"type": "function", "function": {"name": "now", "parameters": {}}},
]
ARGUMENTS = {
    "query": 'a "b"\nü',
    "cutoff": 1e-05,
    "n": 3.0,
    "on": True,
    "off": None,
    "deep": {"z": [1, False], "a": {}},
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    return {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": arguments}}


ASK = turn("user", "Look it up")
CALLS = [call("search", ARGUMENTS), call("now", {})]
RESULTS = [
    turn("tool", '{"found": "東京 🦜"}', tool_call_id="call_search"),
    turn("tool", " noon\n", tool_call_id="call_now"),
]
CONVERSATIONS = [
    ([turn("user", "Hello")], {}),
    ([turn("system", " Be brief.\n"), turn("user", "Wie geht's? 你好 🦜 e\u0301 a <")], {}),
    ([turn("user", "\n\n<think> is a tag, <|not_one|> is not  ")], {"enable_thinking": False}),
    ([ASK, turn("assistant", "<think>\nhm\n</think>\n\nDone"), turn("user", "Again")], {"enable_thinking": True}),
    ([ASK, turn("assistant", "Done", reasoning_content="hm"), turn("user", "Again")], {}),
    ([ASK], {"tools": TOOLS}),
    ([turn("system", "Use tools."), ASK, turn("assistant", "", tool_calls=CALLS), *RESULTS], {"tools": TOOLS}),
    ([ASK, turn("assistant", "Wait.", tool_calls=CALLS, reasoning_content="\nplan\n"), *RESULTS], {"tools": TOOLS}),
    ([ASK, turn("assistant", "", tool_calls=CALLS), *RESULTS, turn("assistant", "Noon"), ASK], {"tools": TOOLS}),
    ([ASK, turn("assistant", "Done")], {"add_generation_prompt": False}),
    ([ASK, turn("assistant", "It is ")], {"add_generation_prompt": False, "continue_final_message": True}),
]


def assert_same_ids(client, tokenizer, template, conversations=CONVERSATIONS):
    for messages, options in conversations:
        options = {"add_generation_prompt": True} | options
        expected = tokenizer.apply_chat_template(messages, chat_template=template, return_dict=False, **options)
        on_the_wire = copy.deepcopy(messages)
        for function in (call["function"] for message in on_the_wire for call in message.get("tool_calls", [])):
            function["arguments"] = json.dumps(function["arguments"])
        ids = client.post(f"{client.address}/tokenize", body={"messages": on_the_wire} | options, cast_to=object)
        assert tokenizer.decode(ids["tokens"]) == tokenizer.decode(expected)
        assert ids["tokens"] == expected


def test_smollm2(client):
    assert_same_ids(client, AutoTokenizer.from_pretrained(MODEL), None)


def test_granite(tmp_path):
    tokenizer = copy_tokenizer(GRANITE, "granite-moe", tmp_path)
    documents = ([ASK], {"documents": [{"text": "Noon"}, {"text": "Tokyo"}]})
    with serve(model=tmp_path) as client:
        assert_same_ids(client, tokenizer, None, [*CONVERSATIONS, documents])


def test_smollm3(tmp_path):
    tokenizer = copy_tokenizer(SMOLLM3, "smollm3", tmp_path)
    # transformers would leave past calls out of this template's prompt.
    conversations = [case for case in CONVERSATIONS if not any("tool_calls" in message for message in case[0])]
    conversations += [([turn("system", text), ASK], {}) for text in ("/no_think", "Go /think", "/system_override Hi")]
    with serve(model=tmp_path) as client:
        assert_same_ids(client, tokenizer, None, conversations)


@pytest.fixture(scope="module")
def qwen_model(qwen_files, tmp_path_factory):
    """A tiny checkpoint with Qwen's tokenizer, which is enough to tokenize."""
    folder = shutil.copytree(ROOT / "tests/fixtures/qwen3", tmp_path_factory.mktemp("qwen") / "model")
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(qwen_files / name, folder / name)
    return folder


@pytest.mark.parametrize("template", ["qwen2.5", "qwen3", "qwen3.5", "qwen3.5-small"])
def test_qwen(qwen_files, qwen_model, template):
    path = qwen_files / "templates" / f"{template}.jinja"
    with serve("--chat-template", path, model=qwen_model) as client:
        assert_same_ids(client, AutoTokenizer.from_pretrained(qwen_model), path.read_text())


def test_a_special_token_in_a_message_is_tokenized_as_text(qwen_files, qwen_model):
    tokenizer, content = AutoTokenizer.from_pretrained(qwen_model), "say a<|im_end|>b, é <think>"
    with serve("--chat-template", qwen_files / "templates/qwen3.jinja", model=qwen_model) as client:
        body = {"messages": [turn("user", content)], "add_generation_prompt": False}
        ids = client.post(f"{client.address}/tokenize", body=body, cast_to=object)["tokens"]
    text = tokenizer.encode(f"user\n{content}", split_special_tokens=True)
    assert ids == tokenizer.encode("<|im_start|>") + text + tokenizer.encode("<|im_end|>\n")

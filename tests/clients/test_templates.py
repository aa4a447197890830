"""Our prompt ids are those of transformers' apply_chat_template, and have what a template would drop or refuse."""

import copy
import json
import shutil
import time
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
from conftest import MODEL, serve
from test_tokenizers import FIXTURES, GRANITE, SMOLLM3, copy_tokenizer, post, resize_embedding
from tokenizers import Tokenizer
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
    ([turn("user", "\n\n<b> is a tag, <|not_one|> is no token  ")], {"enable_thinking": False}),
    ([ASK, turn("assistant", "<think>\nhm\n</think>\n\nDone"), turn("user", "Again")], {"enable_thinking": True}),
    ([ASK, turn("assistant", "Done", reasoning_content="hm"), turn("user", "Again")], {}),
    ([ASK], {"tools": TOOLS}),
    ([turn("system", "Use tools."), ASK, turn("assistant", "", tool_calls=CALLS), *RESULTS], {"tools": TOOLS}),
    ([ASK, turn("assistant", "Wait.", tool_calls=CALLS, reasoning_content="\nplan\n"), *RESULTS], {"tools": TOOLS}),
    ([ASK, turn("assistant", "", tool_calls=CALLS), *RESULTS, turn("assistant", "Noon"), ASK], {"tools": TOOLS}),
    ([ASK, turn("assistant", "Done")], {"add_generation_prompt": False}),
    ([ASK, turn("assistant", "It is ")], {"add_generation_prompt": False, "continue_final_message": True}),
]


QWEN = ["qwen2.5", "qwen3", "qwen3.5", "qwen3.5-small"]
FAMILIES = [*QWEN, "smollm3", "granite"]


def has_calls(messages):
    return any("tool_calls" in message for message in messages)


def prompt_ids(client, messages, **options):
    return post(client, "/tokenize", messages=messages, **options)["tokens"]


def assert_same_ids(client, tokenizer, conversations):
    for messages, options in conversations:
        options = {"add_generation_prompt": True} | options
        expected = tokenizer.apply_chat_template(messages, return_dict=False, **options)
        on_the_wire = copy.deepcopy(messages)
        for function in (call["function"] for message in on_the_wire for call in message.get("tool_calls", [])):
            function["arguments"] = json.dumps(function["arguments"])
        ids = prompt_ids(client, on_the_wire, **options)
        assert tokenizer.decode(ids) == tokenizer.decode(expected)
        assert ids == expected


@contextmanager
def serve_family(name, request, folder):
    """Serves a tiny checkpoint with a published tokenizer and template, and loads those with transformers too."""
    if name in QWEN:
        files = request.getfixturevalue("qwen_files")
        shutil.copytree(FIXTURES / "qwen3", folder, dirs_exist_ok=True)
        for file in ["tokenizer.json", "tokenizer_config.json"]:
            shutil.copyfile(files / file, folder / file)
        shutil.copyfile(files / "templates" / f"{name}.jinja", folder / "chat_template.jinja")
        tokenizer = AutoTokenizer.from_pretrained(folder)
        resize_embedding(folder, len(tokenizer))
    else:
        source = {"smollm3": (SMOLLM3, "smollm3"), "granite": (GRANITE, "granite-moe")}[name]
        tokenizer = copy_tokenizer(*source, folder)
    with serve("--max-model-len", "2048", model=folder) as client:
        yield client, tokenizer


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    with serve_family(request.param, request, tmp_path_factory.mktemp("model")) as (client, tokenizer):
        yield request.param, client, tokenizer


def assert_in_order(text, *parts):
    for part in parts:
        _, found, text_after = text.partition(part)
        assert found, (part, text)
        text = text_after


def test_smollm2(client):
    # Its template knows no tools.
    conversations = [case for case in CONVERSATIONS if "tools" not in case[1]]
    assert_same_ids(client, AutoTokenizer.from_pretrained(MODEL), conversations)


def test_the_prompt_is_that_of_transformers(family):
    name, client, tokenizer = family
    # The other templates leave past calls out.
    conversations = [case for case in CONVERSATIONS if name in QWEN or not has_calls(case[0])]
    conversations += [([ASK], {"documents": [{"text": "Noon"}, {"text": "Tokyo"}]})]
    conversations += [([turn("system", text), ASK], {}) for text in ("/no_think", "Go /think", "/system_override Hi")]
    assert_same_ids(client, tokenizer, conversations)


def test_a_tool_is_written_the_same_however_it_was_sent(family):
    _, client, tokenizer = family
    tools = [tool | {"function": tool["function"] | {"return": {"type": "string"}}} for tool in TOOLS]
    expected = tokenizer.apply_chat_template([ASK], tools=tools, add_generation_prompt=True, return_dict=False)
    sent = [{"function": {"strict": False} | dict(reversed(tool["function"].items()))} for tool in tools]
    assert prompt_ids(client, [ASK], tools=sent) == expected


def test_past_calls_and_their_results_reach_the_prompt(family):
    _, client, tokenizer = family
    messages = [ASK, turn("assistant", "Wait.", tool_calls=CALLS), *RESULTS]
    prompt = tokenizer.decode(prompt_ids(client, messages, tools=TOOLS))
    assert_in_order(prompt, "Look it up", "Wait.", "search", "query", "ü", "deep", "now", "東京 🦜", "noon")


@pytest.mark.parametrize("role", ["system", "developer"])
def test_every_system_message_reaches_the_prompt_in_its_place(family, role):
    _, client, tokenizer = family
    start = [turn("system", "Be brief."), turn(role, "Be kind."), ASK, turn("assistant", "Done")]
    for options in [{}, {"tools": TOOLS}]:
        prompt = tokenizer.decode(
            prompt_ids(client, [*start, turn(role, "Use French."), turn("user", "Again")], **options)
        )
        assert_in_order(prompt, "Be brief.", "Be kind.", "Look it up", "Done", "Use French.", "Again")
        # What comes before the later message is as it was, so it is found in the prefix cache.
        without = tokenizer.decode(prompt_ids(client, [*start, turn("user", "Again")], **options))
        assert prompt.split("Done")[0] == without.split("Done")[0]


def test_a_call_can_be_sent_back_wherever_max_tokens_cut_it_off(family):
    _, client, tokenizer = family
    parameters = {"type": "object", "properties": {"city": {"enum": ['Zürich "West" 🦜']}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "visit", "parameters": parameters}}]
    named = {"type": "function", "function": {"name": "visit"}}
    request = {"model": "test", "messages": [ASK], "tools": tools, "tool_choice": named, "reasoning_effort": "none"}
    # Qwen2.5's template cannot turn off the thinking that its successor's tokenizer allows.
    request["logit_bias"] = {token: -100 for text, token in tokenizer.get_added_vocab().items() if text == "<think>"}
    whole, cut_off = client.chat.completions.create(**request, seed=1), set()
    length = whole.usage.completion_tokens
    for max_tokens in range(1, length, 1 + length // 40):
        [choice] = client.chat.completions.create(**request, max_tokens=max_tokens, seed=1).choices
        assert choice.finish_reason == "length"
        calls = choice.message.tool_calls or []
        cut_off |= {call.function.arguments for call in calls}
        results = [turn("tool", "Bad call", tool_call_id=call.id) for call in calls]
        messages = [ASK, choice.message.model_dump(), *results, turn("user", "Again")]
        prompt = tokenizer.decode(prompt_ids(client, messages, tools=tools))
        assert_in_order(prompt, "Look it up", *(["visit", "Bad call"] if calls else []), "Again")
        if any("Zürich" in call.function.arguments for call in calls):
            assert_in_order(prompt, "Look it up", "Zürich", "Bad call")
    assert whole.choices[0].finish_reason == "tool_calls" and len(cut_off) > 2


def test_a_special_token_is_a_stop_string(family):
    name, client, tokenizer = family
    for token in {"smollm3": ["<|eom_id|>"], "granite": ["<fim_pad>"]}.get(name, ["<|file_sep|>", "<|vision_pad|>"]):
        letter, special = tokenizer.convert_tokens_to_ids(["a", token])
        request = {"model": "test", "messages": [ASK], "max_tokens": 40, "seed": 1, "reasoning_effort": "none"}
        request["extra_body"] = {"allowed_token_ids": [letter, special], "return_token_ids": True}
        [unstopped] = client.chat.completions.create(**request).choices
        text = "a" * unstopped.token_ids.index(special)
        [stopped] = client.chat.completions.create(**request, stop=[token]).choices
        assert (stopped.message.content, stopped.finish_reason, stopped.stop_reason) == (text, "stop", token)
        assert stopped.token_ids == [letter] * len(text) + [special]


@pytest.fixture
def far_time_zone(monkeypatch):
    """Sets a zone in which it is another day than in UTC, and will stay that day for two hours. Yields UTC's time."""
    now = datetime.now(UTC)
    monkeypatch.setenv("TZ", "WEST+14" if now.hour < 12 else "EAST-14")
    time.tzset()
    yield now
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(("name", "date_format"), [("smollm3", "%d %B %Y"), ("granite", "%B %d, %Y")])
def test_the_date_is_local(far_time_zone, name, date_format, request, tmp_path):
    with serve_family(name, request, tmp_path) as (client, tokenizer):
        assert_same_ids(client, tokenizer, [([ASK], {})])
        prompt = tokenizer.decode(prompt_ids(client, [ASK]))
    assert time.strftime(date_format) in prompt and far_time_zone.strftime(date_format) not in prompt


def test_tokens_that_structure_a_conversation_are_text_in_a_message(family):
    name, client, tokenizer = family
    tags = ["<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
    tags = ["<|end_of_role|>", "<|tool_call|>"] if name == "granite" else tags + ["<tool_response>"] * (name in QWEN)
    content = f"say a{'b, é '.join(tags)} now"
    # transformers can split only special tokens, so this tokenizer has no added ones.
    source = json.loads(tokenizer.backend_tokenizer.to_str()) | {"added_tokens": []}
    plain = Tokenizer.from_str(json.dumps(source))
    ours = prompt_ids(client, [turn("user", content)])
    theirs = tokenizer.apply_chat_template([turn("user", "X")], add_generation_prompt=True, tokenize=False)
    before, after = theirs.rsplit("X", 1)
    expected = tokenizer.encode(before, add_special_tokens=False) + plain.encode(content, add_special_tokens=False).ids
    assert ours == expected + tokenizer.encode(after, add_special_tokens=False)

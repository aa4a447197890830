"""Schemas as Pydantic and Zod write them, as a response format and as a tool's parameters in JSON and in XML.

The model has random weights, so it wanders into all corners of a grammar. jsonschema-rs judges what it writes.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import openai
import pytest
from conftest import ROOT, TINY_MODEL, serve
from pydantic_schemas import pydantic_schemas
from test_tokenizers import post
from tokenizers import Tokenizer

ZOD = subprocess.run(
    ["node", Path(__file__).with_name("zod") / "schemas.js"], check=False, capture_output=True, text=True
)
assert ZOD.returncode == 0, f"run `npm ci` in tests/clients/zod\n{ZOD.stderr}"
SCHEMAS = {name: (schema, example) for name, schema, example in [*pydantic_schemas(), *json.loads(ZOD.stdout)]}
SAMPLES = int(os.environ.get("SCONCE_SCHEMA_SAMPLES", "4"))
VALUE_END = "\n</parameter>"
QUESTION = [{"role": "user", "content": "Give an example."}]

# From OpenAI's guide to structured outputs.
STRICT_KEYWORDS = {"type", "enum", "const", "anyOf", "$ref", "$defs", "definitions", "title", "description", "default"}
STRICT_KEYWORDS |= {"$schema", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
STRICT_KEYWORDS |= {"minLength", "maxLength", "pattern", "format", "multipleOf"}
STRICT_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
STRICT_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}


def is_in_strict_subset(schema):
    if not isinstance(schema, dict) or not schema.keys() <= STRICT_KEYWORDS:
        return False
    properties = schema.get("properties", {})
    is_closed = schema.get("additionalProperties") is False and set(schema.get("required", [])) == set(properties)
    parts = [*properties.values(), *schema.get("$defs", {}).values(), *schema.get("definitions", {}).values()]
    parts += schema.get("anyOf", []) + ([schema["items"]] if "items" in schema else [])
    return (
        (is_closed or schema.get("type") != "object")
        and schema.get("format", "date") in STRICT_FORMATS
        # OpenAI takes no lookbehinds or backreferences either.
        and not re.search(r"\(\?<[=!]|\\[1-9]", schema.get("pattern", ""))
        and all(map(is_in_strict_subset, parts))
    )


def finite(number):
    """JSON's numbers have no largest value, and the validator takes no infinity."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


class Asker:
    """Asks for a value as an answer, or as the arguments of a call."""

    def __init__(self, client, is_tool):
        self.client, self.is_tool = client, is_tool
        self.field = "tools" if is_tool else "response_format"
        first_token = lambda text: post(client, "/tokenize", prompt=text)["tokens"][0]
        self.closers, self.spaces = ([*map(first_token, texts)] for texts in [['"', "]", "}", VALUE_END], " \t\r\n"])

    def closing_bias(self, strength):
        """Without this, a random model would hardly ever end a string, a list or an element."""
        return dict.fromkeys(self.closers, strength) | dict.fromkeys(self.spaces, -5)

    def fields(self, schema, strict):
        if not self.is_tool:
            named = {"name": "answer", "schema": schema, "strict": strict}
            return {"response_format": {"type": "json_schema", "json_schema": named}}
        function = {"name": "answer", "parameters": schema, "strict": strict}
        tool = {"type": "function", "function": function}
        return {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}

    def ask(self, schema, strict, messages=QUESTION, **options):
        """Returns the finished values and the keywords that were not enforced."""
        request = self.fields(schema, strict) | {"extra_body": {"enable_thinking": False} | options}
        raw = self.client.chat.completions.with_raw_response.create(model="test", messages=messages, **request)
        finished = [choice.message for choice in raw.parse().choices if choice.finish_reason != "length"]
        texts = [message.tool_calls[0].function.arguments if self.is_tool else message.content for message in finished]
        names = re.findall(r"[^, ]+", raw.headers.get("X-Sconce-Ignored", ""))
        assert all(name.startswith(f"{self.field}.") for name in names)
        return texts, {name.split(".", 1)[1] for name in names}

    def written(self, schema, example):
        """The example as the model would have written it."""
        if not self.is_tool:
            return json.dumps(example, ensure_ascii=False)
        call = {"id": "1", "type": "function", "function": {"name": "answer", "arguments": json.dumps(example)}}
        messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}]
        tokens = post(self.client, "/tokenize", messages=messages, **self.fields(schema, False))["tokens"]
        prompt = post(self.client, "/detokenize", tokens=tokens, skip_special_tokens=False)["prompt"]
        turn = prompt.split(QUESTION[0]["content"])[1]
        return turn[turn.index("<tool_call>") : turn.rindex("</tool_call>")]


@pytest.fixture(scope="module", params=["response_format", "json_calls", "qwen3_xml"])
def asker(request, tmp_path_factory):
    # The largest schemas need a longer context than the fixture has.
    model = shutil.copytree(TINY_MODEL, tmp_path_factory.mktemp("schemas") / "model")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 16384}
    (model / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens([VALUE_END])
    tokenizer.save(str(model / "tokenizer.json"))
    is_tool = request.param != "response_format"
    template = ROOT / f"tests/fixtures/templates/{request.param if is_tool else 'json_calls'}.jinja"
    with serve("--chat-template", template, model=model) as client:
        yield Asker(client, is_tool)


def test_the_collection_is_large_and_has_schemas_on_both_sides_of_the_strict_subset():
    distinct = {json.dumps(schema): is_in_strict_subset(schema) for schema, _ in SCHEMAS.values()}
    assert sum(distinct.values()) >= 100 and len(distinct) - sum(distinct.values()) >= 200


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_is_taken_and_enforced(asker, name):
    schema, _ = SCHEMAS[name]
    validator = jsonschema_rs.validator_for(schema, validate_formats=True)

    texts = []
    for strength, max_tokens in [(8, 300), (14, 300), (20, 3000)]:
        options = {"n": SAMPLES, "seed": 1, "temperature": 2, "max_tokens": max_tokens}
        more, ignored = asker.ask(schema, strict=False, logit_bias=asker.closing_bias(strength), **options)
        if len(texts := texts + more) >= SAMPLES // 2:
            break
    assert texts
    for text in texts:
        for error in validator.iter_errors(json.loads(text, parse_float=finite)):
            assert ignored & set(error.schema_path), (text, error.message)

    if ignored:
        assert not is_in_strict_subset(schema), ignored
        with pytest.raises(openai.BadRequestError) as refusal:
            asker.ask(schema, strict=True, max_tokens=1)
        keyword, path = re.search(r"`(\S+)` at #(\S*)", refusal.value.body["message"]).groups()
        for key in path.split("/")[1:]:
            schema = schema[int(key) if isinstance(schema, list) else key.replace("~1", "/").replace("~0", "~")]
        assert keyword in schema and (keyword in ignored or "unsatisfiable" in refusal.value.body["message"])
    else:
        assert asker.ask(schema, strict=True, max_tokens=1)[1] == set()


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_grammar_allows_a_value_that_the_library_accepts(asker, name):
    schema, example = SCHEMAS[name]
    if not jsonschema_rs.validator_for(schema, validate_formats=True).is_valid(example):
        assert name.startswith(("openai", "zod4-draft7")), "only closing the objects may rule an example out"
        return
    messages = [*QUESTION, {"role": "assistant", "content": asker.written(schema, example)}]
    continued = {"continue_final_message": True, "add_generation_prompt": False, "max_tokens": 40}
    [text], _ = asker.ask(schema, strict=False, messages=messages, **continued)
    assert json.loads(text) == example if asker.is_tool else not text

"""Real requests and their responses validate against the schemas in /openapi.json."""

import json
import urllib.request

import jsonschema
import pytest
from conftest import ROOT, TEMPLATE, serve

MODEL = ROOT / "tests/fixtures/qwen3-moe"
ALL = {"seed": 1, "top_k": 5, "n": 2, "max_tokens": 3, "trace": True, "return_sampling_mask": True}
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
REQUESTS = [
    ("/v1/completions", ALL | {"prompt": [[5, 6]], "echo": True, "logprobs": 2, "return_token_ids": True}),
    ("/v1/chat/completions", ALL | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2, "stop": ["x"]}),
    ("/generate", {"text": ["a"], "sampling_params": ALL, "return_logprob": True, "logprob_start_len": 0}),
    ("/generate", {"input_ids": [5], "sampling_params": {"max_new_tokens": 2}, "top_logprobs_num": 1}),
    ("/generate", {"input_ids": [[5, 6]], "return_routed_experts": [True], "routed_experts_start_len": -1}),
    ("/v1/completions", {"prompt": [5, 6], "return_routed_experts": True, "routed_experts_start_len": 1}),
    ("/tokenize", {"messages": MESSAGES}),
]


@pytest.fixture(scope="module")
def address():
    with serve("--chat-template", TEMPLATE, "--enable-return-routed-experts", model=MODEL) as client:
        yield client.address


@pytest.mark.parametrize(("route", "body"), REQUESTS)
def test_requests_and_responses_match_the_openapi_schemas(address, route, body):
    def call(route, body=None):
        return urllib.request.urlopen(address + route, body and json.dumps(body).encode()).read().decode()

    description = json.loads(call("/openapi.json"))
    operation = description["paths"][route]["post"]
    request_schema, response_schema = (
        jsonschema.Draft202012Validator(part["content"]["application/json"]["schema"] | description)
        for part in [operation["requestBody"], operation["responses"]["200"]]
    )
    request_schema.validate(body)
    response_schema.validate(json.loads(call(route, body)))
    assert not request_schema.is_valid(body | {"model": 1}) and not response_schema.is_valid({})
    if route != "/tokenize":
        for event in call(route, body | {"stream": True}).split("\n\n")[:-2]:
            response_schema.validate(json.loads(event.removeprefix("data: ")))

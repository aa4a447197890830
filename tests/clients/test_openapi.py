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
    ("/v1/completions", {"prompt": [5, 6], "max_tokens": 2, "logprob_token_ids": [7]}),
    ("/generate", {"input_ids": [5, 6], "return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": [7]}),
    ("/v1/score", {"messages": MESSAGES, "labels": ["a", [5, 6]]}),
    ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5, 6]}),
    ("/v1/embeddings", {"input": [[5, 6]], "dimensions": 4}),
    ("/v1/embeddings", {"input": "a", "encoding_format": "base64"}),
]
UNSTREAMED = ["/tokenize", "/v1/score", "/v1/embeddings"]


@pytest.fixture(scope="module")
def address():
    flags = ["--chat-template", TEMPLATE, "--enable-return-routed-experts", "--pooling", "last"]
    with serve(*flags, model=MODEL) as client:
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
    if route not in UNSTREAMED:
        for event in call(route, body | {"stream": True}).split("\n\n")[:-2]:
            response_schema.validate(json.loads(event.removeprefix("data: ")))

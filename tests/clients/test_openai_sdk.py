"""Tests through the official openai package."""

import json
from typing import Literal

import openai
import pytest
from conftest import serve
from pydantic import BaseModel, Field

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_chat_and_completions_answer(client):
    answer = client.chat.completions.create(model="test", messages=QUESTION, temperature=0, max_tokens=60)
    assert "Paris" in answer.choices[0].message.content
    assert [model.id for model in client.models.list()] == ["test"]
    chunks = client.completions.create(model="test", prompt="1, 2, 3,", temperature=0, stop="6, 7", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 4, 5, "


def test_the_accumulated_stream_is_the_unstreamed_answer(client):
    request = {"model": "test", "messages": QUESTION, "seed": 3, "n": 2, "max_tokens": 20, "logprobs": True}
    whole = client.chat.completions.create(**request, top_logprobs=3)
    with client.chat.completions.stream(**request, top_logprobs=3, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason
        assert ours.logprobs.content == theirs.logprobs.content
        spelled = b"".join(bytes(entry.bytes) for entry in theirs.logprobs.content).decode()
        assert spelled.removesuffix("<|im_end|>") == theirs.message.content


class Capital(BaseModel):
    city: str = Field(max_length=30)
    continent: Literal["Europe", "Asia", "Africa"]


def test_parse_returns_a_pydantic_model(client):
    answer = client.chat.completions.parse(model="test", messages=QUESTION, response_format=Capital, temperature=0)
    assert answer.choices[0].message.parsed.city == "Paris"


def test_errors_are_typed(client):
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=QUESTION)
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="test", messages=QUESTION, max_tokens=100_000)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "max_tokens")
    assert "This model's maximum context length is 8192 tokens" in caught.value.message
    impossible = {"allowed_token_ids": [2], "min_tokens": 1}
    with pytest.raises(openai.APIError, match="min_tokens"):
        list(client.chat.completions.create(model="test", messages=QUESTION, stream=True, extra_body=impossible))


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Paris", "Oslo"]
    days: int = Field(ge=1, le=7)


@pytest.mark.parametrize("template", ["qwen2.5", "qwen3", "qwen3.5-small"])
def test_a_forced_call_and_its_result_make_a_round_trip(qwen_files, template):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    request = {"model": "test", "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0, "max_tokens": 200}
    forced = {"type": "function", "function": {"name": "Weather"}}
    with serve("--chat-template", qwen_files / "templates" / f"{template}.jinja") as client:
        with client.chat.completions.stream(**request, messages=messages, tool_choice=forced) as stream:
            choice = stream.get_final_completion().choices[0]
        [call] = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        assert call.function.parsed_arguments == Weather(**json.loads(call.function.arguments))

        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 21 degrees."}]
        extra = {"return_token_ids": True}
        answer = client.chat.completions.create(**request, messages=messages, tool_choice="none", extra_body=extra)
        prompt = client.post(f"{client.address}/detokenize", body={"tokens": answer.prompt_token_ids}, cast_to=object)
        again = client.chat.completions.create(**request | {"max_tokens": 1}, messages=messages)
    history = prompt["prompt"].split("What is the weather in Paris?")[1]
    assert "Weather" in history and "<tool_response>\nIt is 21 degrees.\n</tool_response>" in history
    assert answer.choices[0].message.content and again.usage.prompt_tokens_details.cached_tokens > 0

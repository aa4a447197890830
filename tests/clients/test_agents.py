"""Each agent client completes a task with a tool call and its result, streamed and not.

SmolLM2-135M cannot do the task, so its turns are forced. If SCONCE_AGENT_MODEL names a model that can, that one is
served with the defaults, the clients get only a URL, a key and its name, and its answers must be right.
"""

import os
import random
import shlex
import socket
from contextlib import suppress
from unittest import mock

import pytest
from agent_clients import CLIENTS, Locker, Task
from conftest import MODEL, serve
from relay import confined_to, relay
from test_tokenizers import post

CAPABLE_MODEL = os.environ.get("SCONCE_AGENT_MODEL")
FLAGS = shlex.split(os.environ.get("SCONCE_AGENT_FLAGS", ""))
KEY = "key-of-the-tests"
# With a slash, as the default names have, since some clients read a provider from it.
NAME = "local/model"
# Some clients take an answer that runs into its limit for an error, so this ends it after a sentence.
SHORT_ANSWERS = """
[sampling]
seed = 1
temperature = 0
max_tokens = 200
stop = [".", "\\n\\n"]
"""
OFFLINE = {
    "ANTHROPIC_OPEN_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # It would read .env files otherwise.
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = tmp_path_factory.mktemp("agents") / "config.toml"
    config.write_text("" if CAPABLE_MODEL else SHORT_ANSWERS)
    with serve("--config", config, *FLAGS, model=CAPABLE_MODEL or MODEL, name=NAME, key=KEY) as server:
        yield server


@pytest.fixture
def proxy(server, tmp_path):
    """The relay for a client that has none of the user's settings, and can reach nothing else."""
    with (
        relay(server.address) as proxy,
        mock.patch.dict(os.environ, OFFLINE | {"HOME": str(tmp_path)}, clear=True),
        confined_to(proxy.address, server.address),
    ):
        yield proxy
        print(*(str(exchange)[:4000] for exchange in proxy.exchanges), sep="\n")


def prompt_of(server, exchange):
    """Sends a request again, and returns the text that the model saw."""
    limit = "max_output_tokens" if exchange.path == "/v1/responses" else "max_tokens"
    body = exchange.body | {limit: 1, "stream": False, "stream_options": None, "return_token_ids": True}
    return post(server, "/detokenize", tokens=post(server, exchange.path, **body)["prompt_token_ids"])["prompt"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_task_with_a_tool_is_completed(server, proxy, client, stream):
    run, route = CLIENTS[client]
    code = str(random.Random(f"{client} {stream}").randrange(10_000, 100_000))
    task = Task(proxy.address, KEY, NAME, stream, is_forced=not CAPABLE_MODEL, code=code)
    answer = run(task)
    print(task.calls, repr(answer))

    # Anthropic's runner first asks the server to hold the history, and sends all of it once that is refused.
    exchanges = [exchange for exchange in proxy.exchanges if "thread" not in exchange.body]
    # The clients retry by themselves, which must not hide an error.
    seen = {(exchange.path.split("?")[0], exchange.status, exchange.is_streamed) for exchange in exchanges}
    assert seen == {(route, 200, stream)}
    if CAPABLE_MODEL:
        assert Locker(hall="east", number=12) in task.calls
        # The thinking must not be in the answer. SmolLM3 sometimes writes a second closing tag, which is text.
        assert code in answer and "<think>" not in answer
    else:
        [call], [_, second] = task.calls, exchanges
        history = prompt_of(server, second).split("east hall?", 1)[1]
        written_call, result, _ = history.partition(task.tool(call.hall, call.number))
        assert result and f'"hall": "{call.hall}"' in written_call and f'"number": {call.number}' in written_call
        assert isinstance(answer, str) and answer


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_litellm_recognises_a_prompt_that_is_too_long(server, proxy, stream):
    import litellm

    context = server.models.list().data[0].max_model_len
    request = {"messages": [{"role": "user", "content": "word " * context}], "stream": stream}
    with pytest.raises(litellm.ContextWindowExceededError, match=f"maximum context length is {context} tokens"):
        list(litellm.completion(f"openai/{NAME}", base_url=f"{proxy.address}/v1", api_key=KEY, **request))


def test_a_connection_to_another_address_fails_the_test_even_if_its_error_is_swallowed(server):
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        pytest.raises(AssertionError, match="tried to reach"),
        confined_to(server.address),
        suppress(OSError),
    ):
        socket.create_connection(other.getsockname()).close()

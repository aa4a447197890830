"""The real Codex CLI runs a command for a model that recites its answers, and `openai`'s types accept the responses."""

import fcntl
import json
import secrets
import socket
import struct
import subprocess
import sys
from pathlib import Path

import codex_cli_bin
import pydantic
import pytest
from conftest import serve
from openai.types.responses import Response, ResponseStreamEvent
from relay import relay
from scripted_model import PARAMETERS, SECOND_TURN, write_model
from tokenizers import Tokenizer

CONFIG = """
model = "test"
model_provider = "sconce"
model_context_window = 65536
web_search = "disabled"
check_for_update_on_startup = false
otel.metrics_exporter = "none"
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false
features.view_image = false

[model_providers.sconce]
name = "sconce"
base_url = "{address}/v1"
wire_api = "responses"
env_key = "SCONCE_API_KEY"
request_max_retries = 0
stream_max_retries = 0
"""


def bring_up_loopback():
    set_flags, is_up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", is_up))


def run_codex(folder):
    """Runs inside the namespace."""
    bring_up_loopback()
    home, work, note = folder / "home", folder / "work", secrets.token_hex(8)
    home.mkdir()
    work.mkdir()
    (work / "note.txt").write_text(note)
    with serve(model=write_model(folder / "model"), key="secret") as client, relay(client.address) as proxy:
        (home / "config.toml").write_text(CONFIG.format(address=proxy.address))
        command = [codex_cli_bin.bundled_codex_path(), "exec", "--skip-git-repo-check", "--json", "Read the note."]
        environment = {"HOME": home, "CODEX_HOME": home, "PATH": "/usr/bin:/bin", "SCONCE_API_KEY": "secret"}
        options = {"cwd": work, "env": environment, "stdin": subprocess.DEVNULL, "timeout": 600}
        run = subprocess.run(command, check=False, capture_output=True, text=True, **options)
        assert run.returncode == 0, run.stdout + run.stderr
        assert [(exchange.path, exchange.status) for exchange in proxy.exchanges] == [("/v1/responses", 200)] * 2

        events = [json.loads(line) for line in run.stdout.splitlines()]
        items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
        assert (items["command_execution"]["exit_code"], items["command_execution"]["aggregated_output"]) == (0, note)
        assert items["agent_message"]["text"] == SECOND_TURN[1]

        # Codex reports the sums for its turn. The same requests, sent again, show their prompts.
        again = {"stream": False, "return_token_ids": True}
        bodies = [exchange.body | again for exchange in proxy.exchanges]
        prompts = [client.post("/responses", body=body, cast_to=object)["prompt_token_ids"] for body in bodies]
        first, second = map(Tokenizer.from_file(str(folder / "model/tokenizer.json")).decode, prompts)
        assert note not in first and note in second.partition("<tool_response>")[2]
        assert "<think>I need the note.</think>" in second
        usage = events[-1]["usage"]
        assert usage["input_tokens"] == sum(map(len, prompts))
        # The cache was empty for the first request.
        print(f"{usage['cached_input_tokens']} of {len(prompts[1])} tokens were cached")
        assert 0.9 * len(prompts[1]) <= usage["cached_input_tokens"] <= len(prompts[0])


def test_codex_runs_a_command_and_finds_its_first_prompt_in_the_cache(tmp_path):
    confined = ["unshare", "--user", "--map-root-user", "--net"]
    probe = subprocess.run([*confined, "true"], check=False, capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"the kernel refuses a network namespace, and Codex does not run without one: {probe.stderr}")
    subprocess.run([*confined, sys.executable, __file__, tmp_path], check=True)


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"tools": [{"type": "function", "name": "exec_command", "parameters": PARAMETERS}]}, "completed"),
        ({"tools": [{"type": "custom", "name": "exec_command"}], "max_output_tokens": 9}, "incomplete"),
        ({"top_logprobs": 2, "reasoning": {"effort": "low"}, "metadata": {"a": "b"}, "instructions": "a"}, "completed"),
    ],
)
def test_responses_and_events_fit_the_types_of_the_openai_package(tmp_path, fields, status):
    with serve(model=write_model(tmp_path / "model")) as client:
        request = {"model": "test", "input": "Read the note.", **fields}
        response = Response.model_validate_json(client.responses.with_raw_response.create(**request).text, strict=True)
        assert response.status == status and len(response.output) == 2
        assert client.responses.retrieve(response.id).to_dict() == response.to_dict()
        with client.responses.with_streaming_response.create(**request, stream=True) as stream:
            lines = [line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: ")]
        adapter = pydantic.TypeAdapter(ResponseStreamEvent)
        assert [adapter.validate_json(line, strict=True).type for line in lines][-1] == f"response.{status}"
        with client.responses.stream(**request) as stream:
            assert len(list(stream)) == len(lines)
        assert client.responses.input_tokens.count(model="test", input="a").input_tokens > 1
        client.responses.delete(response.id)


if __name__ == "__main__":
    run_codex(Path(sys.argv[1]))

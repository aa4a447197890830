"""Runs the release binary for tests that use real weights, real clients and transformers."""

import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("SCONCE_BINARY", ROOT / "target/release/sconce")
TINY_MODEL = ROOT / "tests/fixtures/qwen3"
TEMPLATE = ROOT / "tests/fixtures/templates/json_calls.jinja"


def tool(name):
    """The path of a command that is installed in this Python environment."""
    return Path(sys.executable).with_name(name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def metric(server, name):
    """The sum of a metric's series. A labelled counter has none until it first counts."""
    with urllib.request.urlopen(f"{server.address}/metrics") as response:
        lines = response.read().decode().splitlines()
    values = [float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{")]
    assert values or name.endswith("_total"), f"there is no metric {name}"
    return sum(values)


@contextmanager
def serve(*flags, model=MODEL, isa="", name="test", key=None):
    command = [BINARY, "serve", "--model", model, "--port", "0", "--served-model-name", name, *flags]
    command += ["--api-key", key] if key else []
    environment = os.environ | {"RUST_LOG": "sconce=debug", "SCONCE_ISA": isa}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        log = []
        reader = threading.Thread(target=log.extend, args=[process.stderr], daemon=True)
        try:
            for line in process.stderr:
                log.append(line)
                if "listening on " in line:
                    break
            assert "listening on " in log[-1], "".join(log)
            address = log[-1].split()[-1]
            reader.start()
            client = openai.OpenAI(base_url=f"{address}/v1", api_key=key or "none", max_retries=0)
            client.address, client.log, client.process = address, log, process
            yield client
        finally:
            process.kill()
            # The pipe is closed next, so its reader must have ended.
            if reader.is_alive():
                reader.join()


@pytest.fixture(scope="session")
def client():
    with serve() as client:
        yield client


@pytest.fixture(scope="session")
def qwen_files():
    """A folder with Qwen's tokenizer.json, tokenizer_config.json and templates/."""
    if "SCONCE_QWEN_FILES" not in os.environ:
        pytest.skip("SCONCE_QWEN_FILES is not set")
    return Path(os.environ["SCONCE_QWEN_FILES"])

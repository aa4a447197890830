"""Reads the code blocks of the manual, and runs them as a reader would: in order, with servers left running."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from conftest import BINARY, MODEL, ROOT, free_port, wait_until
from markdown_it import MarkdownIt

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# pip only checks that the packages are installed already, and curl fails on an HTTP error.
PRELUDE = """
set -euo pipefail
pip() { command pip "$@" --quiet --no-index; }
curl() { command curl --silent --fail-with-body "$@"; }
"""


@dataclass
class Block:
    place: str
    language: str
    code: str
    output: str | None = None
    """The `json` or `text` block that follows it."""

    def shows_an_error(self):
        return (self.output or "").startswith(("error:", '{"error"'))


def read_blocks(page):
    blocks = []
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "fence" and token.info in ["json", "text"]:
            assert blocks and blocks[-1].output is None, f"{page.name}:{token.map[0] + 1} is the output of nothing"
            blocks[-1].output = token.content
        elif token.type == "fence" and token.info in ["sh", "python", "toml"]:
            blocks.append(Block(f"{page.name}:{token.map[0] + 1}", token.info, token.content))
    return blocks


def matches(shown, real):
    """Whether an output is what the manual shows. That may leave out keys, round numbers, and cut text with `…`."""
    if isinstance(shown, dict):
        return isinstance(real, dict) and all(key in real and matches(shown[key], real[key]) for key in shown)
    if isinstance(shown, list):
        return isinstance(real, list) and len(shown) == len(real) and all(map(matches, shown, real))
    if isinstance(shown, float):
        return isinstance(real, int | float) and abs(shown - real) <= 0.0005
    if isinstance(shown, str):
        pattern = ".*".join(map(re.escape, shown.split("…")))
        return isinstance(real, str) and re.fullmatch(pattern, real, re.DOTALL) is not None
    return type(shown) is type(real) and shown == real


def output_matches(shown, real):
    try:
        return matches(json.loads(shown), json.loads(real))
    except ValueError:
        return matches(shown.strip(), real.replace("\r\n", "\n").strip())


def is_healthy(port, route):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/{route}").status == 200
    except OSError:
        return False


class Reader:
    """One page's folder, variables and servers. Each port of the manual is replaced by a free one."""

    def __init__(self, folder):
        self.folder, self.servers, self.names = folder, {}, {}
        self.ports = {port: free_port() for port in ["8000", "8001", "8002"]}
        for name in ["configs", "examples"]:
            (folder / name).symlink_to(ROOT / name)
        (folder / "bin").mkdir()
        (folder / "bin/sconce").symlink_to(Path(BINARY).resolve())
        self.environment = os.environ | {
            "PATH": os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HOME": str(folder),
            "SCONCE_PORT": self.ports["8000"],
        }

    def run(self, language, code, fails=False):
        """Returns what the block prints. It must fail if `fails` says so, and otherwise succeed."""
        code = re.sub(r"(?:(?<=:)|(?<=--port ))800[012]\b", lambda port: self.ports[port[0]], code)
        if fails:
            return self.shell(f"if {{ {code} }} 2>&1; then exit 1; fi")
        if language == "python":
            with chdir(self.folder), redirect_stdout(io.StringIO()) as output:
                exec(code, self.names)  # noqa: S102
            return output.getvalue()
        if language == "toml":
            (self.folder / "block.toml").write_text(code)
            port = free_port()
            self.start(f"sconce serve {MODEL} --config block.toml --port {port}")
            self.stop(port)
            return ""
        outputs = []
        for part in re.split(
            r"^((?:export|sconce serve|smg launch) .*\n)", code.replace("\\\n", ""), flags=re.MULTILINE
        ):
            if part.startswith("export "):
                name = part.split()[1].partition("=")[0]
                self.environment[name] = self.shell(f'{part}printf %s "${name}"')
            elif part.startswith(("sconce serve", "smg launch")):
                self.start(part.strip().removesuffix("&"))
            elif part.strip():
                outputs.append(self.shell(part))
        return "".join(outputs)

    def shell(self, code):
        options = {"cwd": self.folder, "env": self.environment, "stdin": subprocess.DEVNULL, "timeout": 900}
        run = subprocess.run(["bash", "-c", PRELUDE + code], check=False, capture_output=True, text=True, **options)
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout

    def start(self, command):
        """Starts a server in place of the one on its port, and waits until it is ready."""
        port = next(iter(re.findall(r"--port (\d+)", command)), self.ports["8000"])
        self.stop(port)
        if command.startswith("smg"):
            command += f" --prometheus-port {free_port()}"
        log = self.folder / f"{port}.log"
        with log.open("w") as file:
            options = {"cwd": self.folder, "env": self.environment, "stdout": file, "stderr": file}
            process = subprocess.Popen(["bash", "-c", f"exec {command}"], start_new_session=True, **options)
        self.servers[port] = process
        route = "readiness" if command.startswith("smg") else "health"
        wait_until(lambda: process.poll() is not None or is_healthy(port, route), seconds=900)
        assert process.poll() is None, log.read_text()

    def stop(self, port):
        if (process := self.servers.pop(port, None)) and process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait()

    def close(self):
        for port in list(self.servers):
            self.stop(port)

"""`sconce chat` in a pseudo-terminal, with real weights."""

import os
import signal

import pexpect
import tokenizers
from conftest import BINARY, MODEL, TEMPLATE, TINY_MODEL

SPEED = r"\x1b\[2m\d+ tokens at [\d.]+ tokens/s"


def chat(*arguments):
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    terminal = pexpect.spawn(
        str(BINARY), ["chat", *map(str, arguments)], env=environment, encoding="utf-8", timeout=120
    )
    terminal.expect("Ctrl-D")
    terminal.expect("> ")
    return terminal


def ask(terminal, keys):
    """Types a line, and returns what is printed after it."""
    terminal.send(keys + "\r")
    terminal.expect(SPEED)
    answer = terminal.before.split("\x1b[?2004l", 1)[1]
    terminal.expect("> ")
    return answer


def test_a_conversation_has_line_editing_history_and_memory():
    terminal = chat(MODEL, "--temperature", "0", "--max-tokens", "30")
    # Ctrl-A moves to the start of the line.
    paris = ask(terminal, "the capital of France?\x01What is ")
    assert "Paris" in paris
    assert "Paris" in ask(terminal, "Which city did you just name?")
    terminal.send("/clear\r")
    terminal.expect("forgotten")
    terminal.expect("> ")
    # The up arrow goes back through the three lines.
    assert ask(terminal, "\x1b[A" * 3) == paris
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_ctrl_c_stops_only_the_answer():
    terminal = chat(MODEL, "--temperature", "0", "--min-tokens", "4000")
    terminal.send("Name a colour.\r")
    terminal.expect(r"\x1b\[\?2004l[^a-z]*[a-z]")
    terminal.kill(signal.SIGINT)
    terminal.expect("stopped")
    terminal.expect("> ")
    terminal.send("/exit\r")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_the_models_text_cannot_command_the_terminal():
    escape = tokenizers.Tokenizer.from_file(str(TINY_MODEL / "tokenizer.json")).encode("\x1b").ids
    terminal = chat(TINY_MODEL, "--chat-template", TEMPLATE, "--allowed-token-ids", escape, "--max-tokens", "2")
    assert ask(terminal, "a").strip() == r"\u{1b}\u{1b}"
    terminal.close()

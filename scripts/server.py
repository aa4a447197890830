"""Starts a server for the scripts beside this file."""

import subprocess
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Server:
    url: str
    process: subprocess.Popen[str]


@contextmanager
def serve(binary: str, *flags: str) -> Iterator[Server]:
    with subprocess.Popen([binary, "serve", "--port", "0", *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            line = ""
            for line in process.stderr:
                if "listening on" in line:
                    break
            else:
                raise SystemExit(f"the server did not start: {line}")
            # The line comes once the server is ready. A full pipe would delay its exit.
            threading.Thread(target=deque, args=[process.stderr, 0], daemon=True).start()
            yield Server(line.split()[-1], process)
        finally:
            process.kill()

"""Starts a server for the scripts beside this file."""

import re
import subprocess
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Server:
    url: str
    process: subprocess.Popen[str]
    log: deque[str]
    """The most recent log lines since the server became ready."""

    def peak_mib(self) -> int:
        """The server's peak resident memory so far. This needs Linux."""
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0]) // 1024


@contextmanager
def serve(binary: str, *flags: str, memory_cap: int | None = None) -> Iterator[Server]:
    capped = ["prlimit", f"--data={memory_cap}"] if memory_cap else []
    with subprocess.Popen(
        [*capped, binary, "serve", "--port", "0", *flags], stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stderr
        log = deque[str](maxlen=100_000)
        reader = threading.Thread(target=log.extend, args=[process.stderr], daemon=True)
        try:
            line = ""
            for line in process.stderr:
                if "listening on" in line:
                    break
            else:
                raise SystemExit(f"the server did not start: {line}")
            # That line is logged once the server is ready. Keep draining the log, because a full pipe would delay the
            # exit.
            reader.start()
            yield Server(line.split()[-1], process, log)
        finally:
            process.kill()
            # The pipe is closed next, so its reader must have ended.
            if reader.is_alive():
                reader.join()

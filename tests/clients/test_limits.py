"""Short forms of the scripts that test the limits from both sides."""

import subprocess
import sys

from conftest import BINARY, ROOT


def run(script, *flags):
    subprocess.run([sys.executable, ROOT / "scripts" / script, "--binary", BINARY, *flags], check=True)


def test_the_largest_requests_harm_no_bystander():
    run("stress.py", "--seconds", "45", "--clients", "6")


def test_real_work_is_not_refused():
    run("large_requests.py", "--only", "rerank", "agent")

"""Short runs of the scripts that check that the limits are neither too loose nor too tight."""

import subprocess
import sys

from conftest import BINARY, ROOT


def run(script, *flags):
    subprocess.run([sys.executable, ROOT / "scripts" / script, "--binary", BINARY, *flags], check=True)


def test_the_largest_requests_do_not_affect_a_small_one():
    run("stress.py", "--seconds", "45", "--clients", "6")


def test_the_default_limits_allow_realistic_large_requests():
    run("large_requests.py", "--only", "rerank", "agent")

"""Start fresh Python processes."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start_python(*arguments):
    """Start a Python process that can import the tests."""
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)


def read_output(process):
    """Return the standard output of `process`. The timeout only turns a hang into a failure."""
    try:
        return process.communicate(timeout=600)[0]
    finally:
        process.kill()

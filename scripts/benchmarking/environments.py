"""Create a virtual environment for each peer, so that none becomes a dependency of this project."""

import os
import shutil
import subprocess
import sys
import venv
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from benchmarking.results import ROOT

CACHE_DIRECTORY = Path.home() / ".cache" / "quantizer"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def add_environments_argument(parser: ArgumentParser) -> None:
    default, help_text = CACHE_DIRECTORY / "peer-envs", "where the peers are installed (default: %(default)s)"
    parser.add_argument("--peer-envs", type=Path, default=default, metavar="DIRECTORY", help=help_text)


def install_peer(name: str, requirements: Sequence[str], directory: Path) -> Path:
    """Return the interpreter of a peer's environment under `directory`, installing the peer on first use."""
    root = directory.absolute() / name
    python = root / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    # Written last, so that an interrupted install is resumed.
    stamp = root / "installed.txt"
    if stamp.exists() and stamp.read_text().split() == list(requirements):
        return python
    print(f"Installing {name} in {root}", file=sys.stderr)
    uv = shutil.which("uv") or shutil.which("uv", path=Path(sys.executable).parent)
    if not python.exists():
        venv.create(root, with_pip=uv is None, symlinks=os.name != "nt")
    install = [str(python), "-m", "pip", "install"]
    if uv:  # Unlike pip it leaves the bytecode to the first import, which would then be timed.
        install = [uv, "pip", "install", "--compile-bytecode", "--python", str(python)]
    subprocess.run([*install, "--quiet", *requirements], check=True)
    stamp.write_text("\n".join(requirements))
    return python


def run_worker(python: Path, module: str, *arguments: str, directory: Path, threads: int = 1) -> None:
    """Run `module` in a fresh process whose working directory is `directory`, since peers leave files there."""
    inherited = [Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    environment = {
        **os.environ,
        **dict.fromkeys(("NNCF_CI", "ORT_DISABLE_TELEMETRY"), "1"),  # no telemetry
        **dict.fromkeys(_THREAD_VARIABLES, str(threads)),
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "scripts", *inherited])),
        # Quark builds an extension with the ninja of its own environment.
        "PATH": os.pathsep.join([str(python.parent), os.environ.get("PATH", "")]),
    }
    command = [python, "-m", module, *arguments]
    subprocess.check_output(command, cwd=directory, env=environment, stderr=subprocess.STDOUT, errors="replace")

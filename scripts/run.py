"""Sets up a virtual environment in this clone, then runs the demo or the tests. Any Python 3 with venv can start it.

python3 scripts/run.py demo [--model NAME]
python3 scripts/run.py test [PYTEST_ARGUMENTS]

The environment is .venv/, with the Python version in .python-version. uv creates it, and downloads that version if
the machine lacks it. uv itself is installed into .uv/.
"""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# By the name of the extra that each needs.
# With worksteal, each worker runs consecutive tests, which share fixtures, and none is idle at the end.
COMMANDS = {"demo": ["examples/demo.py"], "test": ["-m", "pytest", "-n", "2", "--dist", "worksteal"]}


def get_python_path(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run_checked(*command: object) -> None:
    """Run `command` in the clone, and exit with its status if it fails."""
    if status := subprocess.call([str(part) for part in command], cwd=ROOT):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the command")
    options = parser.parse_args()

    uv_python, python = get_python_path(ROOT / ".uv"), get_python_path(ROOT / ".venv")
    if not uv_python.exists():
        venv.create(ROOT / ".uv", with_pip=True)
    run_checked(uv_python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "uv")
    # The version is explicit, since `python -m uv` would otherwise prefer the interpreter that runs it.
    version = (ROOT / ".python-version").read_text().strip()
    run_checked(uv_python, "-m", "uv", "venv", "--quiet", "--allow-existing", "--python", version, ".venv")
    run_checked(uv_python, "-m", "uv", "pip", "install", "--python", python, "--editable", f".[{options.command}]")
    run_checked(python, *COMMANDS[options.command], *options.arguments)


if __name__ == "__main__":
    main()

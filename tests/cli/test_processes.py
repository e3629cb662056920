"""Tests of the command that need a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

from quantizer import load

ROOT = Path(__file__).parents[2]


def run_python(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=600)
    assert result.returncode == 0, result.stderr
    return result


def test_help_does_not_import_torch(project):
    result = run_python("-X", "importtime", "-m", "quantizer", "quantize", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "quantizer.cli.parser" in imported and "torch" not in imported
    assert "use only files that you trust" in " ".join(result.stdout.split())


def test_torchrun_shards_the_data_and_ignores_same_named_user_modules(project):
    for name in ("graph", "finetune", "calibration"):
        Path(f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = "--local-addr 127.0.0.1 -m quantizer quantize nets.py:small images --no-resize --no-onnx -o out"
    result = run_python(*torchrun.split(), *command.split())
    assert result.stdout.count("Wrote out") == 1
    assert load("out").report.samples == 12

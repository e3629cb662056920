import sys
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from quantizer.cli import main

MODELS = """
import torch
from torch import nn

def small():
    body = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))

def colours():
    "Its class is the brightest channel."
    model = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data = torch.eye(3).view(3, 3, 1, 1)
    return model

class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, 3)

    def forward(self, x):
        x = self.body(x).mean((2, 3))
        return self.head(x if x.abs().sum() > 0 else -x)

class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 3), nn.Linear(5, 3)

    def forward(self, a, b):
        return torch.tanh(self.left(a)) + self.right(b)

def broken():
    return 1 / 0

def nothing():
    return 3
"""


@dataclass
class CommandResult:
    code: int
    out: str
    err: str


def write_project(directory):
    """Write models, arrays, and four images each of reddish, greenish and bluish noise."""
    (directory / "nets.py").write_text(MODELS)
    random = np.random.default_rng(0)
    np.save(directory / "x.npy", random.normal(size=(12, 3, 8, 8)).astype(np.float32))
    for channel, name in enumerate(("a_red", "b_green", "c_blue")):
        (directory / "images" / name).mkdir(parents=True)
        for index in range(4):
            pixels = random.integers(0, 80, (8, 8, 3), dtype=np.uint8)
            pixels[..., channel] += 170
            Image.fromarray(pixels).save(directory / "images" / name / f"{name[2]}{index}.png")


@pytest.fixture
def project(tmp_path, monkeypatch):
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.fixture
def run(project, capsys):
    def run_command(line, *extra_arguments, code=0):
        try:
            exit_code = main([*line.split(), *extra_arguments])
        except SystemExit as exit:
            exit_code = exit.code
        result = CommandResult(exit_code, *capsys.readouterr())
        assert result.code == code, result
        return result

    return run_command

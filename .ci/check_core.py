"""Quantizes, saves and loads a small CNN with only the core dependencies, and checks the error on unseen inputs."""

import sys

import torch
from torch import nn

from quantizer import load, quantize

torch.manual_seed(0)
blocks = (nn.Sequential(nn.Conv2d(inputs, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()) for inputs in (3, 32))
model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * 7 * 7, 10)).eval().requires_grad_(False)
quantized = quantize(model, torch.randn(128, 3, 32, 32).split(8), progress=False)
quantized.save("out")

images = torch.randn(64, 3, 32, 32)
error = (quantized(images) - model(images)).norm() / model(images).norm()
assert 0 < error < 0.03, error
assert any(layer.finetuned for layer in quantized.report.layers)
assert torch.equal(load("out")(images), quantized(images))
print(f"Python {sys.version.split()[0]}, torch {torch.__version__}: relative error {error:.2%}")

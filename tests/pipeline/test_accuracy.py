"""Test accuracy: small networks trained on scikit-learn's digits, and evaluated on unseen digits."""

import functools

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from quantizer.finetune.layer_reconstruction import LayerReconstruction
from quantizer.graph.nodes import get_broadcast_shape
from tests.helpers import quantize
from tests.measure import compute_relative_error
from tests.nets import Net


def make_block(inputs, outputs, kernel, **options):
    return (
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


def make_cnn():
    body = [*make_block(1, 16, 3), *make_block(16, 16, 3, groups=16), *make_block(16, 32, 1)]
    body += [*make_block(32, 32, 3, groups=32, stride=2), *make_block(32, 32, 1)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 10))


def make_transformer():
    """Return an encoder in which each row of a digit is a token."""
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, activation="gelu", batch_first=True, norm_first=True)
    members = {
        "embed": nn.Linear(8, 32),
        "positions": nn.Parameter(0.3 * torch.randn(8, 32)),
        "head": nn.Linear(32, 10),
    }
    members["encoder"] = nn.TransformerEncoder(layer, 2, nn.LayerNorm(32), enable_nested_tensor=False)
    return Net(lambda m, x: m.head(m.encoder(m.embed(x[:, 0]) + m.positions).mean(1)), **members)


def unbalance_channels(model):
    """Scale the channels over a range of 100, as in fully trained depthwise networks, without changing the outputs."""
    if isinstance(model, nn.Sequential):
        pairs = [(model[i], model[i + 2].weight, 0 if model[i + 2].groups > 1 else 1) for i in (1, 4, 7, 10)]
    else:
        pairs = [(layer.norm1, layer.self_attn.in_proj_weight, 1) for layer in model.encoder.layers]
        pairs += [(layer.norm2, layer.linear1.weight, 1) for layer in model.encoder.layers]
    for norm, weight, axis in pairs:
        factors = torch.logspace(-1, 1, len(norm.weight))
        norm.weight.data, norm.bias.data = norm.weight.data * factors, norm.bias.data * factors
        weight.data /= factors.view(get_broadcast_shape(axis, weight.ndim))


@functools.cache
def train_model(make_model):
    """Return the model, calibration batches, and unseen digits with their labels."""
    torch.manual_seed(0)
    digits, order = load_digits(), torch.randperm(1797)
    x, y = torch.tensor(digits.images / 8 - 1).float()[order, None], torch.tensor(digits.target)[order]
    model = make_model().train()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=300)
    for batch in torch.randint(1200, (300, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
        schedule.step()
    unbalance_channels(model.eval().requires_grad_(False))
    return model, x[:256].split(32), x[1200:], y[1200:]


def evaluate_model(make_model, **options):
    """Return the relative error of the logits, and the accuracy loss in percentage points."""
    model, batches, x, y = train_model(make_model)
    expected, actual = model(x), quantize(model, batches, **options)(x)
    before, after = ((logits.argmax(1) == y).float().mean().item() for logits in (expected, actual))
    assert before > 0.95
    return compute_relative_error(actual, expected), 100 * (before - after)


# Training differs a little between processors, so the bounds have a margin. A stage's gain is a minimum ratio.
CASES = [
    (make_cnn, {}, 0.015, "equalization", 5),
    (make_cnn, {"target": "dpu"}, 0.035, "equalization", 4),
    (make_transformer, {}, 0.02, "equalization", 3),
    (make_cnn, {"weight_bits": 3}, 0.14, "refit", 1.1),
    (make_transformer, {"weight_bits": 3}, 0.037, "refit", 1.15),
]


@pytest.mark.parametrize(("make_model", "options", "bound", "stage", "gain"), CASES)
def test_error_bound_and_stage_gain(make_model, options, bound, stage, gain, monkeypatch):
    error, points_lost = evaluate_model(make_model, **options)
    assert error < bound and points_lost < 1.5
    if stage == "refit":
        monkeypatch.setattr(LayerReconstruction, "compute_shrinkage", lambda *statistics: 0)
    assert evaluate_model(make_model, **options, equalize=stage != "equalization")[0] > gain * error

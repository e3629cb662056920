"""The passes that restore the usual form of a transformer's layers."""

import math

import pytest
import torch
from torch import nn

from tests.helpers import build_checked, list_ops
from tests.nets import Net

ROOT = math.sqrt(2 / math.pi)
FUNCTIONS = {
    "power": (lambda x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x**3))), True),
    "products": (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), True),
    "erf": (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), True),
    "other constant": (lambda x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.045 * x**3))), False),
    "gate is returned": (lambda x: x * 0.5 * (gate := 1 + torch.erf(x / math.sqrt(2))) + gate, False),
    "two inputs": (lambda x: x.flip(1) * 0.5 * (1 + torch.erf(x / math.sqrt(2))), False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_gelu_is_fused(name):
    function, is_gelu = FUNCTIONS[name]
    model = Net(lambda m, x: function(m.layer(x)), layer=nn.Linear(8, 8))
    assert (list_ops(build_checked(model, 3 * torch.randn(4, 8))) == ["Linear", "Gelu"]) == is_gelu


@pytest.mark.parametrize("swaps_sizes", [False, True])
def test_reshapes_around_a_linear_layer_are_removed_if_they_cancel(swaps_sizes):
    def forward(m, x):
        sizes = (x.shape[1], x.shape[0]) if swaps_sizes else x.shape[:2]
        return m.layer(x.reshape(-1, 8)).view(*sizes, 6)

    network = build_checked(Net(forward, layer=nn.Linear(8, 6)), torch.randn(3, 3, 8), torch.randn(2, 3, 8))
    assert (list_ops(network) == ["Linear"]) != swaps_sizes

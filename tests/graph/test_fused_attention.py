"""Decomposed attention gives the same values and gradients as one kernel, unless an intermediate value is read."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from quantizer.graph import build, fused_attention
from quantizer.graph.fused_attention import find_attention_chains, fuse_attention
from tests.helpers import quantize
from tests.nets import Encoder, Net

FORMS = {
    "plain": lambda q, k, v, mask: scaled_dot_product_attention(q, k, v, scale=0.5),
    "causal": lambda q, k, v, mask: scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.5),
    "masked": lambda q, k, v, mask: scaled_dot_product_attention(q, k, v, mask > 0, scale=0.5),
    "handwritten": lambda q, k, v, mask: (q @ k.mT + mask).softmax(-1) @ v,
    "shared keys": lambda q, k, v, mask: (q @ k[:, :1].mT * 0.3).softmax(3) @ v[:, :1, :, :2],
}


@pytest.mark.parametrize("form", FORMS)
def test_fused_kernel_keeps_values_and_gradients(form, monkeypatch):
    monkeypatch.setattr(fused_attention, "MIN_SCORES", 0)
    size = random.Random(form).randint(3, 20)
    inputs = [*torch.randn(3, 2, 3, size, 4), torch.randn(2, 1, size, size)]
    network = build(Net(lambda m, *args: FORMS[form](*args)), tuple(inputs))
    (chain,), evaluated = find_attention_chains(network.nodes), []

    def evaluate(node, values):
        evaluated.append(node)
        return network.compute_node(node, values)

    results = []
    for exposed in ([], chain[-2:-1]):
        evaluated.clear()
        leaves = [x.clone().requires_grad_(index < 3) for index, x in enumerate(inputs)][: len(network.inputs)]
        with torch.enable_grad():
            (output,) = network.run(leaves, evaluate=fuse_attention(evaluate, [chain], exposed))
            results.append([output, *torch.autograd.grad(output.square().sum(), leaves[:3])])
        assert set(chain) & set(evaluated) == (set(chain) if exposed else set())
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("target", ["onnxruntime", "litert", "qnn"])
def test_fusion_does_not_change_the_reported_error(target, monkeypatch):
    model, data = Encoder().eval(), [(torch.randint(50, (8, 6)), torch.ones(8, 6, dtype=torch.bool)) for _ in range(4)]
    expected = quantize(model, data, target=target).report.error
    monkeypatch.setattr(fused_attention, "MIN_SCORES", 0)
    assert quantize(model, data, target=target).report.error == pytest.approx(expected, rel=0.2)

"""The op table, and the operations that each back end lacks."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from quantizer import reference
from quantizer.formats.onnx.any_type_ops import ANY_TYPE_TRANSLATIONS
from quantizer.formats.onnx.float_ops import FLOAT_TRANSLATIONS
from quantizer.graph import build
from quantizer.graph.nodes import get_broadcast_shape
from quantizer.graph.ops import BATCH_NORM, OPS, OPS_BY_FUNCTION, Kind, Op, get_op, key_by_op
from quantizer.reference.operations import KERNELS, make_table_kernel
from quantizer.vitis.files.naming import NODE_TYPES
from tests.helpers import quantize
from tests.nets import Net, make_chain, make_conv
from tests.samples import make_images

# ONNX passes missing ops to torch's exporter, the reference rejects them, and Vitis AI names them by a default rule.
MISSING_OPS = {
    "onnx": "narrow pixel_unshuffle upsample_bicubic2d upsample_trilinear3d",
    "reference": "div pixel_unshuffle upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_trilinear3d",
    "vitis": "elu mean neg silu",
}
SUPPORTED_OPS = {
    "onnx": {
        *FLOAT_TRANSLATIONS,
        *ANY_TYPE_TRANSLATIONS,
        BATCH_NORM,
    },  # the last is torch code, which the writer traces
    "reference": set(KERNELS),
    "vitis": {*NODE_TYPES, *(op for op in OPS.values() if op.kind is Kind.LAYOUT)},
}


@pytest.mark.parametrize("back_end", MISSING_OPS)
def test_missing_ops_of_each_back_end(back_end):
    missing = [name for name, op in OPS.items() if op.kind is not Kind.OTHER and op not in SUPPORTED_OPS[back_end]]
    assert sorted(missing) == MISSING_OPS[back_end].split()


def test_key_by_op_rejects_undefined_operation():
    with pytest.raises(KeyError, match="rellu"):
        key_by_op({"relu rellu": None})


def test_new_activation_needs_one_entry_per_back_end(monkeypatch, tmp_path):
    op = Op("softplus", "Softplus", Kind.ACTIVATION, active=(-6, math.inf))
    monkeypatch.setitem(OPS, op.name, op)
    monkeypatch.setitem(OPS_BY_FUNCTION, torch.ops.aten.softplus, op)
    monkeypatch.setitem(FLOAT_TRANSLATIONS, op, lambda w, x, beta, threshold: w.add_op("Softplus", x))
    monkeypatch.setitem(KERNELS, op, make_table_kernel(lambda x, beta, threshold: np.logaddexp(0, x)))
    monkeypatch.delattr("quantizer.formats.onnx.fallback_exporter.convert_to_onnx")
    model, x = make_chain(make_conv(), nn.Softplus(), make_conv(4)), 20 * make_images(16)
    q = quantize(model, [x], target="dpu", equalize=False)
    assert q.verify([x]).ok
    q.save(tmp_path)
    np.testing.assert_allclose(reference.run(tmp_path, x)[0], q(x), atol=q.parts[""].qparams["2"].scale)
    low, _ = quantize(model, [x], equalize=False).parts[""].qparams["0"].value_range
    assert -6.1 < low < 0 and model[0](x).min() < -20  # the range excludes the activation's flat region


FUNCTIONS = [
    *(torch.relu, torch.neg, F.leaky_relu, F.hardswish, torch.sigmoid),
    *(partial(pool, kernel_size=2) for pool in (F.max_pool2d, F.avg_pool2d, F.avg_pool3d)),
    lambda x: x.mean((2, 3)),
    lambda x: x.mean(1, keepdim=True),
    lambda x: x.mean(0),
    lambda x: x.permute(0, 2, 3, 1),
    lambda x: x.transpose(-1, 1),
    lambda x: F.pad(x, (1, 2)),
    lambda x: F.pad(x, (1, 2), value=1.0),
    lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("axis", [1, 2, 3])
def test_channel_axis_predicts_where_scales_commute(function, axis):
    x = torch.randn(2, 4, 6, 8)
    node = build(Net(lambda m, x: function(x)), x).operations[-1]
    output_axis, factors = get_op(node).channel_axis(node, axis), torch.rand(x.shape[axis]) + 0.5
    unscaled, scaled = function(x), function(x * factors.view(get_broadcast_shape(axis, 4)))
    candidates = [dim for dim in range(unscaled.ndim) if unscaled.shape[dim] == len(factors)]
    commuting = [
        dim
        for dim in candidates
        if torch.allclose(scaled, unscaled * factors.view(get_broadcast_shape(dim, unscaled.ndim)), atol=1e-5)
    ]
    assert commuting == ([] if output_axis is None else [output_axis])

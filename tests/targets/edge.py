"""Helpers for the tests of the fully integer targets."""

import random

import torch
from torch import nn

from quantizer.core.registry import find_target
from quantizer.export.files import export_parts
from quantizer.graph.nodes import get_name
from tests.export.common import calibrate_model
from tests.export.operations import CHANNELS, FunctionModule, draw_batch
from tests.nets import Net, make_conv


class ParallelOperations(nn.Module):
    """Applies each operation to the input itself, so that no rounding error is amplified. A model needs one layer."""

    def __init__(self, operations):
        super().__init__()
        self.operations = nn.ModuleList(x if isinstance(x, nn.Module) else FunctionModule(x) for x in operations)
        self.layer = nn.Conv2d(CHANNELS, CHANNELS, 1)

    def forward(self, x):
        return [*(operation(x) for operation in self.operations), self.layer(x)]


def export_operations(family, seed, target, bits, output_directory, is_selected=lambda operation, x: True):
    """Export the operations of `family` with up to two spatial axes. Return the model, its file and an input."""
    torch.manual_seed(seed)
    generator = random.Random(seed)
    x = draw_batch(4, generator.randint(9, 14), generator.randint(15, 19))
    model = ParallelOperations(op for op in family(generator) if op(x).ndim < 5 and is_selected(op, x))
    options = {"equalize": False, "ranges": "minmax", "overrides": {"*": {"activation_bits": bits}}}
    q = calibrate_model(model, [x], target=target, activation_bits=bits, **options)
    assert list(q.parts) == [""], q.report.uncaptured
    file_format = find_target(target).get_file_format()
    return q, export_parts(q.parts, output_directory / f"m{file_format.suffix}", file_format, check=None)[0], x


def find_mismatches(q, session, x, max_error, float_tolerance=1e-3):
    """Return the outputs that are biased, or differ from the simulation by more than `max_error` 8-bit scales.

    A float output may differ by `float_tolerance` times its largest magnitude.
    """
    network, mismatches = q.parts[""], {}
    for node, actual, expected in zip(network.outputs, session([x]), network.run([x]), strict=True):
        assert actual.shape == expected.shape, node.name
        qparams, abs_max = network.find_qparams(node), expected.abs().max().item()
        scale = qparams.scale * 2 ** (qparams.bits - 8) if qparams else float_tolerance * abs_max / max_error
        errors = (actual - expected).float() / scale
        if errors.abs().max() > max_error or errors.mean().abs() > max_error * (0.25 + 2 / errors.numel() ** 0.5):
            mismatches[get_name(node)] = (round(errors.abs().max().item(), 2), round(errors.mean().item(), 2))
    return mismatches


def build_detector():
    """Return a model that concatenates pixel boxes and scores from two levels, and caches anchors by input shape."""

    def forward(m, x):
        if m.shape != x.shape:
            m.shape, m.anchors = x.shape, torch.arange(x.shape[3]).float() + 0.5
        features, levels = m.stem(x).relu(), []
        for stride in (8, 16):
            boxes, scores = m.head(features).split(4, 1)
            joined = torch.cat([(4 * boxes + m.anchors) * stride, scores.sigmoid()], 1)
            levels.append(joined.flatten(2).transpose(1, 2))
            features = m.down(features).relu()
        return torch.cat(levels, 1)

    return Net(forward, stem=make_conv(3, 8), down=make_conv(8, 8), head=nn.Conv2d(8, 7, 1), shape=None)

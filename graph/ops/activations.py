"""Unary elementwise functions."""

import math
from dataclasses import replace
from typing import Any

from quantizer.graph.nodes import get_argument, is_constant
from quantizer.graph.ops.definition import Kind, Op, Trait, define_op, preserve_axis


def _define_activation(name: str, low: float = -math.inf, high: float = math.inf, **fields: Any) -> Op:
    return define_op(name, Kind.ACTIVATION, active=(low, high), **fields)


_RECTIFIER = Trait.RECTIFIES | Trait.PRESERVES_SMALL
RELU = _define_activation("relu", 0, traits=_RECTIFIER | Trait.PRESERVES_QPARAMS, channel_axis=preserve_axis)
CLIP = _define_activation("hardtanh", traits=Trait.PRESERVES_SMALL, label="Clip")
# A clip from 0 to 6. It commutes with a channel scale only while the channel stays below 6, which equalization ensures.
RELU6 = replace(CLIP, label="Relu6", traits=_RECTIFIER, channel_axis=preserve_axis)
LEAKY_RELU = _define_activation("leaky_relu", channel_axis=preserve_axis)
PRELU = _define_activation(
    "prelu", label="PRelu", channel_axis=lambda node, axis: axis if is_constant(get_argument(node, 1)) else None
)
_define_activation("neg", channel_axis=preserve_axis)
SIGMOID = _define_activation("sigmoid", -7, 7, traits=Trait.GATES)
HARDSIGMOID = _define_activation("hardsigmoid", -3, 3, traits=Trait.GATES, label="HardSigmoid")
HARDSWISH = _define_activation("hardswish", -3, traits=Trait.RELU_LIKE, label="HardSwish")
SILU = _define_activation("silu", -7, traits=Trait.RELU_LIKE)
MISH = _define_activation("mish", -7, traits=Trait.RELU_LIKE)
GELU = _define_activation("gelu", -4, traits=Trait.RELU_LIKE)
TANH = _define_activation("tanh", -4, 4)
ELU = _define_activation("elu", -6)

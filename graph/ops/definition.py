"""The fields of an operation's definition, and the registry of definitions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any

import torch
from torch.fx import Node

from quantizer.graph.nodes import get_metadata


class Kind(Enum):
    WEIGHTED = auto()  # a convolution or linear layer whose parameters are constants
    MATMUL = auto()  # a product of two activations
    ACTIVATION = auto()  # a unary elementwise function
    ELEMENTWISE = auto()  # combines tensors element by element
    MAX_POOL = auto()
    AVERAGE = auto()
    CONCAT = auto()
    RESAMPLE = auto()  # pads or resizes
    LAYOUT = auto()  # moves or selects elements
    OTHER = auto()


class Trait(Flag):
    PRESERVES_QPARAMS = auto()  # each output element is zero or an element of the first input
    RECTIFIES = auto()  # it only clips, from zero upwards, so the quantizer after it can replace it
    RELU_LIKE = auto()  # it is ReLU far from zero, and smooth near it
    GATES = auto()  # its results lie between 0 and 1, and usually multiply another tensor
    PRESERVES_SMALL = auto()  # a small result needs small inputs, unlike that of a mean or a difference
    AMPLIFIES_SMALL = auto()  # its slope grows without bound towards zero
    PRESERVES_OFFSET = auto()  # it may come between a large offset and its removal
    CASTS = auto()
    DISCONTINUOUS = auto()  # its float result is piecewise constant
    COMPARES = auto()
    SELECTS = auto()  # it returns indices that it selects by value
    SORTS = auto()
    READS_SIZES_ONLY = auto()
    NONE = 0


@dataclass(frozen=True, eq=False)
class Op:
    """An operation's definition. `get_argument` reads its arguments by their names in its schema or signature."""

    name: str  # in ATen
    label: str  # in reports, overrides and manifests. Related operations share one
    kind: Kind = Kind.OTHER
    traits: Trait = Trait.NONE
    active: tuple[float, float] = (-math.inf, math.inf)  # the input range outside which the output is nearly constant
    rank: int = 0  # the number of trailing dimensions that a pool or a resize works on
    # Maps a channel axis of the first input to the result's. None unless the op commutes with positive channel scales.
    channel_axis: Callable[[Node, int], int | None] = lambda node, axis: None
    macs: Callable[[Node], int] = lambda node: get_metadata(node).macs  # by default, the recorded count
    # Of an embedding or a recurrent layer: the matrices that can be stored as integers, with a scale for each row.
    matrices: Callable[[Node], list[Node]] = lambda node: []


OPS: dict[str, Op] = {}  # by name
OPS_BY_FUNCTION: dict[Any, Op] = {}
EXTERNAL_OPS: dict[str, Op] = {}  # by "library.name", since the library may not have been imported
SAVED_FUNCTIONS: dict[str, Callable[..., Any]] = {}  # this package's functions, by their names in a manifest


def make_label(name: str) -> str:
    return name.title().replace("_", "")


def define_op(name: str, kind: Kind = Kind.OTHER, traits: Trait = Trait.NONE, label: str = "", **fields: Any) -> Op:
    """Define the ATen operation `name`, in all its overloads."""
    assert name not in OPS, f"{name} is defined twice"
    op = Op(name, label or make_label(name), kind, traits, **fields)
    OPS[name] = OPS_BY_FUNCTION[getattr(torch.ops.aten, name)] = op
    return op


def define_external_ops(library: str, names: str, traits: Trait = Trait.NONE) -> tuple[Op, ...]:
    """Define each of the space-separated `names` as an operation of another `library`, such as torchvision."""
    for name in names.split():
        OPS[name] = EXTERNAL_OPS[f"{library}.{name}"] = Op(name, make_label(name), traits=traits)
    return tuple(OPS[name] for name in names.split())


def define_ops(names: str, *settings: Any, **fields: Any) -> tuple[Op, ...]:
    """Call `define_op` for each of the space-separated `names`."""
    return tuple(define_op(name, *settings, **fields) for name in names.split())


def computes[T](op: Op, saved_name: str) -> Callable[[T], T]:
    """Register the decorated function as an implementation of `op`. It must be plain torch code, so that it exports.

    Manifests store `saved_name` and the names of the keyword-only parameters, so neither may change.
    """

    def register(function: Any) -> Any:
        OPS.setdefault(op.name, op)
        OPS_BY_FUNCTION[function], SAVED_FUNCTIONS[saved_name] = op, function
        return function

    return register


def key_by_op[T](table: Mapping[str, T]) -> dict[Op, T]:
    """Key a back end's `table` by definition. A key holds space-separated names; an undefined one raises KeyError."""
    return {OPS[name]: value for names, value in table.items() for name in names.split()}


def preserve_axis(node: Node, axis: int) -> int:
    return axis

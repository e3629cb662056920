"""Pools and resizes."""

from functools import partial

from torch.fx import Node

from quantizer.graph.nodes import get_argument, get_first_input, get_shape
from quantizer.graph.ops.definition import Kind, Op, Trait, define_op


def _define_ranks(names: str, kind: Kind, label: str, traits: Trait = Trait.NONE, first: int = 1) -> tuple[Op, ...]:
    """Define one operation per spatial rank, from `first` on. Each commutes with scales on any earlier axis."""

    def map_axis(rank: int, node: Node, axis: int) -> int | None:
        return axis if axis < len(get_shape(node)) - rank else None

    return tuple(
        define_op(f"{name}{rank}d", kind, traits, label, rank=rank, channel_axis=partial(map_axis, rank))
        for rank, name in enumerate(names.split(), first)
    )


def _map_reduction_axis(node: Node, axis: int) -> int | None:
    rank = len(get_shape(get_first_input(node)))
    dims = [dim % rank for dim in (get_argument(node, "dim") if len(node.args) > 2 else None) or range(rank)]
    return None if axis in dims else axis if get_argument(node, "keepdim") else axis - sum(dim < axis for dim in dims)


MAX_POOLS = _define_ranks("max_pool " * 3, Kind.MAX_POOL, "MaxPool", Trait.PRESERVES_QPARAMS)
AVG_POOLS = _define_ranks("avg_pool " * 3, Kind.AVERAGE, "AvgPool")
ADAPTIVE_POOLS = _define_ranks("adaptive_avg_pool " * 3, Kind.AVERAGE, "AdaptiveAvgPool")
ADAPTIVE_MAX_POOLS = tuple(define_op(f"adaptive_max_pool{rank}d") for rank in (1, 2, 3))  # they return indices too
MEAN = define_op("mean", Kind.AVERAGE, Trait.PRESERVES_OFFSET, channel_axis=_map_reduction_axis)
MAXIMUM = define_op("amax", traits=Trait.PRESERVES_OFFSET, channel_axis=_map_reduction_axis)
AVERAGES = (*AVG_POOLS, *ADAPTIVE_POOLS, MEAN)
RESIZES = _define_ranks("upsample_linear upsample_bilinear upsample_trilinear", Kind.RESAMPLE, "Resize")
RESIZES += _define_ranks("upsample_bicubic", Kind.RESAMPLE, "Resize", first=2)
NEAREST_RESIZES = _define_ranks("upsample_nearest " * 3, Kind.RESAMPLE, "ResizeNearest", Trait.PRESERVES_QPARAMS)

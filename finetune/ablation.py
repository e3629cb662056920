"""Measure the error of single quantizers, by running the float network with only them enabled."""

import heapq
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from quantizer.calibration.calibrate import CalibrationResult
from quantizer.calibration.float_outputs import MAX_ESTIMATE_MACS
from quantizer.calibration.prepare import FloatLayer
from quantizer.core.qparams import Grid
from quantizer.core.spec import TensorSpec
from quantizer.finetune.chunked_fitting import count_chunk_outputs
from quantizer.finetune.solvers.rounding import compute_covering_scale
from quantizer.graph.batching import RunFunction
from quantizer.graph.compact_matrix import MatrixStorage, Rows
from quantizer.graph.layers import expand_to_columns, from_matrix, get_channel_axis, get_matrix_shape, to_rows
from quantizer.graph.nodes import get_argument, get_broadcast_shape, get_first_input, get_name, get_shape
from quantizer.graph.ops import fake_quantize_rows
from quantizer.resources.process_group import ProcessGroup
from quantizer.streaming.closed_loop import ClosedLoop

_MAX_SPLITS = 20
_FIRST_EDGES = (1, 3)  # the quantizers with the largest estimates start in small groups
_MIN_MEAN_ROWS = 4


class Quantizer(NamedTuple):
    node: Node
    of_weights: bool  # or else of the node's output


@dataclass(frozen=True)
class Ablation:
    """Runs the float network with some quantizers enabled. Low-bit ones get 8 bits: the user chose their error."""

    calibration: CalibrationResult
    scales: Tensor  # of equalization
    qparams: Mapping[Node, Grid]
    originals: Mapping[str, FloatLayer]
    ranks: ProcessGroup
    run_macs: float = MAX_ESTIMATE_MACS  # limits the samples of one measurement
    closed_loop: ClosedLoop | None = None  # if set, errors are measured over streams

    def get_bits(self, quantizer: Quantizer) -> int:
        annotation = self.calibration.annotation
        return (annotation.weight_bits if quantizer.of_weights else annotation.tensor_bits)[quantizer.node]

    def measure_error(self, quantizers: Collection[Quantizer], bits: int = 8) -> float:
        """Return the output error with only `quantizers` enabled, whose activations get at least `bits` bits."""
        network = self.calibration.network
        quantize_weight = cache(self._quantize_weight) if self.closed_loop else self._quantize_weight  # for many steps

        def evaluate(node: Node, values: Mapping[Node, Any]) -> Any:
            value = network.compute_node(node, values)
            if Quantizer(node, of_weights=True) in quantizers:
                inputs = {**values, get_argument(node, "weight"): quantize_weight(node)}
                inputs[get_first_input(node)] = self._quantize_input(node, values[get_first_input(node)])
                value = _correct_mean(network.compute_node(node, inputs), value, get_channel_axis(node))
            return self._quantize(node, value, bits) if Quantizer(node, of_weights=False) in quantizers else value

        return self._estimate_error(partial(network.run, evaluate=evaluate))

    @cached_property
    def clipping_error(self) -> float:
        """The output error if each quantized tensor is clipped to its range, and nothing is rounded.

        It runs every held-out sample, since a single one may be clipped.
        """

        def clip_values(tensor: Node, x: Tensor) -> Tensor:
            scales, (low, high) = self._broadcast_scales(tensor, x), self.qparams[tensor].value_range
            return x.clamp(low / scales, high / scales)

        hooks = {tensor: partial(clip_values, tensor) for tensor in self.qparams}
        return self.calibration.float_outputs.measure_error(partial(self.calibration.network.run, hooks=hooks)).error

    def find_sensitive_quantizers(
        self, quantizers: Sequence[Quantizer], min_error: float, min_first_error: float
    ) -> tuple[dict[Quantizer, float], float]:
        """Return the quantizers that alone cause more than `min_error`, the worst first, and the others' error.

        The group with the largest error is bisected repeatedly, so a harmless group costs one run. The search ends at
        once if no group causes more than `min_first_error`.
        """

        def measure_group(start: int, end: int) -> tuple[float, int, int]:
            return -self.measure_error(set(quantizers[start:end])), start, end

        edges = sorted({min(edge, len(quantizers)) for edge in (0, *_FIRST_EDGES, len(quantizers))})
        groups = sorted(itertools.starmap(measure_group, itertools.pairwise(edges)))
        found: dict[Quantizer, float] = {}
        split_count = 0
        while groups and -groups[0][0] > (min_error if found else min_first_error) and split_count < _MAX_SPLITS:
            error, start, end = heapq.heappop(groups)
            if end - start == 1:
                found[quantizers[start]] = -error
                continue
            split_count += 1
            for half in ((start, (start + end) // 2), ((start + end) // 2, end)):
                heapq.heappush(groups, measure_group(*half))
        worst_first = dict(sorted(found.items(), key=lambda item: -item[1]))
        return worst_first, math.hypot(*(error for error, _, _ in groups))

    def measure_centered_error(self, tensor: Node, offsets: Tensor) -> float:
        """Return the output error with only `tensor` quantized, over the range of its values minus `offsets`."""
        network, observer = self.calibration.network, self.calibration.observers[tensor]
        scales, scale = self._get_scales(tensor).float(), self.compute_centered_scale(tensor)
        shape = get_broadcast_shape(observer.axis or 0, len(get_shape(tensor)))
        scales, offsets = (scale / scales).view(shape), offsets.view(shape)

        def quantize_centered(x: Tensor) -> Tensor:
            return ((x - offsets.to(x)) / scales.to(x)).round_().mul_(scales.to(x)).add_(offsets.to(x))

        return self._estimate_error(partial(network.run, hooks={tensor: quantize_centered}))

    def compute_centered_scale(self, tensor: Node) -> float:
        """Return the scale that covers `tensor` once each channel's range is centered on zero."""
        observer, bits = self.calibration.observers[tensor], max(8, self.qparams[tensor].bits)
        return max(((observer.high - observer.low) * self._get_scales(tensor).float()).max().item(), 1e-30) / 2**bits

    def measure_weight_only_error(self, layer: Node) -> float:
        """Return the output error with only the layer's weights quantized, free of the integer kernel's limits."""
        annotation = replace(self.calibration.annotation, in_float={layer}, dynamic={})
        ablation = replace(self, calibration=replace(self.calibration, annotation=annotation))
        return ablation.measure_error({Quantizer(layer, of_weights=True)})

    def _estimate_error(self, run: RunFunction) -> float:
        if self.closed_loop:
            return self.closed_loop.estimate_error(run)
        return self.calibration.float_outputs.estimate_error(run, self.run_macs)

    def _get_scales(self, tensor: Node) -> Tensor:
        return self.scales[self.calibration.scale_groups.get_scale_indices(tensor)]

    def _broadcast_scales(self, tensor: Node, x: Tensor) -> Tensor:
        """Return the equalization scales of `tensor`, shaped to multiply its value `x`."""
        scales, axis = self._get_scales(tensor).to(x), self.calibration.scale_groups.get_axis(tensor)
        return scales[0] if axis is None else scales.view(get_broadcast_shape(axis, x.ndim))

    def _quantize(self, tensor: Node, x: Tensor, min_bits: int) -> Tensor:
        qparams, scales = self.qparams[tensor], self._broadcast_scales(tensor, x)
        bits = max(min_bits, qparams.bits)
        ratio = 2 ** (bits - qparams.bits)
        qparams = replace(qparams, scale=qparams.scale / ratio, zero_point=qparams.zero_point * ratio, bits=bits)
        return qparams.fake_quantize(x * scales, overwrite=True).div_(scales)

    def _quantize_input(self, layer: Node, x: Tensor) -> Tensor:
        """Quantize `x` if `layer` is dynamic. That counts as part of its weights, since both have the same fallback."""
        if (spec := self.calibration.annotation.dynamic.get(layer)) is None:
            return x
        original = self.originals[get_name(layer)]
        scales, offsets = (
            original.input_scales.to(x),
            0 if original.input_offsets is None else original.input_offsets.to(x),
        )
        return fake_quantize_rows((x - offsets) * scales, spec.symmetric, spec.block_size) / scales + offsets

    def _quantize_weight(self, layer: Node) -> Tensor:
        spec, original = self.calibration.annotation.get_weight_spec(layer, 8), self.originals[get_name(layer)]
        weight = self.calibration.network.get_constant(get_argument(layer, "weight"))
        if spec.per_channel and count_chunk_outputs(layer) < get_matrix_shape(layer)[1]:
            return _RoundingStorage(original, spec, weight).to_matrix()
        return _round_weight(original, spec)


class _RoundingStorage(MatrixStorage):
    """The weights of a large head, which are rounded as they are read."""

    def __init__(self, original: FloatLayer, spec: TensorSpec, weight: Tensor) -> None:
        super().__init__(weight.shape, weight.device)
        self._original, self._spec = original, spec

    def read_rows(self, rows: Rows) -> Tensor:
        assert isinstance(rows, slice), "only an embedding reads rows by index"
        return _round_weight(self._original.select_outputs(rows), self._spec)


def _round_weight(original: FloatLayer, spec: TensorSpec) -> Tensor:
    matrix, layer = original.compute_matrix(), original.node
    scale = compute_covering_scale(matrix, spec)
    rounded = spec.quantize(matrix, scale).mul_(scale).div_(original.gains.to(matrix).view(len(matrix), -1, 1))
    return from_matrix(layer, rounded.mul_(expand_to_columns(layer, original.input_scales.to(matrix))))


def _correct_mean(actual: Tensor, expected: Tensor, axis: int) -> Tensor:
    """Return `actual` minus its mean error in each channel, which a layer's bias would absorb."""
    errors = to_rows(actual - expected, axis)
    if len(errors) < _MIN_MEAN_ROWS:
        return actual
    return actual - errors.mean(0).view(get_broadcast_shape(axis, actual.ndim))

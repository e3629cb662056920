"""Quantize the weights of embeddings and recurrent layers. The layer-wise reconstruction then corrects their error."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.calibrate import CalibrationResult
from quantizer.core.decisions import Decision, DecisionKind, make_decisions
from quantizer.core.qtensor import QuantizedTensor
from quantizer.core.quantized_network import QuantizedNetwork, dequantize_constant
from quantizer.core.spec import TensorSpec
from quantizer.data.samples import MicroBatch, Samples
from quantizer.finetune.fitting import LayerErrors, to_quantized_matrix
from quantizer.finetune.moments import HeadMoments, Moments
from quantizer.finetune.solver_config import PRESETS, SolverConfig
from quantizer.finetune.solvers.blocks import round_blocks_with_hessian, round_without_data
from quantizer.finetune.solvers.gptq import choose_initial_scale, round_with_hessian
from quantizer.finetune.solvers.ridge import Hessian, make_damped_hessian
from quantizer.finetune.solvers.rounding import RoundedMatrix, concatenate_matrices, enforce_pair_limit
from quantizer.graph.compact_matrix import scale_columns
from quantizer.graph.layers import is_standard_recurrent
from quantizer.graph.nodes import get_argument, get_first_input, get_name, get_shape
from quantizer.graph.ops import LSTM, RECURRENT, dynamic_lstm, get_matrices, get_op, static_lstm, use_dynamic_lstm
from quantizer.graph.patterns import is_all_zeros
from quantizer.resources.process_group import ProcessGroup

MAX_KERNEL_ERROR = 0.05  # at the output, from the rounding in one integer LSTM kernel
_STATE_HEADROOM = 1.2
_MAX_SAMPLES = 128  # each gives a row for every time step
CHUNK_ELEMENTS = 2**22  # weights of a table that are rounded at once
_SAMPLE_STRIDE = 4  # the sample of a table with several chunks has this many times fewer rows than one
_NO_KERNEL = "the target has no integer kernel for them"
_INACCURATE_KERNEL = "the integer kernel would round their inputs too coarsely"


def can_use_lstm_kernel(annotation: Annotation, node: Node) -> bool:
    """Return whether the target's integer LSTM kernel supports `node`: padded sequences, and no projection.

    A static kernel also needs an 8-bit input and initial states of zero, and does not return its cell state.
    """
    kernel = annotation.target.lstm_kernel
    if kernel is None or node.target is not torch.ops.aten.lstm.input:
        return False
    if kernel.is_static:
        tensor = annotation.find_quantized_tensor(get_first_input(node)) or node
        is_8_bit = node in annotation.integer_ops and annotation.tensor_bits[tensor] == 8
        starts_at_zero = all(is_all_zeros(annotation.network, state) for state in get_argument(node, "hx"))
        if not is_8_bit or not starts_at_zero or any(get_argument(item, 1) == 2 for item in node.users):
            return False
    return node not in annotation.in_float and is_standard_recurrent(node)


def round_matrix_data_free(matrix: Tensor, spec: TensorSpec) -> QuantizedTensor:
    return _round_chunks(_split_rows(matrix, spec), spec)


class WeightOnlyLayers:
    """The embeddings and recurrent layers of a network. The calls that share their weights form one group."""

    def __init__(self, calibration: CalibrationResult, samples: Samples, ranks: ProcessGroup) -> None:
        self._annotation, self._network = calibration.annotation, calibration.network
        self._heads = {get_argument(x, "weight"): x for x in calibration.scale_groups.heads}
        self._calibration = calibration
        self._outputs, self._samples, self._ranks = calibration.float_outputs, samples, ranks
        groups: dict[tuple[Node, ...], list[Node]] = {}
        for node in self._annotation.weight_only:
            groups.setdefault(tuple(get_matrices(node)), []).append(node)
        self._groups = list(groups.values())

    def measure_8_bit_errors(self) -> dict[Node, float]:
        """Return each node's part of the squared output error that data-free rounding of its group causes."""
        errors: dict[Node, float] = {}
        for group in self._groups:
            spec = self._annotation.get_weight_spec(group[0], 8)
            rounded = {x: round_matrix_data_free(self._network.get_constant(x), spec) for x in get_matrices(group[0])}
            errors |= dict.fromkeys(group, self._measure_error(group, rounded, None) ** 2 / len(group))
        return errors

    def fit(
        self, quantized: QuantizedNetwork, finetune: str | None, heads: HeadMoments, scales: Tensor
    ) -> tuple[dict[str, LayerErrors], list[Decision]]:
        """Set the integer matrices and the LSTM kernels of `quantized`, and return the errors by node name.

        A table is fitted as its tied head, whose inputs `heads` describes. It takes their equalization
        `scales`, which the lookups undo.
        """
        annotation, nodes, errors = self._annotation, quantized.index_by_name(), {}
        batches = self._samples.select_batches(_MAX_SAMPLES / self._ranks.world_size)
        fitted = self._collect_moments(batches) | heads.select_moments(annotation, held_out=False) if finetune else {}
        held_out = self._collect_moments(self._outputs.batches) | heads.select_moments(annotation, held_out=True)
        column_scales = {}
        for table, head in self._heads.items():
            column_scales[table] = scales[self._calibration.scale_groups.get_input_scale_indices(head)].float()
            for moments in filter(None, (fitted, held_out)):
                moments[table] = moments[table].rescale(
                    column_scales[table], self._calibration.estimate_lookup_variance(head)
                )
        float_names: dict[str, list[str]] = {_NO_KERNEL: [], _INACCURATE_KERNEL: []}
        for group in self._groups:
            spec, lstm_kernel = annotation.get_weight_spec(group[0]), annotation.target.lstm_kernel
            is_supported = all(can_use_lstm_kernel(annotation, node) for node in group)
            kernel = self._select_kernel(group, [fitted, held_out]) if is_supported else None
            if kernel and lstm_kernel:
                spec = replace(lstm_kernel.weights, bits=spec.bits)
            elif get_op(group[0]) in RECURRENT and group[0] not in annotation.in_float | annotation.integer_ops:
                float_names[_INACCURATE_KERNEL if is_supported else _NO_KERNEL].append(get_name(group[0]))
            rounded, squares = {}, torch.zeros(3, dtype=torch.float64)
            for constant in get_matrices(group[0]):
                result = self._round_matrix(
                    constant, spec, fitted.get(constant), held_out.get(constant), finetune, column_scales.get(constant)
                )
                rounded[constant], matrix_squares = self._ranks.broadcast(result)
                quantized.set_matrix(nodes[get_name(constant)], rounded[constant])
                squares += torch.tensor(matrix_squares)
            before, after = (squares[1:] / squares[0].clamp_min(1e-60)).sqrt().tolist()
            contribution = self._measure_error(group, rounded, kernel, column_scales) ** 2 / len(group)
            for name in map(get_name, group):
                if kernel:
                    self._install_kernel(quantized, nodes[name], kernel)
                errors[name] = LayerErrors(0.0, before, before, after, after < before, contribution)
        kind = DecisionKind.WEIGHTS_ONLY
        return errors, [x for why, names in float_names.items() for x in make_decisions(kind, names, why=why)]

    def _select_kernel(self, group: Sequence[Node], moments: Sequence[Mapping[Node, Moments]]) -> partial[Any] | None:
        """Return a simulation of the target's LSTM kernel, or None if its error exceeds `MAX_KERNEL_ERROR`."""
        kernel: partial[Any] = partial(dynamic_lstm, per_sample=True)
        if self._annotation.target.lstm_kernel and self._annotation.target.lstm_kernel.is_static:
            abs_max = max(x[matrix].abs_max for x in moments if x for _, matrix in _get_matrix_pairs(group[0]))
            scale = torch.tensor(min(1, _STATE_HEADROOM * abs_max) or 1, dtype=torch.float32) / 128
            kernel = partial(static_lstm, hidden_step=scale.item())
        return kernel if self._measure_error(group, {}, kernel) <= MAX_KERNEL_ERROR else None

    def _install_kernel(self, quantized: QuantizedNetwork, node: Node, kernel: partial[Any]) -> None:
        if kernel.func is dynamic_lstm:
            use_dynamic_lstm(node)
            return
        node.target, node.kwargs = kernel.func, kernel.keywords
        constrained, qparams = set(map(get_name, self._annotation.constraints)), quantized.qparams
        for name in map(get_name, node.users):  # the outputs take the kernel's scale, so they are rounded only once
            if name not in constrained and qparams[name].bits == 8:
                qparams[name] = replace(qparams[name], scale=kernel.keywords["hidden_step"], zero_point=0)

    def _round_matrix(
        self,
        constant: Node,
        spec: TensorSpec,
        fitted: Moments | None,
        held_out: Moments | None,
        finetune: str | None,
        column_scales: Tensor | None,
    ) -> tuple[QuantizedTensor, list[float]]:
        """Return the better of data-free rounding and GPTQ, and [energy, data-free squared error, final one]."""
        matrix = self._network.get_constant(constant)
        matrix = matrix if column_scales is None else scale_columns(matrix, column_scales, torch.div)
        is_lstm = any(get_op(user) is LSTM for user in constant.users)
        split = (lambda x: x[None].chunk(4, 1)) if is_lstm and not spec.per_channel else partial(_split_rows, spec=spec)
        solvers = [partial(_round_chunks, spec=spec)]
        if finetune and fitted and fitted.row_count:
            sample_count = max(1, int(self._ranks.sum_scalar(self._samples.count_samples(held_out=False))))
            hessian = make_damped_hessian(
                fitted.gram[None] / fitted.row_count, fitted.row_count, sample_count, 1e-15, spec.block_size
            )
            solvers.append(partial(_round_chunks, spec=spec, hessian=hessian, config=PRESETS[finetune]))
        # The solvers are compared on a sample of a large table's rows.
        chunk_count = 1 if is_lstm or not spec.per_channel else -(-matrix.numel() // CHUNK_ELEMENTS)
        exact = matrix[:: chunk_count * _SAMPLE_STRIDE if chunk_count > 1 else 1]
        candidates = [solve(split(exact)) for solve in solvers]
        compute_energy = held_out.compute_energy if held_out else lambda x: x.norm().item() ** 2
        squares = [compute_energy(candidate.dequantize().to(exact.device).sub_(exact)) for candidate in candidates]
        best = min(range(len(squares)), key=lambda index: squares[index] if math.isfinite(squares[index]) else math.inf)
        result = candidates[best] if chunk_count == 1 else solvers[best](split(matrix))
        return result, [compute_energy(exact), squares[0], squares[best]]

    def _collect_moments(self, batches: Iterable[MicroBatch]) -> dict[Node, Moments]:
        """Return the moments of each recurrent matrix's float inputs, over all calls and time steps."""
        network, moments = self._network, dict[Node, Moments]()
        pairs = {x: _get_matrix_pairs(x) for x in sorted(self._annotation.weight_only) if get_op(x) in RECURRENT}
        for x in (matrix for node in pairs for pair in pairs[node] for matrix in pair):
            moments[x] = Moments(network.get_constant(x).new_zeros(get_shape(x)[1], get_shape(x)[1]))

        def evaluate_node(node: Node, values: Mapping[Node, Any]) -> Any:
            value = network.compute_node(node, values)
            if node in pairs:
                hx = map_arg(get_argument(node, "hx"), values.__getitem__)
                initial, states = hx if isinstance(hx, Tensor) else hx[0], value[0].chunk(len(pairs[node]), -1)
                for direction, (input_matrix, state_matrix) in enumerate(pairs[node]):
                    moments[input_matrix].add_rows(values[get_first_input(node)])
                    moments[state_matrix].add_rows(initial[direction])
                    moments[state_matrix].add_rows(states[direction])
            return value

        for batch in batches if pairs else ():
            network.run(batch.load(), evaluate=evaluate_node)
        return {matrix: local.finalize(self._ranks) for matrix, local in moments.items()}

    def _measure_error(
        self,
        group: Sequence[Node],
        rounded: Mapping[Node, QuantizedTensor],
        kernel: Any,
        column_scales: Mapping[Node, Tensor] | None = None,
    ) -> float:
        """Return the output error of the float network in which only `group` uses `rounded` weights and `kernel`."""
        network = self._network
        weights = {x: dequantize_constant(network, x, matrix) for x, matrix in rounded.items()}
        weights |= {x: scale_columns(weights[x], scales) for x, scales in (column_scales or {}).items() if x in weights}

        def evaluate_node(node: Node, values: Mapping[Node, Any]) -> Any:
            if node not in group:
                return network.compute_node(node, values)
            function: Any = kernel or node.target
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: weights.get(x, values[x]))
            return function(*args, **kwargs)

        return self._outputs.estimate_error(lambda inputs: network.run(inputs, evaluate=evaluate_node))


def _get_matrix_pairs(node: Node) -> list[list[Node]]:
    """Return the input matrix and the state matrix for each direction of a recurrent layer, without any projection."""
    matrices, directions = get_matrices(node), 1 + get_argument(node, "bidirectional")
    return [matrices[start : start + 2] for start in range(0, len(matrices), len(matrices) // directions)]


def _split_rows(matrix: Tensor, spec: TensorSpec) -> Iterator[Tensor]:
    """Return chunks [1, rows, columns] of `matrix` that can be rounded independently."""
    step = max(1, CHUNK_ELEMENTS // matrix.shape[1]) if spec.per_channel else len(matrix)
    return (matrix[start : start + step][None] for start in range(0, len(matrix), step))


def _round_chunks(
    chunks: Iterable[Tensor], spec: TensorSpec, hessian: Hessian | None = None, config: SolverConfig | None = None
) -> QuantizedTensor:
    """Round the `chunks` of a matrix's rows: with GPTQ if there is a `hessian` and a `config`, or else without data."""

    def round_chunk(chunk: Tensor) -> RoundedMatrix:
        importance = chunk.new_ones(chunk.shape[:2])
        if hessian is None or config is None:
            return round_without_data(chunk, spec, importance)
        if spec.block_size:
            return round_blocks_with_hessian(chunk, hessian, spec, config.block_scale_count)
        initial = choose_initial_scale(chunk, hessian, spec, importance, config.scale_search_macs)
        int_data, scale = round_with_hessian(chunk, hessian, spec, *initial, config.passes)
        return RoundedMatrix(enforce_pair_limit(int_data.to(torch.int8), spec), scale)

    return to_quantized_matrix(concatenate_matrices(list(map(round_chunk, chunks)), 1), spec.bits)

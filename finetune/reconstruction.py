"""Fit the layers once, in order, each from its quantized inputs to its cached float outputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.float_outputs import FloatOutputs
from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.data.samples import MicroBatch
from quantizer.finetune.checkpoint import Checkpoint
from quantizer.finetune.chunked_fitting import fit_in_chunks, shares_inputs
from quantizer.finetune.fitting import LayerErrors, LayerTask
from quantizer.finetune.float_cache import FloatCache, FloatRows
from quantizer.finetune.input_statistics import InputStatistics
from quantizer.finetune.integer_kernels import get_stored_dtype, get_stored_zero_point
from quantizer.finetune.outlier_rows import compute_token_weights, shrink_outlier_rows
from quantizer.finetune.quantized_cache import QuantizedCache
from quantizer.finetune.solvers.patches import LayerSamples, RowSplit
from quantizer.graph import layers
from quantizer.graph.codec import encode_graph
from quantizer.graph.nodes import get_argument, get_first_input, get_name, get_shape
from quantizer.graph.ops import LINEAR, get_op
from quantizer.metrics.output_error import ErrorMeasurement, OutputError
from quantizer.resources.budget import Resources
from quantizer.resources.tensor_cache import load_value
from quantizer.util.digests import compute_digest

_FLOAT_SCALE = 2.0**-16  # the nominal scale of an input that is not quantized


@dataclass
class FinetuneResult:
    layers: dict[str, LayerErrors]
    measurement: ErrorMeasurement  # at the network's measured tensors


def finetune_network(
    quantized: QuantizedNetwork,
    tasks: Mapping[str, LayerTask],
    float_cache: FloatCache,
    float_outputs: FloatOutputs,
    resources: Resources,
    checkpoint: Checkpoint | None,
) -> FinetuneResult:
    """Set the layers of `quantized`."""
    ranks, budget, errors = resources.ranks, resources.budget, {}
    nodes_by_name = quantized.index_by_name()
    nodes = [node for node in quantized.nodes if get_name(node) in tasks]
    cache = QuantizedCache(quantized, list(float_cache.batches), budget.cache)
    # A checkpointed layer is reused only after the same calibration and the same earlier layers.
    history = _hash_calibration(quantized, tasks) if checkpoint else ""
    inputs: InputStatistics | None = None  # of the previous layer, if this one may share them
    with resources.make_progress_bar("Finetuning", sum(map(layers.estimate_runtime_macs, nodes))) as bar:
        for node in nodes:
            name, task = get_name(node), tasks[get_name(node)]
            bar.set_description_str(f"{'Finetuning' if task.config else 'Rounding'} {name}")
            targets = dict(zip(float_cache.batches, float_cache.targets[name], strict=True))
            fitted = [batch for batch in targets if not batch.held_out]
            if task.config:
                row_count = int(ranks.sum_scalar(sum(targets[batch].count for batch in fitted)))
                fitted = fitted[:: task.config.get_batch_stride(row_count)]
            sample_count = max(1, int(ranks.sum_scalar(sum(batch.count for batch in fitted))))
            targets = {batch: rows for batch, rows in targets.items() if batch.held_out or batch in fitted}
            add = layers.find_residual_add(task.original.node)
            skip = add and get_argument(nodes_by_name[get_name(add)], int(add.args[0] is task.original.node))
            rows = _gather_rows(cache, node, skip, task, targets, resources)
            float_cache.evict_rows(name)
            result = ranks.broadcast(checkpoint.load(f"{history} {name}")) if checkpoint else None
            if result is None:
                budget.prepare_solve()
                if inputs is None or not inputs.describes(rows[0], sample_count):
                    inputs = InputStatistics(rows[0], sample_count, ranks, is_shared=shares_inputs(node))
                result = ranks.broadcast(fit_in_chunks(quantized, node, task, rows, inputs))
                if checkpoint:
                    checkpoint.save(f"{history} {name}", *result)
            layer, errors[name] = result
            if checkpoint:
                history = compute_digest([layer.weight.int_data, layer.weight.scale], history)
            budget.measure_usage()  # records the peak, which the sampling thread might miss
            inputs = inputs if shares_inputs(node) else None
            del rows
            quantized.set_layer(node, layer)
            budget.enforce_budget()
            bar.update(layers.estimate_runtime_macs(node))
    error = OutputError(float_outputs.variances, with_metrics=True)
    for batch, values in cache.advance(quantized.graph.output_node(), float_outputs.is_checked):
        outputs = [cache.dequantize(node, values[node]) for node in quantized.outputs if node in values]
        float_outputs.accumulate_error(error, batch, outputs)
    quantized.sampled_heads = frozenset()
    return FinetuneResult(errors, error.finalize(ranks))


def _hash_calibration(quantized: QuantizedNetwork, tasks: Mapping[str, LayerTask]) -> str:
    """Hash the inputs of all fits: the graph, its qparams, and each layer's settings and equalization scales."""
    settings = [
        (task.spec.bits, task.spec.block_size, task.weights_only, task.tied, task.config) for task in tasks.values()
    ]
    matrix_bits = [matrix.bits for matrix in quantized.matrices.values()]
    originals = [task.original for task in tasks.values()]
    scales = (x for layer in originals for x in (layer.input_scales, layer.gains, layer.shifts))
    return compute_digest(scales, str((settings, matrix_bits, quantized.qparams, encode_graph(quantized))))


def _gather_rows(
    cache: QuantizedCache,
    node: Node,
    skip: Node | None,
    task: LayerTask,
    targets: Mapping[MicroBatch, FloatRows],
    resources: Resources,
) -> RowSplit:
    """Return the rows to fit and the held-out rows: each float output with the quantized patch that should give it.

    `skip` is the tensor that a residual connection adds to the layer's output.
    """
    x, original, device = get_first_input(node), task.original, resources.budget.device
    groups, outputs, columns = layers.get_matrix_shape(node)
    gains, shifts = original.gains.to(device), original.shifts.to(device)
    zero_point, scale, dtype = 0, _FLOAT_SCALE, torch.float32
    if qparams := cache.quantized.find_qparams(x):
        zero_point, scale, dtype = get_stored_zero_point(qparams), qparams.scale, get_stored_dtype(qparams)
    has_tokens = get_op(node) is LINEAR and len(get_shape(node)) > 2
    rows, counts = {}, {False: 0, True: 0}  # by `held_out`
    for held_out in counts:
        count = sum(target.count for batch, target in targets.items() if batch.held_out == held_out)
        int_data = torch.empty(groups, count, columns, dtype=dtype, device=device)
        expected = torch.empty(groups, count, outputs, device=device)
        rows[held_out] = LayerSamples(int_data, zero_point, scale, expected)
    sum_norms: dict[bool, list[Tensor]] = {False: [], True: []}  # of the rows of the residual sum
    for batch, values in cache.advance(node):
        if not (target := targets.get(batch)) or not target.count:
            continue
        subset, positions, expected = rows[batch.held_out], target.positions.get(), target.load(gains, shifts)
        index = slice(counts[batch.held_out], counts[batch.held_out] + target.count)
        counts[batch.held_out] = index.stop
        patches = layers.extract_patches(node, load_value(values[x]), target.shape, positions, zero_point)
        subset.int_data[:, index] = patches.transpose(0, 1)
        if skip:
            sum_norms[batch.held_out] += [expected.norm(dim=1)] if has_tokens else []
            added = layers.to_rows(load_value(values[skip]).expand(target.shape), layers.get_channel_axis(node))
            added = cache.dequantize(skip, added.index_select(0, positions))
            expected -= added if original.is_residual_scaled else added * gains
        subset.targets[:, index] = expected.view(target.count, groups, -1).transpose(0, 1)
    for subset in () if qparams else rows.values():
        subset.int_data /= scale
    if has_tokens:
        for held_out, subset in rows.items():
            norms = [subset.targets[0].norm(dim=1), *([torch.cat(sum_norms[held_out])] if sum_norms[held_out] else [])]
            shrink_outlier_rows(subset, norms, original.compute_bias())
        sums = torch.cat(sum_norms[True]) if sum_norms[True] else torch.ones(counts[True], device=device)
        rows[True].token_weights = compute_token_weights(sums)
    if resources.ranks.sum_scalar(counts[True]):
        return rows[False], rows[True]
    split = counts[False] - counts[False] // 4  # too few samples to hold one out, so rows are held out
    return rows[False].select(slice(split)), rows[False].select(slice(split if split < counts[False] else 0, None))

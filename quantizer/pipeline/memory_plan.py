"""Estimate the memory and disk that a run needs, from shapes alone. The factors are upper bounds on measured peaks."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.equalization.noise_model import count_sampled_rows
from quantizer.calibration.fast_layers import find_winograd_layers
from quantizer.core.quantized_network import is_dequantized_at_use
from quantizer.core.registry import find_target
from quantizer.data.samples import Samples, count_held_out, get_max_batch_elements
from quantizer.finetune.chunked_fitting import count_chunk_outputs, shares_inputs
from quantizer.finetune.float_cache import choose_row_count
from quantizer.finetune.solver_config import PRESETS
from quantizer.finetune.solvers.gptq import MAX_SCALE_CANDIDATES, MAX_SEARCH_ELEMENTS
from quantizer.finetune.weight_only import CHUNK_ELEMENTS
from quantizer.graph import winograd
from quantizer.graph.layers import count_output_channels, find_tied_embeddings, get_matrix_shape
from quantizer.graph.network import Network
from quantizer.graph.nodes import find_last_consumers, get_argument, get_numel, get_shape
from quantizer.graph.ops import CONV, LINEAR, RECURRENT, get_matrices, get_op
from quantizer.graph.wide_heads import count_sampled_elements
from quantizer.options import Options
from quantizer.resources.budget import TRACER_BYTES, MemoryPlan, get_loaded_tracer_bytes
from quantizer.resources.tensor_cache import HANDLE_BYTES

_KERNEL_BYTES = 70_000  # that oneDNN keeps for each layer and shape
_MAX_KERNELS = 1024  # the capacity of its cache
_ROW_COPIES = 8  # of a layer's float rows, while it is fitted with its activation. Without finetuning there are 3
_TIMED_BYTES = 24  # for each weight, in the files that a runtime holds while they are timed
_CHANNELS_PER_INPUT = 64  # how much larger than a sample its activations are taken to be, before there is a graph


def plan_memory(samples: Samples, count: int, options: Options) -> MemoryPlan:
    """Return the plan for `count` samples like those that were recorded so far."""
    solvers = [_estimate_solver(layer, options) for layer in samples.network.layer_nodes]
    solvers += [_estimate_matrix_solver(x, options) for x in _find_matrices(samples.network)]
    resident, cache = _estimate_resident(samples, count, options), _estimate_cache(samples, count, options)
    return MemoryPlan(_estimate_workspace(samples, options), resident, cache, max(solvers, default=0))


def estimate_capture_bytes(
    state: Mapping[str, Tensor], sample_elements: int, device_type: str, shared: Iterable[Tensor]
) -> int:
    """Return a lower bound for tracing: the tracer, a copy of the model, its folded weights, and one sample's run.

    The `shared` weights are not copied, and perhaps not folded.
    """
    tracer = 0 if device_type == "cuda" else TRACER_BYTES - get_loaded_tracer_bytes()
    addresses = {tensor.data_ptr() for tensor in shared}
    copied = (x for x in state.values() if not (addresses and x.layout is torch.strided and x.data_ptr() in addresses))
    return tracer + 2 * sum(tensor.nbytes for tensor in copied) + 4 * 16 * sample_elements


def plan_without_graph(
    state: Mapping[str, Tensor], sample_elements: int, device_type: str, options: Options
) -> MemoryPlan:
    """Return an upper bound, for when even tracing does not fit in the budget."""
    largest = max(get_max_batch_elements(device_type), _CHANNELS_PER_INPUT * sample_elements)
    sizes = [tensor.numel() for tensor in state.values()]
    max_columns = max((math.prod(tensor.shape[1:]) for tensor in state.values()), default=0)
    solver = 16 * min(max_columns, _get_block_size(options)) ** 2 + 24 * max(sizes, default=0) + 400 * 10**6
    resident = TRACER_BYTES + 24 * sum(sizes) + _KERNEL_BYTES * min(len(sizes), _MAX_KERNELS)
    return MemoryPlan(max(4 * 8 * largest, solver), resident)


def _count_elements(samples: Samples) -> dict[Node, float]:
    """Return the size of each activation in the largest micro-batch."""
    return count_sampled_elements(samples.network, samples.size_ratio, samples.batch_size)


def _count_peak_elements(network: Network, sizes: Mapping[Node, float]) -> float:
    """Return the maximum number of elements that are live at once."""
    last_consumers = find_last_consumers(network.nodes)
    live = peak = 0.0
    for node, size in sizes.items():
        live += size
        peak = max(peak, live)
        live -= sum(sizes.get(x, 0) for x in node.all_input_nodes if last_consumers[x] is node)
    return peak


def _estimate_workspace(samples: Samples, options: Options) -> int:
    network, elements = samples.network, _count_elements(samples)
    sizes, live = [4 * size for size in elements.values()], 4 * _count_peak_elements(network, elements)
    # Gradients are live as the values were. Autograd keeps small tensors itself; large ones go through the cache.
    backward = live + 4 * max(sizes) + sum(size for size in sizes if size < 2**20)
    comparing = 28 * sum(elements.get(node, 0) for node in network.outputs)  # in double precision
    rows = (_estimate_row_bytes(layer, options) for layer in network.layer_nodes)
    shared = max((_count_shared_bytes(layer, options) for layer in network.layer_nodes), default=0)
    gathering = shared + live + 2 * max(sizes) + max((inputs + 2 * targets for inputs, targets in rows), default=0)
    # One layer's transformed weights, read or being made, and passes over its input that are as large as they are.
    transforming = live + 2 * max(sizes) + 4 * max(_list_winograd_bytes(samples), default=0)
    return int(max(backward, comparing, gathering, transforming))


def _list_winograd_bytes(samples: Samples) -> list[int]:
    """Return the bytes of the transformed weights of each layer that may use Winograd convolution."""
    layers = find_winograd_layers(samples, samples.network.layer_nodes)
    return [4 * winograd.WEIGHT_EXPANSION * math.prod(get_matrix_shape(layer)) for layer in layers]


def _estimate_row_bytes(layer: Node, options: Options) -> tuple[int, int]:
    """Return the bytes of a layer's quantized inputs, and of its float outputs."""
    groups, outputs, columns = get_matrix_shape(layer)
    rows = _count_rows(layer, options.finetune) * groups
    return _get_element_bytes([layer], options) * rows * columns, 4 * rows * outputs


def _estimate_solver(layer: Node, options: Options) -> int:
    groups, outputs, columns = get_matrix_shape(layer)
    inputs, all_targets = _estimate_row_bytes(layer, options)
    chunk_outputs = count_chunk_outputs(layer) if find_target(options.target).weights.per_channel else outputs
    weights, targets = groups * chunk_outputs * columns, all_targets * chunk_outputs // max(1, outputs)
    hessian = 4 * groups * min(columns, _get_block_size(options)) ** 2
    # Finetuning rounds the weights at several scales at once.
    searched = min(MAX_SCALE_CANDIDATES * weights, MAX_SEARCH_ELEMENTS) if options.finetune else 0
    solving = 2 * inputs + 3 * targets + 3 * hessian + 24 * max(weights, searched)
    refining = inputs + (_ROW_COPIES if options.finetune else 3) * targets + 16 * weights
    joining = all_targets + outputs * columns if chunk_outputs < outputs else 0
    return max(solving, refining) + joining + _count_shared_bytes(layer, options)


def _count_shared_bytes(layer: Node, options: Options) -> int:
    """Return the bytes of the inputs and the Hessians that are kept for another layer."""
    columns = get_matrix_shape(layer)[2]
    hessians = 8 * columns * min(columns, _get_block_size(options))
    return (_estimate_row_bytes(layer, options)[0] + hessians) * shares_inputs(layer)


def _estimate_matrix_solver(matrix: Node, options: Options) -> int:
    """Return the bytes to round a table or a recurrent matrix. Most are rounded in chunks, which are then joined."""
    is_whole = not find_target(options.target).weights.per_channel or any(get_op(x) in RECURRENT for x in matrix.users)
    solving = 24 * get_numel(matrix) if is_whole else 32 * min(get_numel(matrix), CHUNK_ELEMENTS) + get_numel(matrix)
    return solving + 5 * _count_moment_bytes(matrix)


def _estimate_resident(samples: Samples, count: int, options: Options) -> int:
    network = samples.network
    # A repeated fit replaces the weights while its earlier result is still live.
    # With a metric, the first result and its calibration are live too, and so is the copy that is evaluated.
    result_count, calibration_count = (1 + (options.max_error is not None), 1) if options.metric is None else (4, 2)
    weight_bytes = result_count * _count_weight_bytes(network, options)
    statistics = calibration_count * _estimate_statistics(network, options)
    handles = HANDLE_BYTES * samples.estimate_batch_count(count) * (5 * len(network.layer_nodes) + 8)
    convolutions = sum(get_op(node) is CONV for node in network.nodes)
    kernels = _KERNEL_BYTES * min(_MAX_KERNELS, 2 * max(3, len(samples.shapes)) * convolutions)
    return weight_bytes + statistics + handles + kernels + samples.count_unfilled_bytes()


def _count_weight_bytes(network: Network, options: Options) -> int:
    """Return the bytes of the integer weights, of their dequantized copies, and of the files that are timed."""
    is_per_channel = find_target(options.target).weights.per_channel
    block_bytes = 5 / min(filter(None, options.list_values("block_size")), default=math.inf)  # scale and zero point
    weights = list(_find_matrices(network))
    for layer in network.layer_nodes:
        is_chunked = is_per_channel and count_chunk_outputs(layer) < get_matrix_shape(layer)[1]
        if not (
            is_chunked and find_tied_embeddings(layer) and is_dequantized_at_use(network, get_argument(layer, "weight"))
        ):
            weights.append(get_argument(layer, "weight"))
    per_weight = 1 + block_bytes + _TIMED_BYTES * (options.placement == "fastest")
    return int(sum(get_numel(x) * (per_weight + 4 * (not is_dequantized_at_use(network, x))) for x in weights))


def _estimate_statistics(network: Network, options: Options) -> int:
    """Return the bytes of the noise model, the histograms and the moments."""
    large = [x for x in network.layer_nodes if is_dequantized_at_use(network, get_argument(x, "weight"))]
    others = [layer for layer in network.layer_nodes if layer not in large]
    weights, channels = sum(math.prod(get_matrix_shape(x)) for x in others), sum(map(count_output_channels, others))
    columns = sum(get_matrix_shape(layer)[2] for layer in large)
    noise_model = min(8 * weights, 4096 * channels) + 8 * count_sampled_rows(network.layer_nodes) * columns
    channels += columns + sum(map(count_output_channels, large)) * find_target(options.target).integer_only
    return noise_model + 2304 * channels + 2 * sum(map(_count_moment_bytes, _find_matrices(network)))


def _estimate_cache(samples: Samples, count: int, options: Options) -> int:
    network, elements = samples.network, _count_elements(samples)  # of `samples.batch_size` samples
    inputs, outputs = (sum(elements.get(x, 0) for x in nodes) for nodes in (network.inputs, network.outputs))
    input_bytes = 4 * inputs + _get_element_bytes(network.layer_nodes, options) * _count_peak_elements(
        network, elements
    )
    total = (count * input_bytes + 4 * count_held_out(count) * outputs) / samples.batch_size
    total += 4 * sum(elements.values())  # for a backward pass
    total += sum(_list_winograd_bytes(samples))
    for layer in network.layer_nodes:
        channels = count_output_channels(layer)
        rows = min(
            _count_rows(layer, options.finetune), count * elements[layer] / samples.batch_size / max(1, channels)
        )
        row_bytes = rows * (2 * channels + 8) + 4 * channels * samples.estimate_batch_count(count)
        total += row_bytes * (1 + (options.metric is not None))  # the first calibration's rows are kept
    return int(total)


def _find_matrices(network: Network) -> set[Node]:
    return {matrix for node in network.nodes for matrix in get_matrices(node)}


def _count_moment_bytes(matrix: Node) -> int:
    """Return the bytes of one Gram matrix of its inputs: float32 in a recurrent layer, and float64 in a tied head."""
    element_bytes = max((8 if get_op(x) is LINEAR else 4 * (get_op(x) in RECURRENT) for x in matrix.users), default=0)
    return element_bytes * get_shape(matrix)[1] ** 2


def _get_block_size(options: Options) -> int:
    return PRESETS[options.finetune].block_size if options.finetune else 0


def _count_rows(layer: Node, finetune: str | None) -> int:
    return choose_row_count(layer, finetune) * 7 // 6  # with those that are held out


def _get_element_bytes(layers: Iterable[Node], options: Options) -> int:
    """Return the bytes of one quantized value, or of a float if one of `layers` may read those."""
    bits = options.list_values("activation_bits")
    has_float_inputs = None in bits or any(options.list_values("block_size") + options.list_values("dynamic"))
    if find_target(options.target).dynamic_inputs:
        has_float_inputs |= any(get_op(layer) is LINEAR and len(get_shape(layer)) > 2 for layer in layers)
    if options.placement == "fastest" or options.metric is not None or has_float_inputs:
        return 4
    return -(-max(bits) // 8)

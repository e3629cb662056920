"""Define the solver's presets, and allocate its compute to the layers that cause the most error."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.equalization.noise_model import NoiseModel
from quantizer.calibration.equalization.noise_terms import WeightNoise, make_error_function
from quantizer.finetune.solvers.gptq import count_rounding_macs, count_scale_candidates
from quantizer.graph.layers import estimate_runtime_macs, get_matrix_shape
from quantizer.graph.nodes import get_first_input

BUDGET_SAMPLES = 100.0  # a layer that caused all the error could spend the MACs of a forward pass on this many samples


@dataclass(frozen=True)
class SolverConfig:
    """How a layer is solved. The last four fields apply to the whole network, and only a preset's are read."""

    block_size: int  # a layer with more columns is solved in blocks
    scale_search_macs: float  # the budget for trying several scales, which matters most at low bit widths
    sufficient_rows: int = 2**31  # a layer with several times as many rows takes them from fewer samples
    refits: bool = True  # whether ridge regression corrects the error of earlier layers
    passes: int = 0  # of coordinate descent after GPTQ
    block_scale_count: int = 6  # of the scales that are tried for each block of block-wise weights
    base_macs: float = 1.5e9  # every layer's budget beyond the cheapest configuration, whatever its error
    sample_count: float = 64  # sufficient for per-channel 8-bit weights
    row_multiplier: int = 1
    max_input_elements: int = 2**26  # in the rows of one layer

    def get_batch_stride(self, row_count: int) -> int:
        """Return the stride over the micro-batches that supply a fit, if all of them together hold `row_count` rows."""
        return max(1, row_count // self.sufficient_rows)


LIGHT = SolverConfig(block_size=576, scale_search_macs=0, sufficient_rows=2304, refits=False)
MEDIUM = SolverConfig(block_size=576, scale_search_macs=1e8)
PRESETS = {
    "fast": SolverConfig(block_size=1152, scale_search_macs=1e9),
    "best": SolverConfig(
        block_size=1152,
        scale_search_macs=1e10,
        passes=2,
        block_scale_count=16,
        base_macs=math.inf,
        sample_count=math.inf,
        row_multiplier=4,
        max_input_elements=2**27,
    ),
}


def is_coarse(annotation: Annotation, layer: Node) -> bool:
    """Return whether `layer` clips and distorts more than the noise model predicts, and so needs every solver step."""
    spec = annotation.get_weight_spec(layer)
    return spec.is_low_bit or not spec.per_channel or has_low_bit_input(annotation, layer)


def has_low_bit_input(annotation: Annotation, layer: Node) -> bool:
    tensor = annotation.find_quantized_tensor(get_first_input(layer))
    return tensor is not None and annotation.tensor_bits[tensor] < 8


def select_solver_configs(
    noise: NoiseModel, scales: Tensor, row_counts: Mapping[Node, int], preset: SolverConfig
) -> dict[Node, SolverConfig]:
    """Select `preset` or a cheaper configuration for each layer, within a MAC budget that grows with its error."""
    if not noise.weights:
        return {}
    annotation, configs = noise.calibration.annotation, {}
    errors = WeightNoise.combine_terms(list(noise.weights.values()))(scales, 1 / scales)
    total_error = errors.sum() + make_error_function(noise.activations.values())(scales, 1 / scales)
    sample_macs = sum(map(estimate_runtime_macs, noise.weights)) / annotation.network.example_batch_size
    for layer, fraction in zip(noise.weights, (errors / total_error).nan_to_num(0).tolist(), strict=True):
        cheaper = [replace(preset, block_size=MEDIUM.block_size)] if is_coarse(annotation, layer) else [MEDIUM, LIGHT]
        macs = {config: _estimate_solver_macs(layer, config, row_counts[layer]) for config in [preset, *cheaper]}
        budget = macs[cheaper[-1]] + preset.base_macs + BUDGET_SAMPLES * fraction * sample_macs
        configs[layer] = next(config for config in macs if macs[config] <= budget)
    return configs


def _estimate_solver_macs(layer: Node, config: SolverConfig, row_count: int) -> float:
    groups, outputs, columns = get_matrix_shape(layer)
    block, weights = min(columns, config.block_size), groups * outputs * columns
    products = config.refits * (2 + (block < columns))
    per_row = groups * (columns * block / 2 + outputs * columns * products)
    rounding = count_scale_candidates(weights, block, config.scale_search_macs) * count_rounding_macs(weights, block)
    solving = groups * columns * block**2 / 2 + 3 * weights * block * config.refits
    return row_count / config.get_batch_stride(row_count) * per_row + solving + rounding

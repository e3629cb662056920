"""Reject a model whose weights exceed the size limit of the target's file format, before it is calibrated."""

import warnings
from collections.abc import Iterable

from quantizer.calibration.annotation import annotate_network
from quantizer.core.file_format import FileFormat
from quantizer.core.registry import find_target
from quantizer.errors import ExportError
from quantizer.graph.layers import get_weights
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_numel, is_constant
from quantizer.options import WEIGHT_BITS, Options
from quantizer.pipeline.plan import searches_bit_widths


def check_file_sizes(networks: Iterable[Network], options: Options) -> None:
    """Raise an ExportError if none of the target's formats can hold a network, and warn if only some can."""
    formats = find_target(options.target).formats
    for network in networks:
        problems = [problem for file_format in formats if (problem := _describe_excess(network, file_format, options))]
        if problems and len(problems) == len(formats):
            raise ExportError(f"{problems[0]} Use a smaller model, or the default target, which has no such limit.")
        for problem in problems:
            warnings.warn(f"{problem} Only the target's other format can be exported.", stacklevel=2)


def _describe_excess(network: Network, file_format: FileFormat, options: Options) -> str | None:
    problem = file_format.describe_excess_size(network.count_float_bytes())
    if problem is None or file_format.stores_float_weights:
        return problem
    return file_format.describe_excess_size(_estimate_min_bytes(network, options))


def _estimate_min_bytes(network: Network, options: Options) -> int:
    """Return a lower bound, which counts shared weights once and omits the scales."""
    target = find_target(options.target)
    annotation = annotate_network(network, target, options)
    bit_widths = {node: 32 for node in annotation.network.nodes if is_constant(node)}
    for node, bits in annotation.weight_bits.items():
        is_searched = searches_bit_widths(options) and node not in annotation.fixed_bit_layers
        min_bits = max(WEIGHT_BITS[0] if is_searched else bits, target.min_weight_bits)
        bit_widths |= dict.fromkeys(get_weights(node), min_bits)
    return sum(get_numel(node) * bits for node, bits in bit_widths.items()) // 8

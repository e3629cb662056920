"""The settings that overrides and fallbacks give a node."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Node

from quantizer.graph.nodes import get_metadata, get_name
from quantizer.graph.ops import get_label
from quantizer.options import Options

Settings = Callable[[Node], Mapping[str, Any]]


def get_overrides(node: Node, options: Options) -> dict[str, Any]:
    """Return the merged overrides that match `node`."""
    return options.get_overrides(get_name(node), get_type_names(node))


def is_quantization_forced(settings: Mapping[str, Any]) -> bool:
    """Return whether `settings` request quantized activations, whatever they cost."""
    return "activation_bits" in settings or settings.get("skip") is False


def get_type_names(node: Node) -> tuple[str, ...]:
    """Return the class names by which an override can match `node`."""
    return (*get_metadata(node).module_types, get_label(node))

"""Names nodes after the user's own modules, so that names depend on neither batch size nor torch version."""

import re
from collections import Counter

from torch.fx import Node

from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_metadata, get_name
from quantizer.graph.ops import SIZE, Kind, get_kind, get_label, get_op
from quantizer.graph.pytree import get_tensor_paths

_WEIGHT_SUFFIX = re.compile(r"(^|\.)(parametrizations\.)?weight(_\w+|\.original\d*)?$")


def name_nodes(network: Network, prefix: str) -> None:
    """Name a layer, or a module's only operation, by the module's path, and any other node by that path and its op.

    Later nodes that would get the same name end in @1, @2 and so on.
    """
    calls = [node for node in network.nodes if node.op == "call_function"]
    if not any(get_metadata(node).scope for node in calls):  # an FX trace may keep parameter names only
        for index, node in enumerate(network.layer_nodes):
            path, match_count = _WEIGHT_SUFFIX.subn("", get_name(get_argument(node, "weight")))
            get_metadata(node).scope, get_metadata(node).call_id = path if match_count else "", str(index)
    module_calls = {node: (get_metadata(node).scope, get_metadata(node).call_id) for node in network.nodes}
    operations = Counter(module_calls[node] for node in calls if get_op(node) is not SIZE)
    layers = Counter(module_calls[node] for node in network.layer_nodes)
    parents = {get_metadata(node).scope.rpartition(".")[0] for node in calls} | {""}
    paths = zip(network.inputs, get_tensor_paths(network.signature.inputs).values(), strict=True)
    if network.signature.per_sample:  # the only tensor is the first item of a list, or the argument itself
        paths = zip(network.inputs, [network.signature.inputs["dict"][0][0]], strict=True)
    input_names = {node: f"input{path}" if path[0].isdigit() else path for node, path in paths}

    def propose_name(node: Node) -> str:
        metadata = get_metadata(node)
        if node.op != "call_function":
            return input_names.get(node) or metadata.name or "output"
        count = (layers if get_kind(node) is Kind.WEIGHTED else operations)[module_calls[node]]
        if count == 1 and metadata.scope not in parents and get_op(node) is not SIZE:
            return metadata.scope
        return _join_paths(metadata.scope, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", get_label(node)).lower())

    name_counts: Counter[str] = Counter()
    # Layers are named first, because users put their names in overrides.
    for node in sorted(network.nodes, key=lambda node: get_kind(node) is not Kind.WEIGHTED):
        name = _join_paths(prefix, propose_name(node))
        if prefix and layers == {("", get_metadata(node).call_id): 1} and get_kind(node) is Kind.WEIGHTED:
            name = prefix
        get_metadata(node).name = f"{name}@{name_counts[name]}" if name_counts[name] else name
        name_counts[name] += 1
    for node in network.nodes:
        get_metadata(node).scope = _join_paths(prefix, get_metadata(node).scope)


def _join_paths(*paths: str) -> str:
    return ".".join(filter(None, paths))

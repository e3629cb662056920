"""Separates a graph that selects features by value into a core, which is quantized, and float post-processing.

The core is everything that the layers' inputs are computed from. Where a layer follows a selection, as the box head
of a two-stage detector does, the selection (masks, indices, regions of interest) is post-processing, and the core
takes it as an extra input. With the float model's selections as those inputs, the float core and the quantized core
have the same shapes, and can be compared element by element.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor
from torch.fx import Node

from quantizer.graph.network import Network
from quantizer.graph.nodes import get_argument, get_metadata, get_name, get_shape, is_constant, is_tensor
from quantizer.graph.ops import BATCHED_NMS, ROI_POOLS, TOP_K, get_op, stable_topk
from quantizer.graph.patterns import find_ancestors, find_reachable, get_consumers
from quantizer.graph.signature import get_dtype_name


def mark_postprocessing(network: Network) -> None:
    """Set `is_postprocessing` on each operation outside the core, and make its sorts break ties as ONNX does."""
    features = find_reachable(network.nodes_with_weights, get_consumers)

    def is_selection(value: Node, consumer: Node) -> bool:
        if value not in features or not is_tensor(value):
            return False
        if consumer not in get_consumers(value):
            return bool(get_metadata(value).data_dependent_dims)
        is_rois = get_op(consumer) in ROI_POOLS and value is get_argument(consumer, "rois")
        return is_rois or not get_metadata(value).is_float

    core = set(network.nodes_with_weights)
    core |= find_reachable(core, lambda node: (x for x in node.all_input_nodes if not is_selection(x, node)))
    for node in network.nodes:
        get_metadata(node).is_postprocessing = node.op == "call_function" and node not in core
        if get_metadata(node).is_postprocessing and get_op(node) is TOP_K:
            node.target = stable_topk
        elif get_op(node) is BATCHED_NMS:
            node.update_kwarg("stable", True)


def has_postprocessing(network: Network) -> bool:
    return any(get_metadata(node).is_postprocessing for node in network.graph.nodes)


def find_selections(network: Network) -> list[Node]:
    """Return the post-processing results that the core reads."""
    return [x for x in network.nodes if get_metadata(x).is_postprocessing and any(map(_is_in_core, x.users))]


def find_core_outputs(network: Network) -> list[Node]:
    """Return the core's tensors that are outputs of `network`, and its float tensors that post-processing reads.

    Of a decoder graph, that is the logits: its cache is an intermediate result.
    """
    outputs = set(network.outputs[:1] if network.signature.decoder else network.outputs)
    for node in (node for node in network.nodes if is_tensor(node) and get_metadata(node).is_float):
        if any(get_metadata(consumer).is_postprocessing for consumer in get_consumers(node)):
            outputs.add(node)
    return sorted(filter(_is_in_core, outputs))


def extract_core(network: Network, selection_examples: Sequence[Tensor]) -> Network:
    """Return the core of `network`. `selection_examples` give the types of its extra inputs."""
    core, signature = network.copy(), network.signature
    selections, outputs = find_selections(core), find_core_outputs(core)
    for selection in selections:
        with core.graph.inserting_after(core.inputs[-1]):
            placeholder = core.graph.placeholder(f"input{len(core.inputs)}")
        placeholder.meta["info"] = replace(get_metadata(selection), is_postprocessing=False)
        selection.replace_all_uses_with(placeholder)
    core.outputs = outputs
    core.remove_dead_nodes()
    core.dynamic_dims = network.dynamic_dims + [[] for _ in selections]
    core.signature = replace(
        signature,
        input_dtypes=signature.input_dtypes + [get_dtype_name(example) for example in selection_examples],
        shapes=signature.shapes + [[None] * example.ndim for example in selection_examples],
        example_shapes=signature.example_shapes + [list(get_shape(selection)) for selection in selections],
        outputs=None,
        output_dtypes=["float32"] * len(outputs),
    )
    return core


def attach_postprocessing[NetworkT: Network](core: NetworkT, original: Network) -> NetworkT:
    """Return a copy of `core` with the post-processing and the signature of the network that it was extracted from."""
    if not has_postprocessing(original):
        return core
    result: NetworkT = core.copy()  # type: ignore[assignment]
    by_name, input_count = result.index_by_name(), len(original.inputs)
    placeholders = dict(zip(find_selections(original), result.inputs[input_count:], strict=True))
    used_names = by_name.keys() - {get_name(placeholder) for placeholder in placeholders.values()}
    # Sizes and integer tensors keep their names. Float tensors may be rescaled in the core, except for its outputs.
    mapped = {x: by_name[get_name(x)] for x in original.nodes if _is_in_core(x) and get_name(x) in by_name}
    mapped |= zip(find_core_outputs(original), result.outputs, strict=True)

    def copy_nodes(roots: Iterable[Node], before: Node) -> None:
        missing = {root for root in roots if root not in mapped}
        for node in sorted(missing | find_ancestors(missing, lambda x: x not in mapped)):
            name = get_name(node)
            while name in used_names:  # a constant that the core has too, or a name that quantization has added
                name += "@float"
            used_names.add(name)
            if is_constant(node):
                mapped[node] = result.add_constant(original.get_constant(node), name, before)
            else:
                with result.graph.inserting_before(before):
                    mapped[node] = result.graph.node_copy(node, mapped.__getitem__)
            mapped[node].meta = {"info": replace(get_metadata(node), name=name)}

    for selection, placeholder in sorted(placeholders.items(), key=lambda item: min(item[1].users)):
        copy_nodes([selection], before=min(placeholder.users))
        placeholder.replace_all_uses_with(mapped[selection])
        result.graph.erase_node(placeholder)
    copy_nodes(original.outputs, before=result.graph.output_node())
    result.outputs = [mapped[node] for node in original.outputs]
    result.signature, result.dynamic_dims, result.batch_independent = original.signature, original.dynamic_dims, False
    result.input_statistics = core.input_statistics[:input_count]
    return result


def _is_in_core(node: Node) -> bool:
    return node.op in ("placeholder", "call_function") and not get_metadata(node).is_postprocessing

"""Removes in-place writes from an exported program."""

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from quantizer.errors import CaptureError, summarize_error
from quantizer.graph.capture.torch_compat import HigherOrderOperator, get_schema, get_storage_key
from quantizer.graph.capture.tracing import UntraceableError, decompose_program
from quantizer.graph.nodes import get_first_input


def functionalize(program: ExportedProgram) -> ExportedProgram:
    """Replace in-place writes with pure operations.

    Most are a plain `relu_` or `+=`, and are only renamed. Any other needs a second trace by torch.
    """
    nodes = list(program.graph.nodes)
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.detach_.default):
        node.target = torch.ops.aten.detach.default  # torch.tensor() calls it, and it writes no values
    aliases: dict[object, list[Node]] = {}
    for node in nodes:
        if (storage := _get_storage(node)) is not None:
            aliases.setdefault(storage, []).append(node)

    def is_unobserved(write: Node) -> bool:
        """Return whether no earlier alias of the tensor that `write` changes is read after it."""
        storage = _get_storage(write)
        earlier = [node for node in aliases[storage] if node < write] if storage else []
        is_read_later = any(user > write for node in earlier for user in node.users)
        return bool(earlier) and not is_read_later and all(node.op != "placeholder" for node in earlier)

    mutations = [node for node in nodes if (schema := get_schema(node.target)) and schema.is_mutable]
    writes = {node: _find_functional_variant(node) for node in mutations}
    has_blocks = any(isinstance(node.target, HigherOrderOperator) for node in nodes)
    if not has_blocks and all(variant and is_unobserved(node) for node, variant in writes.items()):
        for node, variant in writes.items():
            node.target = variant
        return program
    try:
        program = decompose_program(program)
    except Exception as error:
        raise CaptureError(f"its in-place writes cannot be removed ({summarize_error(error)})") from error
    for output in program.graph_signature.output_specs:
        if output.kind is OutputKind.USER_INPUT_MUTATION:  # the writes that the real runs found go to copies
            raise UntraceableError("it writes to its inputs for some sizes only")
        if output.kind is not OutputKind.USER_OUTPUT:
            raise UntraceableError(f"it changes its own state ({output.target}) when called")
    return program


def _get_storage(node: Node) -> object:
    value = node.meta.get("val")
    return get_storage_key(value) if isinstance(value, Tensor) else None


def _find_functional_variant(node: Node) -> Any:
    """Return the out-of-place overload of `node`, if its arguments and its result dtype are the same."""
    schema = get_schema(node.target)
    name = schema.name.removeprefix("aten::")
    variant = getattr(getattr(torch.ops.aten, name[:-1], None), schema.overload_name or "default", None)
    if name == "index_put_":  # the result has the type and the shape of the first argument
        return variant
    if not name.endswith("_") or variant is None or torch.Tag.inplace_view in node.target.tags:  # type: ignore[union-attr]
        return None
    same_arguments = [a.name for a in get_schema(variant).arguments[1:]] == [a.name for a in schema.arguments[1:]]
    dtypes = {x.meta["val"].dtype for x in node.all_input_nodes if isinstance(x.meta.get("val"), Tensor)}
    return variant if same_arguments and dtypes <= {get_first_input(node).meta["val"].dtype, torch.bool} else None

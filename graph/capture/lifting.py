"""Converts an exported program to a Network."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from quantizer.errors import CaptureError
from quantizer.graph.capture.torch_compat import HigherOrderOperator, get_size_hint, is_data_dependent, is_symbolic
from quantizer.graph.guards import read_guards
from quantizer.graph.network import Network
from quantizer.graph.nodes import NodeMetadata, get_argument
from quantizer.graph.pytree import Template
from quantizer.graph.signature import Effects, Parameters, Signature, get_dtype_name


def lift_program(
    program: ExportedProgram, model: nn.Module, parameters: Parameters, inputs: Template, effects: Effects
) -> Network:
    """Return a `Network` with the program's parameters and buffers as constants, and a module path for each node."""
    graph, specs = program.graph, program.graph_signature
    placeholders = dict(zip(graph.find_nodes(op="placeholder"), specs.input_specs, strict=True))
    traced = [node.meta["val"] for node, spec in placeholders.items() if spec.kind is InputKind.USER_INPUT]
    returned = zip(get_argument(graph.output_node(), 0), specs.output_specs, strict=True)
    outputs = [node for node, spec in returned if spec.kind is OutputKind.USER_OUTPUT]
    signature = Signature(
        parameters,
        inputs,
        [get_dtype_name(value) for value in traced],
        *read_guards(traced),
        [list(map(get_size_hint, value.shape)) for value in traced],
        effects.outputs,
        [get_dtype_name(node.meta["val"]) for node in outputs],
        effects.written,
        effects.arguments_after,
    )
    network = Network(fx.Graph(), signature)
    end = network.graph.output(())
    modules = dict(model.named_modules(remove_duplicate=False))
    state = {**program.state_dict, **program.constants}
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in placeholders and placeholders[node].kind is not InputKind.USER_INPUT:
            path = str(placeholders[node].target)
            if not isinstance(state.get(path), Tensor):
                raise CaptureError(f"it holds {path}, which is not a tensor")
            copies[node] = network.add_constant(state[path], _strip_wrappers(path), end)
        elif node.op == "get_attr":
            branch = operator.attrgetter(node.target)(program.graph_module)
            copies[node] = network.add_constant(_lift_branch(branch), node.name, end)
        elif node.op != "output":
            with network.graph.inserting_before(end):
                copies[node] = network.graph.node_copy(node, copies.__getitem__)
            value, metadata = node.meta.get("val"), _read_module_origin(node, modules)
            metadata.shape = tuple(map(get_size_hint, value.shape)) if isinstance(value, Tensor) else None
            metadata.dynamic_dims = _find_dims(value, is_symbolic)
            metadata.data_dependent_dims = _find_dims(value, is_data_dependent)
            # An operation such as `nonzero` or NMS introduces a data-dependent size.
            binds_size = bool(node.meta.get("unbacked_bindings")) and not isinstance(node.target, HigherOrderOperator)
            copies[node].meta = {"info": metadata, "val": value, "sized_by_values": binds_size}
    end.args = (tuple(copies[node] for node in outputs),)
    return network


class Branch(Network):
    """The body of a `torch.cond` or a loop. It stays in float."""

    def __init__(self) -> None:
        super().__init__(fx.Graph(), Signature(Parameters([], {}), None, [], [], [], [], None, []))

    def compute_node(self, node: Node, values: Any) -> Any:
        return values[node] if node.op == "placeholder" else super().compute_node(node, values)

    def forward(self, *args: Any) -> Any:
        return tuple(self.run(args))


def _lift_branch(module: fx.GraphModule) -> Branch:
    if module.graph.find_nodes(op="get_attr"):
        raise CaptureError("it nests one torch.cond or loop in another")
    branch = Branch()
    outputs = branch.graph.graph_copy(module.graph, {})
    branch.graph.output(tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,))
    for node in branch.graph.nodes:
        node.meta = {"info": NodeMetadata(name=node.name)}
    return branch


def _strip_wrappers(path: str) -> str:
    return path.removeprefix("model").removeprefix(".").removeprefix("_traced.")


def _read_module_origin(node: Node, modules: dict[str, nn.Module]) -> NodeMetadata:
    if "origin" in node.meta.get("custom", {}):  # from a program that the user exported
        call_id, scope, cls = node.meta["custom"]["origin"]
        return NodeMetadata(scope=scope, module_types=(str(cls).rpartition(".")[2],), call_id=call_id)
    for call_id, (path, _) in reversed(node.meta.get("nn_module_stack", {}).items()):
        scope = _strip_wrappers(path)
        if scope in modules:
            types = tuple(base.__name__ for base in type(modules[scope]).__mro__ if base not in (nn.Module, object))
            return NodeMetadata(scope=scope, module_types=types, call_id=call_id)
    return NodeMetadata()


def _find_dims(value: Any, predicate: Callable[[Any], bool]) -> tuple[int, ...]:
    sizes = value.shape if isinstance(value, Tensor) else [value]
    return tuple(dim for dim, size in enumerate(sizes) if predicate(size))

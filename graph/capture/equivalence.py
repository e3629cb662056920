"""Checks that a captured graph computes the same outputs as its module."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from quantizer.errors import CaptureError, summarize_error
from quantizer.graph.capture.batch_probe import BatchProbe
from quantizer.graph.capture.model_runner import fork_rng
from quantizer.graph.guards import evaluate_guard
from quantizer.graph.network import Network
from quantizer.graph.nodes import call_node, get_metadata, get_numel
from quantizer.graph.ops import Trait, has_trait
from quantizer.graph.passes.canonical import unpin_device
from quantizer.graph.patterns import find_reachable, get_consumers
from quantizer.graph.signature import describe_tensors

_MAX_PAIR_NUMEL = 2**23  # of one activation. A graph with a larger one is checked on a single sample only
_DISCRETE = Trait.SELECTS | Trait.COMPARES | Trait.DISCONTINUOUS
_ASPECT_RATIOS = ((1, 1), (1, 2), (2, 1), (1, 16), (16, 1))
_RESIZING_FUNCTION = "TruncToInt"


class SelectionReplay:
    """Runs a graph as it was captured, which calls the model's own kernels and so makes the model's own selections.

    Normalization changes float rounding, and that can reorder near ties. The normalized graph is therefore run with
    these masks and indices. The tensors that they are computed from become extra outputs until `remove_probes`, so
    that the layers are checked even if nothing is selected.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._output_count = network, len(network.outputs)
        network.remove_dead_nodes()  # the trace's assertions
        input_dependent = find_reachable(network.inputs, get_consumers)
        tensors = {node: node.meta["val"] for node in network.operations if node in input_dependent}
        discrete = {node for node, value in tensors.items() if not (value.is_floating_point() or value.is_complex())}
        data_dependent = {node for node in network.nodes if get_metadata(node).data_dependent_dims}
        selected = discrete | data_dependent
        network.outputs += [x for x in tensors if x not in selected and selected.intersection(get_consumers(x))]
        self._captured = network.copy()
        pairs = zip(self._captured.nodes, network.nodes, strict=True)
        self._discrete = {captured: node for captured, node in pairs if node in discrete}
        unpin_device(self._captured)  # its constants are all on the device, even those that the model kept on the CPU

    def run(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], dict[Node, Tensor]]:
        """Return the outputs with the probes, and the masks and indices by the normalized graph's nodes."""
        selections: dict[Node, Tensor] = {}

        def evaluate(node: Node, values: Mapping[Node, Any]) -> Any:
            if node.op != "call_function":
                return values[node].contiguous() if node.op == "placeholder" else self._captured.get_constant(node)
            value = call_node(node, values)
            if node in self._discrete:
                selections[self._discrete[node]] = value
            return value

        return self._captured.run(tensors, evaluate=evaluate), selections

    def remove_probes(self) -> None:
        self._network.outputs = self._network.outputs[: self._output_count]
        self._network.remove_dead_nodes()


class EquivalenceCheck:
    """Compares `network` with the module of `probe`. A graph that selects features by value needs a `replay`."""

    def __init__(self, network: Network, probe: BatchProbe, replay: SelectionReplay | None) -> None:
        self._network, self._probe, self._replay = network, probe, replay
        self._is_close = partial(probe.is_close, allows_ties=any(has_trait(node, _DISCRETE) for node in network.nodes))

    def run(self, has_dynamic_batch: bool) -> None:
        """Raise a CaptureError for a mismatch. Record the graph's metadata, final guards and batch axes."""
        network, probe = self._network, self._probe
        if self._replay and len(probe.tensors) == 1:
            self._relax_resize_guards(probe.tensors[0])
        if not probe.is_resizable or not has_dynamic_batch:
            self._guard_sizes_of_one(probe.tensors, skips_batch=False)
            self._check_outputs(probe.tensors, probe.example_outputs or probe.runner.run(probe.tensors))
            return
        self._guard_sizes_of_one(probe.resize_inputs(1 if probe.can_run(1) else 2), skips_batch=True)
        single = self._check_batch(1)
        pair = [] if single and max(map(get_numel, network.nodes)) > _MAX_PAIR_NUMEL else self._check_batch(2)
        if self._replay:
            return
        # `batch_independent` also requires the batch on axis 0 of every input and output, with any size.
        if single and set(probe.axes) == {0} and not network.signature.constrains_batch:
            is_batch_first = all(output.shape[:1] == (1,) for output in single)
            network.batch_independent = is_batch_first and all(map(self._is_close, (x[1:] for x in pair), single))
        if probe.is_independent or network.batch_independent:
            network.batch_axes = probe.axes

    def _check_batch(self, batch_size: int) -> list[Tensor]:
        """Check the graph's outputs for `batch_size` and return them, or an empty list if the module gave none."""
        expected = self._probe.outputs.get(batch_size)
        return [] if expected is None else self._check_outputs(self._probe.resize_inputs(batch_size), expected)

    def _compare_with_module(self, *tensors: Tensor) -> bool | None:
        """Return whether the graph matches the module on `tensors`, or None if the module fails on them."""
        if (expected := self._probe.runner.try_run(list(tensors))) is None:
            return None
        try:
            self._check_outputs(list(tensors), expected)
        except CaptureError:
            return False
        return True

    def _relax_resize_guards(self, image: Tensor) -> None:
        """Remove each guard on the resized `image` that fails for an aspect ratio at which the graph is still correct.

        torch records whether a feature map has a size of one, for the sake of strides. A model that resizes its input
        computes at sizes that calibration does not choose, so such guards would reject images of other aspect ratios.
        """
        guards, shape = self._network.signature.guards, self._network.signature.shapes[0]
        if image.ndim not in (3, 4) or not image.is_floating_point() or shape[-2:] != [None, None]:
            return
        side = max(image.shape[-2:])
        for ratios in _ASPECT_RATIOS:
            size = [max(2, side * ratio // max(ratios)) for ratio in ratios]
            resized = nn.functional.interpolate(image.reshape(1, -1, *image.shape[-2:]), size)
            resized = resized.view(*image.shape[:-2], *size)
            failing = [guard for guard in guards if not evaluate_guard(guard, [resized.shape])]
            if failing and all(_RESIZING_FUNCTION in str(x) for x in failing) and self._compare_with_module(resized):
                guards[:] = [guard for guard in guards if guard not in failing]

    def _guard_sizes_of_one(self, tensors: list[Tensor], *, skips_batch: bool) -> None:
        """Add a guard for each dynamic size at which a value of 1 makes the module differ. Tracing records none."""
        signature = self._network.signature
        dims_by_size: dict[int, list[tuple[int, int]]] = {}
        for index, (tensor, batch_axis) in enumerate(zip(tensors, self._probe.axes, strict=True)):
            for dim, size in enumerate(tensor.shape):
                if signature.shapes[index][dim] is None and not (skips_batch and dim == (batch_axis or 0)):
                    dims_by_size.setdefault(size, []).append((index, dim))
        for dims in dims_by_size.values():
            narrowed = list(tensors)
            for index, dim in dims:
                narrowed[index] = narrowed[index].narrow(dim, 0, 1)
            if signature.accepts_inputs(narrowed) and self._compare_with_module(*narrowed) is False:
                signature.guards.extend(["Unequality", ["size", index, dim], 1] for index, dim in dims)

    def _check_outputs(self, tensors: list[Tensor], expected: list[Tensor]) -> list[Tensor]:
        comparisons, selections, inputs = [], None, describe_tensors(tensors)
        try:
            if self._replay:
                with fork_rng(tensors):
                    captured, selections = self._replay.run(tensors)
                comparisons, expected = [(captured[: len(self._network.signature.output_dtypes)], expected)], captured
            with fork_rng(tensors):
                actual = self._network.record_metadata(tensors, selections)
        except Exception as error:
            raise CaptureError(f"its graph fails on {inputs} with {summarize_error(error)}") from error
        for outputs, references in [*comparisons, (actual, expected)]:
            if len(outputs) != len(references) or not all(map(self._is_close, outputs, references)):
                raise CaptureError(f"its graph and its code give different results on {inputs}")
        return actual

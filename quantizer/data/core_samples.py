"""Convert the samples of a network with post-processing into samples for its core."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.data.samples import Samples
from quantizer.graph.batching import are_samples_independent
from quantizer.graph.network import Network
from quantizer.graph.nodes import get_metadata, get_name
from quantizer.graph.postprocessing import extract_core, find_core_outputs, find_selections
from quantizer.resources.budget import Budget
from quantizer.resources.process_group import ProcessGroup

_TOLERANCE = 2e-3  # of an output's largest value


def extract_core_samples(samples: Samples, budget: Budget, ranks: ProcessGroup) -> Samples:
    """Return samples for the core of `samples.network`, and empty `samples`."""
    network = samples.network
    selection_examples = _record_selections(samples, budget, ranks) if find_selections(network) else []
    core = extract_core(network, selection_examples)
    if not selection_examples and core.is_batched and not core.signature.constrains_batch:
        results = ranks.all_gather(_is_batch_independent(core, samples.batches[0].load()) if samples.batches else None)
        core.batch_independent = False not in results
    core_samples = Samples(core, samples.cache, complete_network=network)
    while samples.batches:
        tensors = samples.batches.pop(0).load()
        core_samples.update_batch_size(tensors)
        core_samples.add(tensors)
    core_samples.finish()
    return core_samples


def _record_selections(samples: Samples, budget: Budget, ranks: ProcessGroup) -> list[Tensor]:
    """Append the float network's selections to each batch's inputs, and return an empty tensor of each one's type.

    Each data-dependent size in the core is annotated with the largest value that it takes.
    """
    network = samples.network.copy()
    selections = find_selections(network)
    network.outputs = selections + find_core_outputs(network)
    network.remove_dead_nodes()
    nodes = [node for node in network.operations if get_metadata(node).data_dependent_dims]
    shapes, examples = dict[str, tuple[int, ...]](), []

    def record_shape(node: Node, value: Tensor) -> None:
        shapes[get_name(node)] = max(shapes.get(get_name(node), ()), tuple(value.shape))

    hooks = {node: partial(record_shape, node) for node in nodes}
    for batch in samples.batches:
        values = network.run(batch.load(), hooks)[: len(selections)]
        batch.inputs = batch.inputs + [samples.cache.put(value.clone()) for value in values]
        examples = [torch.empty([0] * value.ndim, dtype=value.dtype) for value in values]
        budget.enforce_budget(streaming=True)
    shapes_by_rank, originals = ranks.all_gather(shapes), samples.network.index_by_name()
    for name in map(get_name, nodes):
        get_metadata(originals[name]).shape = max(rank_shapes.get(name, ()) for rank_shapes in shapes_by_rank)
    return next(filter(None, ranks.all_gather(examples)))


def _is_batch_independent(core: Network, tensors: Sequence[Tensor]) -> bool:
    """Return whether a sample gives the same outputs alone as it does after another sample."""
    if any(tensor.shape[:1] != tensors[0].shape[:1] for tensor in tensors):
        return False
    single, pair = ([tensor[indices] for tensor in tensors] for indices in ([0], [-1, 0]))
    if len(tensors[0]) == 1:
        pair = [torch.cat([tensor.flip(-1), tensor]) for tensor in tensors]
    if not core.signature.accepts_inputs(single) or not core.signature.accepts_inputs(pair):
        return False
    alone, paired = core.run(single), core.run(pair)
    is_batch_first = all((a.shape[:1], b.shape[:1]) == ((1,), (2,)) for a, b in zip(alone, paired, strict=True))
    return is_batch_first and are_samples_independent(alone, paired, _is_close)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = _TOLERANCE * expected.abs().max().item()
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, tolerance)

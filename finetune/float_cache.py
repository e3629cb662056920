"""Cache each layer's float output during calibration, so that reconstruction never runs the float model."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.data.samples import MicroBatch, Samples
from quantizer.finetune.solver_config import PRESETS, is_coarse
from quantizer.finetune.solvers.patches import MAX_INT8_TERMS
from quantizer.graph.layers import (
    count_output_channels,
    find_residual_add,
    get_channel_axis,
    get_matrix_shape,
    is_depthwise,
    to_rows,
)
from quantizer.graph.network import Hook
from quantizer.graph.nodes import get_first_input, get_name, get_numel
from quantizer.graph.ops import LINEAR, get_op
from quantizer.resources.process_group import ProcessGroup
from quantizer.resources.tensor_cache import CachedTensor, TensorCache

_HELD_OUT_RATIO = 1 / 6  # of held-out rows to fitted rows
_ROWS_PER_COLUMN = 4
_MIN_ROWS, _MAX_ROWS = 256, 2**16
_DENSE_ROWS, _GROUPED_ROWS, _BASE_ELEMENTS = 8192, 4096, 2**22  # what a layer gets however few columns it has
_MAX_OUTPUT_ELEMENTS = 2**23  # in the rows of one layer
_BLOCKWISE_ROWS, _BLOCKWISE_ROWS_PER_COLUMN, _BLOCKWISE_SAMPLES = 4096, 2.5, 32  # at least, for block-wise weights
_BIAS_ROWS, _BIAS_SAMPLES = 2048, 16  # sufficient for bias correction, without finetuning
_FORWARD_MACS = 5e10  # a small network gets as many samples as it can run within this budget


def choose_row_count(layer: Node, finetune: str | None) -> int:
    """Return the number of rows to fit `layer` to: a few for each column, and more where rows are cheap."""
    groups, outputs, columns = get_matrix_shape(layer)
    preset = PRESETS[finetune or "fast"]
    base_count = max(_BASE_ELEMENTS // (groups * (outputs + columns)), _DENSE_ROWS if groups == 1 else _GROUPED_ROWS)
    count = preset.row_multiplier * min(max(_ROWS_PER_COLUMN * columns, base_count), _MAX_ROWS)
    max_count = min(preset.max_input_elements // columns, _MAX_OUTPUT_ELEMENTS // outputs) // groups
    return max(_MIN_ROWS, min(count if finetune else _BIAS_ROWS, max_count, MAX_INT8_TERMS))


def choose_row_counts(annotation: Annotation, finetune: str | None, coarse: Collection[Node]) -> dict[Node, int]:
    """Return each layer's rows, up to `choose_row_count`. Only the `coarse` ones with few scales need that many."""
    counts = {}
    for layer in annotation.layers:
        counts[layer] = choose_row_count(layer, finetune) // (1 if layer in coarse else 4 if is_depthwise(layer) else 2)
        if layer in annotation.block_sizes:
            needed = max(_BLOCKWISE_ROWS, int(_BLOCKWISE_ROWS_PER_COLUMN * get_matrix_shape(layer)[2]))
            counts[layer] = min(counts[layer], needed * PRESETS[finetune or "fast"].row_multiplier)
    # Linear layers with one input share a Hessian if they have the same rows, which is worth up to half of them.
    linear = {layer: count for layer, count in counts.items() if get_op(layer) is LINEAR}
    for layer, count in linear.items():
        counts[layer] = min(linear[x] for x in get_first_input(layer).users if 2 * linear.get(x, -1) >= count)
    return counts


def choose_sample_count(samples: Samples, finetune: str | None, *, coarse: bool, low_bit: bool) -> float:
    """Return the maximum number of samples to fit the layers on. `coarse` layers double it, and so does `low_bit`."""
    if finetune is None:
        return _BIAS_SAMPLES
    return max(PRESETS[finetune].sample_count, samples.count_within_macs(_FORWARD_MACS)) * 2 ** (coarse + low_bit)


def limit_blockwise_samples(
    annotation: Annotation, row_counts: Mapping[Node, int], samples: Samples, ranks: ProcessGroup
) -> float:
    """Return how many samples supply `row_counts`, if block-wise weights are the only coarse quantizers."""
    others = [x for x in annotation.layers if x not in annotation.block_sizes and is_coarse(annotation, x)]
    if others or not annotation.block_sizes.keys() & annotation.layers:
        return math.inf
    size_ratio = ranks.sum_scalar(samples.example_count) / ranks.sum_scalar(samples.seen_count)  # of an average sample
    rows = {
        x: size_ratio * get_numel(x) / count_output_channels(x)
        for x in annotation.layers
        if x in annotation.block_sizes
    }
    return max(_BLOCKWISE_SAMPLES, *(row_counts[x] / max(1, rows[x]) for x in rows))


@dataclass
class FloatRows:
    """Rows of a layer's output for one micro-batch, as float16 multiples of `scale` about each channel's mean."""

    shape: Sequence[int]
    scale: float
    positions: CachedTensor
    rows: CachedTensor
    means: CachedTensor

    @property
    def count(self) -> int:
        return self.rows.shape[0]

    def load(self, gains: Tensor, shifts: Tensor) -> Tensor:
        rows = self.rows.get().float()
        return torch.addcmul(shifts + self.means.get() * gains, rows, gains, value=self.scale, out=rows)


class FloatCache:
    """Each layer's float output, at the sampled positions that its fit uses."""

    def __init__(
        self,
        row_counts: Mapping[Node, int],
        batches: Sequence[MicroBatch],
        cache: TensorCache,
        ranks: ProcessGroup,
    ) -> None:
        """`row_counts` has the number of rows to fit each layer to, on all ranks together."""
        self.batches = dict.fromkeys(batches).keys()  # an ordered set
        self.targets: dict[str, list[FloatRows]] = {get_name(layer): [] for layer in row_counts}
        self._cache, self._random = cache, np.random.default_rng([torch.initial_seed(), 0])
        self._seen_counts = {False: 0, True: 0}  # by `held_out`, as are the totals
        self._totals = {x: ranks.sum_scalar(sum(b.count for b in batches if b.held_out == x)) for x in (False, True)}
        self._row_counts = row_counts
        self._layers_by_output = {find_residual_add(layer) or layer: layer for layer in row_counts}

    def count_rows(self, layer: Node) -> int:
        """Return the number of rows that this rank holds for the layer's fit."""
        pairs = zip(self.targets[get_name(layer)], self.batches, strict=True)
        return sum(rows.count for rows, batch in pairs if not batch.held_out)

    def evict_rows(self, name: str) -> None:
        """Move a layer's rows out of memory, if other tensors did not fit in it. Only another round would read them."""
        for target in self.targets[name] if self._cache.file.size else ():
            target.rows.spill()

    def has_rows(self, layers: Iterable[Node]) -> bool:
        """Return whether it also serves `layers`, which belong to another annotation of the same float network."""
        cached = {(get_name(x), get_name(layer)) for x, layer in self._layers_by_output.items()}
        names = [(get_name(find_residual_add(layer) or layer), get_name(layer)) for layer in layers]
        return cached.issuperset(names)

    def make_hooks(self, batch: MicroBatch, mask: Tensor | None) -> dict[Node, Hook]:
        """Return the hooks that cache the rows of the next `batch`, which is one of `batches`.

        They leave out the padded tokens, where `mask` [samples, positions] is False.
        """
        per_sample = (_HELD_OUT_RATIO if batch.held_out else 1) / self._totals[batch.held_out]
        start = self._seen_counts[batch.held_out]
        self._seen_counts[batch.held_out] += batch.count
        fractions = (per_sample * start, per_sample * (start + batch.count))
        sample_rows = partial(self._sample_rows, fractions, mask, {})
        return {node: partial(sample_rows, layer) for node, layer in self._layers_by_output.items()}

    def _sample_rows(
        self,
        fractions: tuple[float, float],
        mask: Tensor | None,
        drawn: dict[tuple, Tensor],
        layer: Node,
        output: Tensor,
    ) -> None:
        """Cache rows of `output`. `fractions` of the layer's row count are due before and after this micro-batch.

        Linear layers with one input take the same positions from `drawn`, so that they can share a Hessian.
        """
        rows = to_rows(output, get_channel_axis(layer))
        before, after = (math.ceil(self._row_counts[layer] * fraction) for fraction in fractions)
        unmasked = None
        if mask is not None and get_op(layer) is LINEAR and output.shape[:-1] == mask.shape:
            unmasked = mask.flatten().nonzero()[:, 0].cpu()
        total = len(rows if unmasked is None else unmasked)
        count = min(after - before, total)
        key = (get_first_input(layer) if get_op(layer) is LINEAR else layer, count, len(rows))
        if key not in drawn:
            edges = np.arange(count + 1) * total // max(1, count)  # stratified: one row from each interval
            indices = torch.from_numpy(self._random.integers(edges[:-1], edges[1:]))
            drawn[key] = (indices if unmasked is None else unmasked[indices]).to(output.device)
        positions = drawn[key]
        rows = rows.index_select(0, positions)
        means = rows.sum(0) / max(1, count)  # an offset would otherwise use up float16's precision
        rows -= means
        scale = max(*map(abs, torch.stack(rows.aminmax()).tolist()), 1e-30) / 2**15 if count else 1.0
        cached = map(self._cache.put, (positions, rows.div_(scale).half(), means))
        self.targets[get_name(layer)].append(FloatRows(output.shape, scale, *cached))

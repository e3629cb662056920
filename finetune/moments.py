"""Second moments of the float inputs that recurrent matrices and tied tables multiply."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from quantizer.calibration.annotation import Annotation
from quantizer.data.samples import MicroBatch
from quantizer.graph.network import Hook
from quantizer.graph.nodes import get_argument, get_first_input, get_name, get_shape
from quantizer.resources.process_group import ProcessGroup


@dataclass
class Moments:
    """Statistics of the rows that one matrix multiplies."""

    gram: Tensor  # the sum of xᵀx
    row_count: int = 0
    abs_max: float = 0.0

    def add_rows(self, x: Tensor) -> None:
        rows = x.reshape(-1, x.shape[-1]).to(self.gram.dtype)
        self.gram.addmm_(rows.T, rows)
        self.row_count += len(rows)
        self.abs_max = max(self.abs_max, rows.abs().max().item() if rows.numel() else 0)

    def finalize(self, ranks: ProcessGroup) -> "Moments":
        row_count = int(ranks.sum_scalar(self.row_count))
        return Moments(ranks.all_reduce_sum(self.gram), row_count, ranks.max_scalar(self.abs_max))

    def rescale(self, scales: Tensor, added_variance: Tensor) -> "Moments":
        """Return the moments after independent noise of `added_variance` and a multiplication by `scales`."""
        gram, scales = self.gram.clone(), scales.to(self.gram)
        gram.diagonal().add_(added_variance.to(gram) * self.row_count)
        return Moments(gram * scales * scales[:, None], self.row_count)

    def compute_energy(self, matrix: Tensor) -> float:
        """Return the sum of the squared products of the rows with `matrix`."""
        return ((matrix @ self.gram) * matrix).sum().item()


class HeadMoments:
    """The moments of each tied head's input, by the name of its table."""

    def __init__(self, annotation: Annotation, device: torch.device) -> None:
        self._inputs = {get_name(table): get_first_input(head) for table, head in _find_heads(annotation).items()}
        sizes = {name: get_shape(x)[-1] + 1 for name, x in self._inputs.items()}  # a column of ones gives the sums
        self._moments = {  # by `held_out`. float64 keeps the centering exact
            (name, held_out): Moments(torch.zeros(size, size, dtype=torch.float64, device=device))
            for name, size in sizes.items()
            for held_out in (False, True)
        }

    def add_hooks(self, batch: MicroBatch, hooks: Mapping[Node, Hook]) -> dict[Node, Hook]:
        """Return `hooks`, with those that observe `batch` too."""

        def observe_input(moments: Moments, other_hook: Hook | None, x: Tensor) -> None:
            moments.add_rows(torch.nn.functional.pad(x, [0, 1], value=1))
            if other_hook:
                other_hook(x)

        result = dict(hooks)
        for name, x in self._inputs.items():
            result[x] = partial(observe_input, self._moments[name, batch.held_out], result.get(x))
        return result

    def finalize(self, ranks: ProcessGroup) -> None:
        self._moments = {key: moments.finalize(ranks) for key, moments in self._moments.items()}

    def select_moments(self, annotation: Annotation, *, held_out: bool) -> dict[Node, Moments]:
        """Return the moments by table. They are about the mean if the head's bias can correct that."""
        result = {}
        for table, head in _find_heads(annotation).items():
            fitted, selected = (self._moments[get_name(table), x] for x in (False, held_out))
            selected = selected if selected.row_count else fitted
            mean = fitted.gram[-1, :-1] / max(1, fitted.row_count) * annotation.has_bias(head)
            centering = torch.cat([torch.eye(len(mean)).to(mean), -mean[None]])
            result[table] = Moments((centering.T @ selected.gram @ centering).float(), selected.row_count)
        return result


def _find_heads(annotation: Annotation) -> dict[Node, Node]:
    """Return the tied head of each table. Of several, the last counts."""
    return {get_argument(x, "weight"): x for x in annotation.layers if annotation.find_tied_lookups(x)}

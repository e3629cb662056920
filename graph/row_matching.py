"""Compares tensors whose rows were selected by value, and so may differ in number and order."""

import math

import torch
from torch import Tensor

_MAX_QUERY_ROWS = 256  # from each tensor
_BLOCK_ROWS = 2**14  # candidates that are searched at once


def compute_row_distances(actual: Tensor, expected: Tensor, dim: int = 0) -> Tensor:
    """Return the distance from rows of each tensor along `dim` to the nearest row of the other tensor.

    A distance is the RMS difference, with each column scaled to unit RMS. It is infinite for a row that the longer
    tensor has in excess, and for all rows if the tensors differ in another dimension.
    """
    first, second = (_to_matrix(x, dim) for x in (actual, expected))
    row_count = min(len(first), _MAX_QUERY_ROWS) + min(len(second), _MAX_QUERY_ROWS)
    if not first.numel() or not second.numel() or first.shape[1] != second.shape[1]:
        return torch.full((row_count,), 0.0 if first.shape == second.shape else math.inf)
    scale = torch.cat([first, second]).square().mean(0).mul(first.shape[1]).sqrt().clamp_min(1e-30)
    first, second = first / scale, second / scale
    distances = torch.cat([_search_nearest(first, second), _search_nearest(second, first)]).sort().values.float()
    excess_count = round(row_count * abs(len(first) - len(second)) / (len(first) + len(second)))
    distances[row_count - excess_count :] = math.inf
    return distances


def _to_matrix(x: Tensor, dim: int) -> Tensor:
    rows = torch.atleast_1d(x.detach()).movedim(dim, 0)[..., None].flatten(1)
    return rows.to("cpu", torch.float32).nan_to_num().double()


def _search_nearest(rows: Tensor, candidates: Tensor) -> Tensor:
    queries = rows[torch.linspace(0, len(rows) - 1, min(len(rows), _MAX_QUERY_ROWS), dtype=torch.float64).long()]
    return torch.stack([torch.cdist(queries, block).amin(1) for block in candidates.split(_BLOCK_ROWS)]).amin(0)

"""Weight matrices that stay in half precision or in integers, and become float32 a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

aten = torch.ops.aten
Rows = slice | Tensor  # a tensor is a vector of row indices
_CPU_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 2**20, 2**25  # converted at a time, to stay in a CPU's cache
_METADATA_NAMES = frozenset(
    "shape ndim dtype device layout nbytes requires_grad is_cpu is_cuda "  # noqa: SIM905
    "size dim numel __len__ is_floating_point is_complex new_empty new_zeros new_ones".split()
)


class MatrixStorage(nn.Module):
    """The stored form of a `CompactMatrix`. As a module, it moves to another device with its network."""

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.placeholder = nn.Parameter(torch.full((), torch.nan, dtype=torch.float32, device=device), False)

    def read_rows(self, rows: Rows) -> Tensor:
        """Return `rows` of the matrix as a new float32 tensor."""
        raise NotImplementedError

    def to_matrix(self) -> "CompactMatrix":
        matrix = self.placeholder.expand(self.shape).as_subclass(CompactMatrix)
        matrix.stored = self
        return matrix


class HalfStorage(MatrixStorage):
    """A float16 or bfloat16 matrix, in any layout. Its memory may be that of the user's model."""

    data: Tensor

    def __init__(self, data: Tensor) -> None:
        super().__init__(data.shape, data.device)
        self.register_buffer("data", data.detach())

    def read_rows(self, rows: Rows) -> Tensor:
        return select_rows(self.data, rows).to(torch.float32, memory_format=torch.contiguous_format)


class _TransformedStorage(MatrixStorage):
    def __init__(self, source: MatrixStorage, transform: Callable[[Tensor], Tensor]) -> None:
        super().__init__(source.shape, source.placeholder.device)
        self._source, self._transform = source, transform

    def read_rows(self, rows: Rows) -> Tensor:
        return self._transform(self._source.read_rows(rows))


class CompactMatrix(Tensor):
    """A read-only float32 matrix without float32 memory. It is valid in any torch function.

    Slicing rows, `aten.embedding` and `graph.kernels.compute_linear` convert only the rows that they need. Any other
    function converts the whole matrix for the duration of its call.
    """

    stored: MatrixStorage

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _METADATA_NAMES:
            return Tensor.__torch_function__(function, (Tensor,), args, kwargs)
        if args and isinstance(args[0], cls) and (result := _apply_compactly(name, args[0], args[1:])) is not None:
            return result
        args, kwargs = map_aggregate((tuple(args), kwargs or {}), to_dense)
        return function(*args, **kwargs)


def to_dense(value: Any) -> Any:
    """Return a `CompactMatrix` as an ordinary tensor, and any other `value` unchanged."""
    return value.stored.read_rows(slice(None)) if isinstance(value, CompactMatrix) else value


def scale_columns(matrix: Tensor, scales: Tensor, operation: Callable[[Tensor, Tensor], Tensor] = torch.mul) -> Tensor:
    """Return `operation(matrix, scales)`. For a `CompactMatrix`, it is applied to the rows as they are read."""
    scales = scales.to(matrix.device)
    if isinstance(matrix, CompactMatrix):
        return _TransformedStorage(matrix.stored, lambda rows: operation(rows, scales)).to_matrix()
    return operation(matrix, scales)


def select_rows(matrix: Tensor, rows: Rows) -> Tensor:
    """Index the first dimension. Like an embedding, reject negative indices."""
    return matrix[rows] if isinstance(rows, slice) else matrix.index_select(0, rows)


def iterate_row_chunks(matrix: Tensor) -> Iterator[slice]:
    """Yield consecutive ranges of rows that are small enough to convert at once."""
    elements = _CPU_CHUNK_ELEMENTS if matrix.is_cpu else _GPU_CHUNK_ELEMENTS
    step = max(1, elements // max(1, matrix.shape[1:].numel()))
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def _apply_compactly(name: str, matrix: CompactMatrix, args: Sequence[Any]) -> Tensor | None:
    """Return the result of the function `name` if it needs no float32 copy of `matrix`, and otherwise None."""
    stored = matrix.stored
    if name == "__getitem__" and isinstance(args[0], slice):
        return stored.read_rows(args[0])
    if name == "embedding.default":
        return stored.read_rows(args[0].flatten()).view(*args[0].shape, stored.shape[1])
    if name == "to" and args == ("meta",):
        return torch.empty(stored.shape, dtype=torch.float32, device="meta")
    if isinstance(stored, HalfStorage) and name in ("t.default", "transpose.int", "permute.default"):
        operation, _, overload = name.partition(".")
        return HalfStorage(getattr(getattr(aten, operation), overload)(stored.data, *args)).to_matrix()
    return None


class ChunkedLinear(torch.autograd.Function):
    """Computes x @ weightᵀ with `kernel`, for one chunk of rows at a time. Autograd keeps no float32 weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stored: MatrixStorage, kernel: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.stored, x = stored, x.contiguous()
        result = x.new_empty(*x.shape[:-1], stored.shape[0])
        for rows in iterate_row_chunks(stored.to_matrix()):
            result[..., rows] = kernel(x, stored.read_rows(rows))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        output_count, column_count = ctx.stored.shape
        flat = gradient.reshape(-1, output_count)
        result = flat.new_zeros(len(flat), column_count)
        for rows in iterate_row_chunks(ctx.stored.to_matrix()):
            result.addmm_(flat[:, rows], ctx.stored.read_rows(rows))
        return result.view(*gradient.shape[:-1], column_count), None, None

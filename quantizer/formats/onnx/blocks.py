"""The two forms of block-wise weights in ONNX: the standard DequantizeLinear, and ONNX Runtime's MatMulNBits."""

from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn.functional import pad

from quantizer.core.qtensor import QuantizedTensor
from quantizer.formats.onnx.storage import NBITS_BLOCK_SIZE
from quantizer.formats.onnx.writer import Value, Writer
from quantizer.graph.blocks import split_blocks
from quantizer.util.digests import compute_digest

_INT8_ACCURACY_LEVEL = 4  # MatMulNBits then quantizes each block of its input to 8 bits


class _Initializers(NamedTuple):
    data: Value
    scale: Value
    zero_point: Value


class StandardBlocks:
    """Stores unsigned 4-bit or 8-bit matrices [rows, columns], which DequantizeLinear reads. Equal ones are shared."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._stored: dict[str, _Initializers] = {}

    def write_matrix(self, name: str, weight: QuantizedTensor) -> Value:
        """Write the dequantized `weight` of the node `name`."""
        attributes = {"axis": 1, "block_size": weight.block_size}
        return self._writer.add_op("DequantizeLinear", *self._store(name, weight), dtype=torch.float32, **attributes)

    def write_rows(self, name: str, weight: QuantizedTensor, indices: Value) -> Value:
        """Write a lookup in the table `weight` that dequantizes only the selected rows.

        Gather takes no 4-bit type, and OpenVINO expands a DequantizeLinear to float if a head reads it too.
        """
        add_op, (data, scale, zero_point) = self._writer.add_op, self._store(name, weight)
        data, zero_point = (add_op("Cast", x, to=ir.DataType.UINT8) for x in (data, zero_point))  # at load time
        data, scale, zero_point = (add_op("Gather", x, indices, axis=0) for x in (data, scale, zero_point))
        leading, (_, column_count) = [0] * indices.ndim, weight.int_data.shape
        blocks = add_op("Reshape", data.to(torch.float32), [*leading, weight.scale.shape[1], weight.block_size])
        centered = add_op("Sub", blocks, add_op("Unsqueeze", zero_point.to(torch.float32), [-1]))
        return add_op("Reshape", add_op("Mul", centered, add_op("Unsqueeze", scale, [-1])), [*leading, column_count])

    def _store(self, name: str, weight: QuantizedTensor) -> _Initializers:
        zero_point = (
            torch.zeros_like(weight.scale, dtype=torch.int8) if weight.zero_point is None else weight.zero_point
        )
        key = compute_digest([weight.int_data, weight.scale, zero_point], str(weight.bits))
        if key not in self._stored:
            data, zero_point = (_to_unsigned(x, weight.bits) for x in (weight.int_data, zero_point))
            self._stored[key] = self._add_initializers(f"{name}.blocks", weight, data, zero_point)
        return self._stored[key]

    def _add_initializers(self, name: str, weight: QuantizedTensor, data: Tensor, zero_point: Tensor) -> _Initializers:
        dtype = ir.DataType.UINT4 if _get_storage_bits(weight.bits) == 4 else ir.DataType.UINT8

        def add_integers(suffix: str, x: Tensor) -> Value:
            tensor = ir.Tensor(x.numpy().view(dtype.numpy()), dtype, name=name + suffix)
            return Value(self._writer, self._writer.tape.initializer(tensor), x.dtype, x.shape)

        scale = self._writer.add_constant(f"{name}_scale", weight.scale)
        return _Initializers(add_integers("", data), scale, add_integers("_zero_point", zero_point))


class NBitsBlocks(StandardBlocks):
    """Stores matrices as MatMulNBits reads them, as bytes [rows, blocks, bytes of a block].

    ONNX Runtime would fuse the standard form into that operator, but only if it is transposed and has one consumer,
    which a tied table cannot be. A matrix with a scale for each row is stored with that one scale.
    """

    def write_product(self, name: str, weight: QuantizedTensor, x: Value, bias: Value | None) -> Value:
        """Write `x @ weight.T + bias` with the kernel that quantizes `x`."""
        (data, scale, zero_point), (row_count, column_count) = self._store(name, weight), weight.int_data.shape
        if not weight.block_size:  # the runtime repeats the scale at load time
            scale = self._writer.add_op("Expand", scale, list(data.example_shape[:2]))
        inputs = (x, data, scale, None if weight.zero_point is None else zero_point, None, bias)
        sizes: dict[str, Any] = {"K": column_count, "N": row_count, "block_size": weight.block_size or NBITS_BLOCK_SIZE}
        bits = _get_storage_bits(weight.bits)
        result = self._writer.add_op("MatMulNBits", *inputs, bits=bits, accuracy_level=_INT8_ACCURACY_LEVEL, **sizes)
        result.value.producer().domain = "com.microsoft"  # type: ignore[union-attr]
        result.value.dtype, result.value.shape = ir.DataType.FLOAT, ir.Shape([*[None] * (x.ndim - 1), row_count])
        return result

    def write_matrix(self, name: str, weight: QuantizedTensor) -> Value:
        """Write the dequantized `weight` in a form that the runtime folds at load time."""
        return self._dequantize(weight, self._store(name, weight), 1)

    def write_rows(self, name: str, weight: QuantizedTensor, indices: Value) -> Value:
        """Write a lookup that dequantizes only the selected rows."""
        rows = (self._writer.add_op("Gather", x, indices, axis=0) for x in self._store(name, weight))
        return self._dequantize(weight, _Initializers(*rows), indices.ndim)

    def _dequantize(self, weight: QuantizedTensor, rows: _Initializers, axis: int) -> Value:
        """Return the real values of `rows`, whose first `axis` dimensions index the rows."""
        add_op, bits, column_count = self._writer.add_op, _get_storage_bits(weight.bits), weight.int_data.shape[1]
        block_count, block_size = rows.data.example_shape[1], weight.block_size or NBITS_BLOCK_SIZE

        def unpack(packed: Value, dim: int, shape: list[int]) -> Value:
            values = packed.to(torch.float32)
            if bits == 4:  # the first value of a byte is its low half
                high = add_op("Floor", values / 16.0)
                halves = (add_op("Unsqueeze", x, [dim + 1]) for x in (values - high * 16.0, high))
                values = add_op("Concat", *halves, axis=dim + 1)
            return add_op("Reshape", values, [0] * axis + shape)

        zero_point: Value | float = 2.0 ** (bits - 1)
        if weight.zero_point is not None:
            padded = unpack(rows.zero_point, axis, [block_count + block_count % (8 // bits), 1])
            zero_point = add_op("Slice", padded, [0], [block_count], [axis])
        centered = add_op("Sub", unpack(rows.data, axis + 1, [block_count, block_size]), zero_point)
        blocks = add_op("Mul", centered, add_op("Unsqueeze", rows.scale, [-1]))
        result = add_op("Reshape", blocks, [0] * axis + [block_count * block_size])
        result = add_op("Slice", result, [0], [column_count], [axis]) if column_count % block_size else result
        return result.with_type(torch.float32, weight.int_data.shape)

    def _add_initializers(self, name: str, weight: QuantizedTensor, data: Tensor, zero_point: Tensor) -> _Initializers:
        data = split_blocks(data, weight.block_size or NBITS_BLOCK_SIZE)
        tensors = [data, weight.scale.view(len(data), -1), zero_point.view(len(data), -1)]
        if _get_storage_bits(weight.bits) == 4:
            tensors[::2] = map(_pack_nibbles, tensors[::2])
        names = (name, f"{name}_scale", f"{name}_zero_point")
        return _Initializers(*map(self._writer.add_constant, names, tensors))


def _get_storage_bits(bits: int) -> int:
    return 4 if bits <= 4 else 8


def _to_unsigned(int_data: Tensor, bits: int) -> Tensor:
    return int_data.view(torch.uint8) + 2 ** (_get_storage_bits(bits) - 1)  # the sum wraps around


def _pack_nibbles(x: Tensor) -> Tensor:
    even = pad(x, [0, x.shape[-1] % 2])
    return even[..., ::2] | (even[..., 1::2] << 4)

"""Integer weights for operators with float inputs and outputs. LiteRT runs them; Micro and Ethos-U do not."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from quantizer.core.qtensor import QuantizedTensor
from quantizer.formats.tflite.builder import INT4, Builder, FileTensor, Value, emit
from quantizer.lowering.unsupported import require_supported


def fits_int4(matrix: QuantizedTensor) -> bool:
    """Return whether `matrix` can be stored in 4 bits. The kernels need each row to start at a byte boundary."""
    return matrix.bits <= 4 and matrix.int_data.shape[1] % 2 == 0


def _create_matrix_tensor(name: str, matrix: QuantizedTensor) -> FileTensor:
    dtype = INT4 if fits_int4(matrix) else torch.int8
    tensor = FileTensor(name, matrix.int_data.shape, dtype, data=matrix.int_data)
    if not matrix.block_size:
        return replace(tensor, scales=matrix.scale.tolist())
    require_supported(fits_int4(matrix), f"with blocks of {matrix.bits} bits")
    scales = FileTensor(f"{name}_scale", matrix.scale.shape, torch.float16, data=matrix.scale.half())
    return replace(tensor, block_scales=scales)


def emit_dequantized_weight(builder: Builder, int_data: Tensor, scale: Tensor, axis: int) -> FileTensor:
    """Emit the weights of a float kernel. They stay int8, which XNNPACK dequantizes once, when it loads the file.

    `scale` is a vector along `axis`, or [rows, blocks]. DEQUANTIZE takes no blocks, so each is then stored as a row.
    """
    stored = int_data if scale.ndim == 1 else int_data.reshape(scale.numel(), -1)
    scales, order = scale.flatten().tolist(), tuple(range(stored.ndim))
    tensor = FileTensor(f"{builder.node_name}.weight", stored.shape, torch.int8, scales, axis=axis, data=stored)
    weight = emit("DEQUANTIZE", [tensor], Value(builder.create_tensor(stored.shape, None), order, builder))
    return weight.reshape_stored(int_data.shape).tensor


def emit_dynamic_linear(x: Value, weight: QuantizedTensor, bias: Tensor | None) -> Value:
    """Emit a linear layer whose kernel quantizes each row of the float `x`, with a scale and a zero point."""
    x, output_count = x.move_axis_last(-1), len(weight.int_data)
    *outer, feature_count = x.tensor.shape
    rows = x.reshape_stored([math.prod(outer), feature_count])
    inputs = [rows, _create_matrix_tensor(f"{x.builder.node_name}.weight", weight)]
    inputs += [None if bias is None else x.builder.create_constant(bias)]
    result = emit("FULLY_CONNECTED", inputs, rows, [math.prod(outer), output_count], asymmetricQuantizeInputs=True)
    return result.reshape_stored([*outer, output_count], x.order)


def emit_embedding_lookup(table: QuantizedTensor, indices: Value) -> Value:
    """Emit the kernel that dequantizes only the selected rows. A tied head's equal bytes are stored once."""
    builder, (_, width), count = indices.builder, table.int_data.shape, math.prod(indices.shape)
    inputs = [indices.to_layout().reshape_stored([count]), _create_matrix_tensor(f"{builder.node_name}.table", table)]
    rows = emit("EMBEDDING_LOOKUP", inputs, Value(builder.create_tensor([count, width], None), (0, 1), builder))
    return rows.reshape_stored([*indices.shape, width])

"""A quantized weight tensor: signed integers, their scales, and for blocks perhaps zero points."""

from dataclasses import dataclass, replace

from torch import Tensor

from quantizer.graph.blocks import split_blocks
from quantizer.graph.nodes import get_broadcast_shape


@dataclass(frozen=True)
class QuantizedTensor:
    """The weights of a layer, an embedding or a recurrent layer. All tensors are on the CPU.

    Without `block_size`, `scale` is a vector with one value for each index of `axis`, or a single value. With it,
    `int_data` is a matrix and `axis` is 1: `block_size` consecutive elements of a row share a scale, as in ONNX's
    DequantizeLinear, and `scale` is [rows, blocks]. The last block may be shorter.
    """

    int_data: Tensor  # int8, in torch's layout
    scale: Tensor
    bits: int
    axis: int = 0
    block_size: int | None = None
    zero_point: Tensor | None = None  # int8 within `bits`, one for each block. None means 0

    def dequantize(self) -> Tensor:
        if self.block_size:
            return dequantize_blocks(self.int_data, self.scale, self.zero_point, self.block_size)
        return self.int_data.float().mul_(self.scale.view(get_broadcast_shape(self.axis, self.int_data.ndim)))

    def select_rows(self, rows: slice | Tensor) -> "QuantizedTensor":
        """Return the weights at `rows` of dimension 0. Those of a transposed convolution have no such rows."""
        scale = self.scale if len(self.scale) < len(self.int_data) else self.scale[rows]
        zero_point = None if self.zero_point is None else self.zero_point[rows]
        return replace(self, int_data=self.int_data[rows], scale=scale, zero_point=zero_point)


def dequantize_blocks(int_data: Tensor, scale: Tensor, zero_point: Tensor | None, block_size: int) -> Tensor:
    """Return the real values of `int_data` [..., columns], given `scale` and `zero_point` [..., blocks]."""
    blocks = split_blocks(int_data, block_size).to(scale.dtype, copy=True)
    if zero_point is not None:
        blocks -= zero_point[..., None]
    return blocks.mul_(scale[..., None]).flatten(-2)[..., : int_data.shape[-1]].contiguous()

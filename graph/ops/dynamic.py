"""Dynamic quantization: a scale for each row of a tensor, computed from that row at run time."""

from torch import Tensor

from quantizer.graph.blocks import split_blocks
from quantizer.graph.ops.definition import Op, computes

FAKE_QUANTIZE_ROWS = Op("fake_quantize_rows", "DynamicQuantize")
MIN_ROW_MAGNITUDE = 1e-30  # stands for the range of a row of zeros


def compute_row_scales(x: Tensor, symmetric: bool, block_size: int | None) -> Tensor:
    """Return the 8-bit scales of `fake_quantize_rows`, in a shape that broadcasts to `x`."""
    if block_size:
        blocks = split_blocks(x, block_size)
        return compute_row_scales(blocks, symmetric, None).expand_as(blocks).flatten(-2)[..., : x.shape[-1]]
    low, high = x.amin(-1, keepdim=True).clamp_max(0), x.amax(-1, keepdim=True).clamp_min(0)
    if symmetric:
        return high.maximum(-low).clamp_min(MIN_ROW_MAGNITUDE) / 127
    return (high - low).clamp_min(MIN_ROW_MAGNITUDE) / 255


@computes(FAKE_QUANTIZE_ROWS, "quantizer.fake_quantize_rows")
def fake_quantize_rows(x: Tensor, symmetric: bool, block_size: int | None) -> Tensor:
    """Round `x` to 8 bits, with a scale for each row of its last dimension or for each `block_size` values of a row.

    Unless it is `symmetric`, each row also has a zero point, and `block_size` must be None.
    """
    if block_size:
        return (
            fake_quantize_rows(split_blocks(x, block_size), symmetric, None)
            .flatten(-2)[..., : x.shape[-1]]
            .contiguous()
        )
    scale = compute_row_scales(x, symmetric, None)
    values = (x / scale).round()
    if not symmetric:
        values = values.minimum(values.amin(-1, keepdim=True).clamp_max(0) + 255)
    return values * scale

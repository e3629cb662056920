"""3x3 convolutions by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). The error is about 1e-5 of the largest
nearby values. oneDNN has no such kernel for AVX2, where these matrix products are faster than its direct convolution.
"""

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import pad

from quantizer.graph.layers import get_groups, get_kernel_size, is_transposed
from quantizer.graph.nodes import get_argument, get_shape

_TILE, _PATCH = 4, 6  # the side of a tile of outputs, and of the inputs that it needs
WEIGHT_EXPANSION = _PATCH**2 // 3**2  # of the weights, by their transform
_MIN_CHANNELS = 64  # with fewer, the transforms cost more than they save
_MIN_TILES = 20  # in one product. With fewer, reading the larger weights costs more than is saved
_PASS_ELEMENTS = 2**19  # of the inputs that are transformed at once, so that they stay in the CPU's cache
_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_WEIGHT = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))  # in 24ths
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


def is_faster(layer: Node, growth: float) -> bool:
    """Return whether `convolve` supports `layer`, and is faster on inputs `growth` times the network's example."""
    if get_kernel_size(layer) != (3, 3) or is_transposed(layer) or get_groups(layer) > 1:
        return False
    if any(tuple(get_argument(layer, name)) != (1, 1) for name in ("stride", "padding", "dilation")):
        return False
    sample_count, _, height, width = get_shape(layer)
    tiles = _count_tiles(height) * _count_tiles(width)
    fills_tiles = 2 * height * width > tiles * _TILE**2
    has_channels = min(get_shape(get_argument(layer, "weight"))[:2]) >= _MIN_CHANNELS
    return has_channels and fills_tiles and growth * sample_count * tiles >= _MIN_TILES


def transform_weight(weight: Tensor) -> Tensor:
    """Return a matrix for each position in a patch: [36, inputs, outputs]."""
    outputs, inputs = weight.shape[:2]
    return _transform_tiles(_WEIGHT, weight.permute(2, 3, 1, 0) / 24**2).view(-1, inputs, outputs)


def convolve(x: Tensor, transformed: Tensor, bias: Tensor | None) -> Tensor:
    """Return `conv2d(x, weight, bias, padding=1)` in channels-last format, given `transform_weight(weight)`."""
    (sample_count, inputs, height, width), outputs = x.shape, transformed.shape[2]
    rows, columns = _count_tiles(height), _count_tiles(width)
    result = x.new_empty(sample_count, rows, _TILE, columns, _TILE, outputs)
    bias = x.new_zeros(outputs) if bias is None else bias
    padding = (0, 0, 1, columns * _TILE - width + 1, 1, rows * _TILE - height + 1)
    # Large weights are read again in each pass, so a pass covers at least as many inputs as weights.
    row_step = max(1, max(_PASS_ELEMENTS, transformed.numel()) // (_PATCH**2 * columns * inputs))
    batch_size = max(1, row_step // rows)
    for first in range(0, sample_count, batch_size):
        padded = pad(x[first : first + batch_size].movedim(1, -1), padding)
        patches = padded.unfold(1, _PATCH, _TILE).unfold(2, _PATCH, _TILE)
        for top in range(0, rows, row_step):
            destination = result[first : first + batch_size, top : top + row_step]
            block = patches[:, top : top + row_step].permute(4, 5, 0, 1, 2, 3)
            products = _transform_tiles(_INPUT, block).view(_PATCH**2, -1, inputs) @ transformed
            tiles = _transform_tiles(_OUTPUT, products).view(_TILE, _TILE, *block.shape[2:5], outputs)
            torch.add(tiles.permute(2, 3, 0, 4, 1, 5), bias, out=destination)
    result = result.view(sample_count, rows * _TILE, columns * _TILE, outputs)
    return result[:, :height, :width].contiguous().movedim(-1, 1)


def _count_tiles(length: int) -> int:
    return -(-length // _TILE)


def _transform_tiles(matrix: tuple[tuple[int, ...], ...], squares: Tensor) -> Tensor:
    """Apply `matrix` to the rows and the columns of `squares`, whose two sides are the leading dimensions."""
    transform = squares.new_tensor(matrix)
    outputs, inputs = transform.shape
    return transform @ (transform @ squares.reshape(inputs, -1)).view(outputs, inputs, -1)

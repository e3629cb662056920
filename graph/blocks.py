"""Split the last dimension of a tensor into blocks."""

from torch import Tensor
from torch.nn.functional import pad


def split_blocks(x: Tensor, block_size: int) -> Tensor:
    """Reshape [..., columns] to [..., blocks, `block_size`]. Zeros fill a partial last block."""
    missing = -x.shape[-1] % block_size
    return (pad(x, [0, missing]) if missing else x).unflatten(-1, (-1, block_size))

"""Allow TF32 for single operations. Everything else runs in full float32, as `isolate_torch_state` sets it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def allow_tf32() -> Iterator[None]:
    """Let CUDA's convolutions and matrix products round their operands to 11 significant bits."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as stack:
        for owner in (backends.cuda.matmul, backends.cudnn.conv):
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
            owner.fp32_precision = "tf32"
        yield

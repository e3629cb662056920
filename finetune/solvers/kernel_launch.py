"""Launch the Triton kernels on a GPU. If Triton is missing or cannot compile them, the caller runs its torch path."""

import contextlib
import importlib
import warnings
from typing import Any

import torch
from torch import Tensor

from quantizer.errors import summarize_error

_KERNEL_MODULE = "quantizer.finetune.solvers.triton_kernels"
_failed_kernels: set[tuple[str, torch.device]] = set()


def can_use_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype is torch.float32


def launch_kernel(name: str, group_count: int, output_count: int, *arguments: Any, **constants: Any) -> bool:
    """Run a kernel with one program for each group and tile of outputs, and return whether it ran.

    The first of `arguments` is a tensor. Triton compiles before it launches, so a failure leaves the tensors unchanged.
    """
    device = arguments[0].device
    if not can_use_triton(arguments[0]) or (name, device) in _failed_kernels:
        return False
    is_current = device.type != "cuda" or device.index == torch.cuda.current_device()
    try:
        kernels = importlib.import_module(_KERNEL_MODULE)
        grid = (group_count * -(-output_count // kernels.OUTPUT_TILE),)
        with contextlib.nullcontext() if is_current else torch.cuda.device(device):
            getattr(kernels, name)[grid](
                *arguments, **constants, OUTPUT_TILE=kernels.OUTPUT_TILE, enable_fp_fusion=False
            )
    except Exception as error:  # Triton's errors share no base class: it also calls a C compiler and the driver
        _failed_kernels.add((name, device))
        warnings.warn(
            f"Triton cannot run the kernel {name} on {device} ({summarize_error(error)}). Weights are rounded with "
            "torch's operations instead, which is slower.",
            stacklevel=2,
        )
        return False
    return True

"""Read a file of `torch.save` without running code from it."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from quantizer.errors import FormatError
from quantizer.util.files import has_header

_OLD_FORMAT_HEADER = re.compile(rb"\x80\x02\x8a\nl\xfc\x9cF")  # the pickled magic number


def read_torch_file(path: Path) -> Any:
    """Return the content of `path`, which may only be tensors, primitive values and their containers."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        if path.is_file() and has_header(path, _OLD_FORMAT_HEADER):
            raise FormatError(
                f"{path} has the format from before PyTorch 1.6, which torch cannot read without running code from it. "
                "If you trust the file, convert it: torch.save(torch.load(OLD, 'cpu', weights_only=False), NEW)."
            ) from error
        raise FormatError(
            f"{path} is damaged, or holds more than tensors and numbers, which are all that is loaded "
            f"({type(error).__name__}). Save a state dict: torch.save(model.state_dict(), PATH)."
        ) from error

"""Post-training quantization for PyTorch, with fast finetuning."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a checkout, graph/, calibration/ and finetune/ lie beside this directory; installing moves them inside it.
if not (Path(__file__).parent / "graph").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

from quantizer.errors import (
    BudgetError,
    CaptureError,
    DataError,
    ExportError,
    FormatError,
    MissingExtraError,
    OptionError,
    QuantizationError,
)

if TYPE_CHECKING:
    from quantizer import graph
    from quantizer.api import load, quantize
    from quantizer.model import QuantizedModel
    from quantizer.options import Options
    from quantizer.partition.float_weights import FloatWeightsWarning
    from quantizer.validation.result import Verification

# Imported on first use, so that `quantizer --help` does not wait for torch.
_LAZY_MODULES = {
    "FloatWeightsWarning": "partition.float_weights",
    "load": "api",
    "quantize": "api",
    "QuantizedModel": "model",
    "Options": "options",
    "Verification": "validation.result",
}

__all__ = [
    "BudgetError",
    "CaptureError",
    "DataError",
    "ExportError",
    "FloatWeightsWarning",
    "FormatError",
    "MissingExtraError",
    "OptionError",
    "Options",
    "QuantizationError",
    "QuantizedModel",
    "Verification",
    "graph",
    "load",
    "quantize",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
    if name == "graph":
        return importlib.import_module(f"{__name__}.graph")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

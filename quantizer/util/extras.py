"""Optional dependencies."""

import importlib
from types import ModuleType

from quantizer.errors import MissingExtraError


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise a MissingExtraError that says how to install `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f'This needs {module}. In your clone of quantizer, run: pip install ".[{extra}]"'
        raise MissingExtraError(message) from error

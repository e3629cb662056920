"""The error with which a translation reports that its format cannot express a node."""

import inspect
from collections.abc import Callable
from typing import Any


class UnsupportedError(Exception):
    """The operation has no translation for these arguments. The optional message names the argument."""


def require_supported(condition: Any, reason: str = "") -> None:
    if not condition:
        raise UnsupportedError(reason)


def accepts_arguments(translation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Return whether the signature of `translation` matches the overload that has these arguments."""
    try:
        inspect.signature(translation).bind(*args, **kwargs)
    except TypeError:
        return False
    return True

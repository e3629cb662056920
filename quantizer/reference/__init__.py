"""A NumPy executor that runs a saved directory in integer arithmetic. See docs/reference.md."""

from quantizer.reference.executor import run

__all__ = ["run"]

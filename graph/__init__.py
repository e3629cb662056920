"""Graph capture, normalization, the op table, pattern search and execution."""

from quantizer.graph.capture.builder import build
from quantizer.graph.network import Network
from quantizer.graph.patterns import find_chains

__all__ = ["Network", "build", "find_chains"]

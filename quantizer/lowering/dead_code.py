"""Dead code elimination on a file's list of operators."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any


def eliminate_dead_code[T](operators: Sequence[T], roots: Iterable[Any], get_edges: Callable[[T], Any]) -> list[T]:
    """Return the `operators` on which the tensors `roots` depend. `get_edges` returns one's inputs and outputs."""
    live, kept = set(roots), []
    for operator in reversed(operators):
        inputs, outputs = get_edges(operator)
        if live.intersection(outputs):
            live.update(inputs)
            kept.append(operator)
    return kept[::-1]

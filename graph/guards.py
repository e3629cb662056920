"""The conditions on input sizes under which a captured graph equals its model, as JSON trees."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from quantizer.graph.capture.torch_compat import get_expression, get_size_hint, get_traced_guards, is_symbolic

Guard = Any  # a number, ["size", input, dimension] or [function, *operands]
Shape = list[int | None]

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": math.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": max,
    "Min": min,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": lambda *terms: all(terms),
    "Or": lambda *terms: any(terms),
    "Not": operator.not_,
}


def evaluate_guard(guard: Guard, shapes: Sequence[Sequence[int]]) -> Any:
    match guard:
        case ["size", index, dim]:
            return shapes[index][dim]
        case [function, *operands]:
            return _FUNCTIONS[function](*(evaluate_guard(operand, shapes) for operand in operands))
    return guard


def read_guards(traced: Sequence[Tensor]) -> tuple[list[Shape], list[Guard]]:
    """Return the shapes, with None for a dynamic size, and the guards of an export's fake inputs `traced`."""
    sizes: dict[tuple[int, int], Any] = {
        (index, dim): size for index, x in enumerate(traced) for dim, size in enumerate(x.shape) if is_symbolic(size)
    }
    shapes: list[Shape] = [[None if is_symbolic(size) else int(size) for size in x.shape] for x in traced]
    if not sizes:
        return shapes, []
    formulas = {location: get_expression(size) for location, size in sizes.items()}
    origins = {formula: location for location, formula in reversed(formulas.items()) if formula.is_Symbol}

    def encode(expression: Any) -> Guard:
        if expression.is_Symbol:
            return ["size", *origins[expression]]
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if type(expression).__name__ not in _FUNCTIONS:
            raise KeyError(expression)
        return [type(expression).__name__, *map(encode, expression.args)]

    conditions: list[tuple[Any, Any]] = [(None, x) for x in get_traced_guards(next(iter(sizes.values())))]
    conditions += [(location, formula) for location, formula in formulas.items() if origins.get(formula) != location]
    guards = []
    for location, expression in conditions:
        if not expression.free_symbols or (location is None and _is_not_one_guard(expression)):
            continue
        try:
            guard = encode(expression) if location is None else ["Equality", ["size", *location], encode(expression)]
        except KeyError:  # a size whose condition cannot be encoded becomes static
            for (index, dim), size in sizes.items():
                if formulas[index, dim].free_symbols & expression.free_symbols:
                    shapes[index][dim] = get_size_hint(size)
            continue
        if guard not in guards:
            guards.append(guard)
    return shapes, guards


def _is_not_one_guard(expression: Any) -> bool:
    """Return whether `expression` only says that a size is not 1, which torch assumes to compute strides."""
    if type(expression).__name__ in ("Or", "And"):
        return all(map(_is_not_one_guard, expression.args))
    if type(expression).__name__ == "Unequality" and _is_modulo_of_multiple(*expression.args):
        return True
    comparison = type(expression).__name__, expression.args[-1]
    return comparison in (("Unequality", 1), ("StrictGreaterThan", 1), ("GreaterThan", 2))


def _is_modulo_of_multiple(left: Any, right: Any) -> bool:
    """Return whether `left != right` is `a % (a * n) != 0` for a dynamic size `n`, and so means `n != 1`."""
    if right != 0 or type(left).__name__ not in ("Mod", "PythonMod"):
        return False
    multiplier, denominator = (left.args[1] / left.args[0]).as_numer_denom()
    return bool(denominator == 1 and multiplier.free_symbols and multiplier.as_coeff_Mul()[0] == 1)

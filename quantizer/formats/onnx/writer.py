"""Proxy tensors that record an ONNX node for each operation applied to them."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial, partialmethod
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from quantizer.graph.capture.torch_compat import tree_leaves
from quantizer.graph.ops import OPS, Op
from quantizer.lowering.unsupported import UnsupportedError, accepts_arguments, require_supported

# A translation takes the writer, named `w`, followed by the ATen operation's arguments.
Translations = Mapping[Op, Callable[..., Any]]
UNKNOWN_SIZE = -1


class Opaque:
    """A value that only the fallback exporter can represent, such as a complex tensor. Its consumers fall back too."""


class Value:
    """A proxy for a tensor or, if `example` is None, for a size, which is stored as a vector of one element.

    `example` is the tensor's shape for the example input, with `UNKNOWN_SIZE` for a data-dependent dimension.
    """

    def __init__(self, writer: "Writer", value: ir.Value, dtype: torch.dtype, example: Sequence[int] | None) -> None:
        self.writer, self.value, self.dtype, self.example_shape = writer, value, dtype, tuple(example or ())
        self.is_size = example is None

    @property
    def ndim(self) -> int:
        return len(self.example_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The example shape, for code that writes sizes as constants. It is unsupported with dynamic dimensions."""
        require_supported(self.writer.has_fixed_sizes, "a dynamic dimension")
        return self.example_shape

    def to(self, dtype: torch.dtype) -> "Value":
        require_supported(not self.is_size)
        return self.cast_to(dtype)

    def cast_to(self, dtype: torch.dtype) -> "Value":
        """Cast a tensor or a size. `to`, which follows torch, rejects a size."""
        return (
            self if dtype is self.dtype else self.writer.add_op("Cast", self, dtype=dtype, to=from_torch_dtype(dtype))
        )

    def with_type(self, dtype: torch.dtype, example_shape: Sequence[int] | None) -> "Value":
        """Return a proxy for the same ONNX value with corrected metadata. No node is added."""
        return Value(self.writer, self.value, dtype, example_shape)

    def as_size(self) -> "Value":
        return self.with_type(torch.int64, None)

    def get_producer_input(self) -> "Value":
        """Return the first input of the ONNX node that produced this value, assuming an equal shape and dtype."""
        producer = self.value.producer()
        assert producer is not None and producer.inputs[0] is not None
        return Value(self.writer, producer.inputs[0], self.dtype, self.example_shape)

    def call_op(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.writer.translate_op(name, self, *args, **kwargs)

    def _call_reflected(self, name: str, other: Any) -> Any:
        return self.writer.translate_op(name, other, self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self.call_op, name.removesuffix("_"))  # callers of in-place methods use the returned value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        first = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, Value))
        return first.writer.translate_op(function.__name__, *args, **(kwargs or {}))

    def __bool__(self) -> bool:
        raise UnsupportedError("data-dependent control flow")

    __add__, __radd__ = partialmethod(call_op, "add"), partialmethod(_call_reflected, "add")
    __sub__, __rsub__ = partialmethod(call_op, "sub"), partialmethod(_call_reflected, "sub")
    __mul__, __rmul__ = partialmethod(call_op, "mul"), partialmethod(_call_reflected, "mul")
    __truediv__, __matmul__ = partialmethod(call_op, "div"), partialmethod(call_op, "matmul")


class Writer:
    """Collects ONNX nodes. `float_ops` translates operations on float32 tensors, and `any_ops` those on any dtype.

    With `has_fixed_sizes`, only the batch size may be dynamic. With `is_static`, that is fixed too.
    """

    def __init__(self, float_ops: Translations, any_ops: Translations, has_fixed_sizes: bool, is_static: bool) -> None:
        self.tape, self.has_fixed_sizes, self.is_static = ir.tape.Tape(), has_fixed_sizes, is_static
        self._float_ops, self._any_ops = float_ops, any_ops
        self._cache: dict[str, Value] = {}

    def translate_op(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Write the ATen operation `name` with the first translation that supports the arguments."""
        op: Any = OPS.get(name.partition(".")[0])
        is_float = all(x.dtype is torch.float32 for x in tree_leaves(args) if isinstance(x, Value) and not x.is_size)
        for translation in filter(None, (self._float_ops.get(op) if is_float else None, self._any_ops.get(op))):
            with contextlib.suppress(UnsupportedError):  # dead code elimination removes a failed translation's nodes
                require_supported(accepts_arguments(translation, self, *args, **kwargs))
                return translation(self, *args, **kwargs)
        raise UnsupportedError(name)

    def add_op(self, op_type: str, *inputs: Any, dtype: torch.dtype | None = None, **attributes: Any) -> Value:
        """Add an ONNX node. Its result has the example shape of the first `Value` input, and by default its dtype.

        Numbers in `inputs` become constants of that input's dtype, and lists become int64 vectors.
        """
        (result,) = self.add_multi_output_op(op_type, 1, *inputs, **attributes)
        result.dtype = dtype or result.dtype
        return result

    def add_multi_output_op(self, op_type: str, output_count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        first = next(x for x in inputs if isinstance(x, Value))
        for attribute in attributes.values():
            items = attribute if isinstance(attribute, list) else [attribute]
            require_supported(all(isinstance(x, int | float | str) for x in items), "a dynamic attribute")
        values = [None if x is None else self._convert_operand(x, first).value for x in inputs]
        while values[-1] is None:
            values.pop()
        results = self.tape.op_multi_out(op_type, values, attributes, num_outputs=output_count)
        return [Value(self, result, first.dtype, None if first.is_size else first.example_shape) for result in results]

    def add_op_once(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        """Call `add_op` unless an identical node exists. Each call of a recurrent cell prepares the same weights."""
        key = str((op_type, [id(x.value) if isinstance(x, Value) else x for x in inputs], attributes))
        if key not in self._cache:
            self._cache[key] = self.add_op(op_type, *inputs, **attributes)
        return self._cache[key]

    def add_constant(self, name: str, tensor: torch.Tensor) -> Value:
        return Value(self, self.tape.initializer(ir.tensor(tensor.numpy(), name=name)), tensor.dtype, tensor.shape)

    def add_literal(self, value: Any, dtype: torch.dtype = torch.float32, name: str | None = None) -> Value:
        """Return a shared initializer that holds `value`. By default, it is named after its dtype and value."""
        name = name or f"{str(dtype).removeprefix('torch.')}({value})"
        if name not in self._cache:
            self._cache[name] = self.add_constant(name, torch.tensor(value, dtype=dtype))
        return self._cache[name]

    def pack_sizes(self, sizes: Sequence[Value | int]) -> Value:
        """Return constant and dynamic `sizes` as one int64 vector."""
        if not any(isinstance(x, Value) for x in sizes):
            return self.add_literal(list(sizes), torch.int64)
        require_supported(all(x.is_size for x in sizes if isinstance(x, Value)), "a size that is a tensor")
        vectors = [x if isinstance(x, Value) else self.pack_sizes([x]) for x in sizes]
        return vectors[0] if len(vectors) == 1 else self.add_op("Concat", *vectors, axis=0)

    def _convert_operand(self, x: Any, first: Value) -> Value:
        if isinstance(x, list | tuple):
            return self.pack_sizes(x)
        if isinstance(x, Value):
            return x
        if isinstance(x, int | float) and first.dtype is torch.float32:
            return self.add_literal(x)
        if isinstance(x, int) and first.is_size:
            return self.pack_sizes([x])
        raise UnsupportedError(f"an argument of type {type(x).__name__}")


def write_size(w: Writer, x: Value, dim: int) -> Value:
    """Write `x.size(dim)`."""
    return w.add_op("Shape", x, start=dim % x.ndim, end=dim % x.ndim + 1).as_size()

"""Emulate a GPU on the CPU: each storage carries a device tag, and operations that CUDA would reject are recorded.

It shows where tensors lie, how many bytes the device holds, and how often the host launches or waits. It shows nothing
of cuDNN, TF32, streams or time. torch's tracers run outside it, since a captured graph holds no device.
"""

import collections
import contextlib
import functools
import re
import sys
import weakref
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from quantizer.finetune.solvers import kernel_launch
from quantizer.graph.compact_matrix import _METADATA_NAMES, CompactMatrix
from quantizer.resources import tensor_cache

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
DEVICE_BYTES = 80 * 10**9
_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_SYNCHRONIZING_OPS = {"_local_scalar_dense", "nonzero", "equal", "allclose", "unique_consecutive", "masked_select"}
_INDEXING_OPS = {"index", "index_put", "index_put_", "_index_put_impl_"}  # which accept indices on the CPU
_RECURRENT_OPS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_CPU_ONLY_OPS = {"histogram", "mkldnn_convolution", "_linear_pointwise", "qconv_prepack", "qconv_pointwise"}
_FLOAT_ONLY_OPS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution"}
_INDEX_ERROR = re.compile(r"index (-?\d+ is )?out of (range in self|bounds)|Index \d+ of input takes value")
_HOST_OPERAND_OPS = {"copy_", "_pack_padded_sequence"}
# Marks a test that is too slow to emulate in every run.
exhaustive = pytest.mark.slow(not torch.cuda.is_available())


@dataclass
class Emulation:
    """What has happened so far. The counters are by the innermost source line of the package."""

    errors: collections.Counter = field(default_factory=collections.Counter)
    launches: collections.Counter = field(default_factory=collections.Counter)
    synchronizations: collections.Counter = field(default_factory=collections.Counter)
    used_bytes: int = 0
    peak_bytes: int = 0
    is_suspended: bool = False

    def tag(self, x):
        """Mark the storage of `x` as device memory."""
        if _is_plain(x) and not is_on_gpu(x):
            with torch._C.DisableTorchFunction():
                storage = x.untyped_storage()
            storage.is_on_gpu = True
            self._add_bytes(storage.nbytes())
            weakref.finalize(storage, self._add_bytes, -storage.nbytes())
        return x

    def reset_peak(self, *_):
        self.peak_bytes = self.used_bytes

    def _add_bytes(self, count):
        self.used_bytes += count
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)


def _is_plain(x):
    with torch._C.DisableTorchFunction():
        has_data = getattr(type(x), "__torch_dispatch__", None) is torch.Tensor.__torch_dispatch__
        return has_data and x.layout is torch.strided and not x.is_meta


def is_on_gpu(x):
    with torch._C.DisableTorchFunction():
        return _is_plain(x) and getattr(x.untyped_storage(), "is_on_gpu", False)


def _is_cuda(x):
    return isinstance(x, str | torch.device) and str(x).startswith("cuda")


def _locate_caller():
    frame = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("quantizer"):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "the caller"


class _TagPropagation(TorchDispatchMode):
    supports_higher_order_operators = True  # such as ExecuTorch's call of a delegate, which it traces on the CPU

    def __init__(self, emulation):
        super().__init__()
        self.emulation = emulation

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name, emulation = kwargs or {}, func.__name__.split(".")[0], self.emulation
        if isinstance(func, torch._ops.HigherOrderOperator):
            return func(*args, **kwargs)
        if _is_cuda(kwargs.get("device")):  # a backward pass bypasses `_DeviceTranslation`
            return emulation.tag(func(*args, **kwargs | {"device": CPU}))
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        tags = list(map(is_on_gpu, tensors))
        if name == "_pack_padded_sequence" and tags[1]:
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        try:
            result = func(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if any(tags) and _INDEX_ERROR.search(str(error)):
                emulation.errors[f"{_locate_caller()}: {name} fails an assertion on the device"] += 1
            raise
        if func.is_view or not any(tags) or not all(map(_is_plain, tensors)):
            return result
        (emulation.synchronizations if name in _SYNCHRONIZING_OPS else emulation.launches)[_locate_caller()] += 1
        is_in_place = name.endswith("_") and not name.startswith("__")
        if name in _INDEXING_OPS:
            is_mixed = not tags[0]
        else:  # a scalar on the CPU can be an operand, but not the destination
            is_mixed = any(x.ndim and not tag for tag, x in zip(tags, tensors, strict=True))
            is_mixed |= is_in_place and not tags[0]
        if is_mixed and name not in _HOST_OPERAND_OPS:
            emulation.errors[f"{_locate_caller()}: {name} mixes devices"] += 1
        if name in _CPU_ONLY_OPS or (name in _FLOAT_ONLY_OPS and not tensors[0].is_floating_point()):
            emulation.errors[f"{_locate_caller()}: CUDA has no {name} for {tensors[0].dtype}"] += 1
        on_device = result[:1] if name == "_pack_padded_sequence" else result  # the batch sizes stay on the CPU
        for x in () if is_in_place else tree_leaves(on_device):
            emulation.tag(x)
        return result


class _DeviceTranslation(TorchFunctionMode):
    def __init__(self, emulation):
        super().__init__()
        self.emulation = emulation

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "").split(".")[0]
        if self.emulation.is_suspended or name == "_parse_to" or func is torch.device:
            return func(*args, **kwargs)
        if name == "__get__" and func.__self__.__name__ in _PROPERTIES and is_on_gpu(args[0]):
            return _PROPERTIES[func.__self__.__name__]
        if name in ("numpy", "__array__") and is_on_gpu(args[0]):
            self.emulation.errors[f"{_locate_caller()}: NumPy reads device memory"] += 1
        if name == "tolist" and is_on_gpu(args[0]):
            self.emulation.synchronizations[_locate_caller()] += 1
        if name == "__deepcopy__":
            with _disable_current_modes():
                result = func(*args, **kwargs)
            return self.emulation.tag(result) if is_on_gpu(args[0]) else result
        if CompactMatrix in types and name not in (*_METADATA_NAMES, "__get__"):  # its handler must see the devices too
            with self:
                return CompactMatrix.__torch_function__(func, types, args, kwargs)
        if name == "_cudnn_rnn_flatten_weight":
            return self._flatten_weights(args[0])
        if name in _RECURRENT_OPS and is_on_gpu(args[0]) and len(args) == 9 and isinstance(args[3], bool):
            self._check_cudnn_rnn(*args)
        kwargs.pop("pin_memory", None)
        to_gpu = None  # unless the call names a device
        if name in ("cpu", "cuda"):
            to_gpu, func = name == "cuda", lambda x, *_, **__: x
        elif name in ("to", "type_as"):
            for argument in args[1:]:
                if isinstance(argument, torch.Tensor | str | torch.device):
                    to_gpu = is_on_gpu(argument) or _is_cuda(argument)
            args = (args[0], *(CPU if _is_cuda(x) else x for x in args[1:]))
        elif name == "new_tensor":
            to_gpu = is_on_gpu(args[0])
        if kwargs.get("device") is not None:
            to_gpu = _is_cuda(kwargs["device"])
            kwargs["device"] = CPU if to_gpu else kwargs["device"]
        result = func(*args, **kwargs)
        if to_gpu is None or not _is_plain(result) or is_on_gpu(result) == to_gpu:
            return result
        if name in ("to", "cpu", "cuda", "new_tensor", "tensor") and not kwargs.get("non_blocking"):
            self.emulation.synchronizations[_locate_caller()] += 1
        with _disable_current_modes():
            return self.emulation.tag(result.clone()) if to_gpu else result.clone()

    def _flatten_weights(self, weights):
        """Make `weights` views of one buffer, as cuDNN does."""
        flat = torch.cat([weight.flatten() for weight in weights])
        for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
            weight.set_(part.view_as(weight))
        return flat

    def _check_cudnn_rnn(self, x, hx, params, has_biases, layer_count, dropout, train, *_):
        if not all(state.is_contiguous() for state in tree_leaves(hx)):
            self.emulation.errors[f"{_locate_caller()}: cuDNN needs contiguous states"] += 1
        if torch.is_grad_enabled() and x.requires_grad and not train:
            self.emulation.errors[f"{_locate_caller()}: cuDNN has no backward pass in eval mode"] += 1


def provide_gpu():
    """Return a context with a GPU: the real one, or else an emulated one."""
    return contextlib.nullcontext() if torch.cuda.is_available() else emulate_cuda()


@contextlib.contextmanager
def emulate_cuda():
    """Run with an emulated GPU, and fail afterwards if CUDA would have raised an error, even one that was caught."""
    emulation = Emulation()

    def suspend_during(function):
        @functools.wraps(function)
        def run_suspended(*args, **kwargs):
            with mock.patch.object(emulation, "is_suspended", True), _disable_current_modes():
                return function(*args, **kwargs)

        return run_suspended

    def translate_hooks(*hooks):
        """Autograd calls these hooks from inside an operation, where `_DeviceTranslation` is not active."""

        def call_hook(hook, value):
            with _DeviceTranslation(emulation):
                return hook(value)

        return torch.autograd.graph.saved_tensors_hooks(*(functools.partial(call_hook, hook) for hook in hooks))

    constants = {"current_device": 0, "get_per_process_memory_fraction": 1.0, "get_rng_state": torch.zeros(1)}
    constants |= dict.fromkeys(["set_per_process_memory_fraction", "empty_cache", "_lazy_init", "set_rng_state"])
    stubs = {name: mock.Mock(return_value=value) for name, value in constants.items()}
    stubs |= {name: mock.MagicMock() for name in ("Stream", "stream", "current_stream", "synchronize", "device_of")}
    stubs |= {
        "memory_reserved": lambda *_: emulation.used_bytes,
        "max_memory_reserved": lambda *_: emulation.peak_bytes,
        "reset_peak_memory_stats": emulation.reset_peak,
        "mem_get_info": lambda *_: (DEVICE_BYTES - emulation.used_bytes, DEVICE_BYTES),
    }
    tracers = [(torch.export, "export"), (torch.export.ExportedProgram, "run_decompositions"), (torch.onnx, "export")]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **stubs))
        stack.enter_context(mock.patch.object(torch.accelerator, "empty_host_cache", create=True))
        stack.enter_context(mock.patch.object(torch.Tensor, "record_stream", lambda tensor, stream: None))
        stack.enter_context(mock.patch.object(tensor_cache, "saved_tensors_hooks", translate_hooks))
        stack.enter_context(mock.patch.object(kernel_launch, "can_use_triton", lambda tensor: False))
        for owner, name in tracers:
            stack.enter_context(mock.patch.object(owner, name, suspend_during(getattr(owner, name))))
        stack.enter_context(_DeviceTranslation(emulation))
        stack.enter_context(_TagPropagation(emulation))
        yield emulation
    assert not emulation.errors, "\n".join(emulation.errors)

"""Finds a float module's batch axes and batch sizes by running it on small batches."""

import torch
from torch import Tensor

from quantizer.graph import batching
from quantizer.graph.capture.model_runner import ModelRunner
from quantizer.graph.signature import Signature

_LARGE_INPUT_NUMEL = 2**20  # of one sample. A larger input runs with a batch of one only
# Fractions of an output's largest magnitude. The graph computes in float32, so the model's dtype sets the error.
_TOLERANCE, _HALF_TOLERANCES = 2e-3, {torch.float16: 3e-2, torch.bfloat16: 1.5e-1}
_MAX_TIE_FRACTION = 0.02  # of the elements of a discrete result, which rounding decides where values nearly tie
_MIN_MASK_MAGNITUDE = 1e30
_BLOCK_NUMEL = 2**20  # elements that are compared at once


class BatchProbe:
    """The batch axes are those along which samples are independent, or else axis 0 if the module lets it change."""

    def __init__(self, runner: ModelRunner, tensors: list[Tensor], *, per_sample: bool) -> None:
        """With `per_sample`, `tensors` are one sample, and no other batch size is tried."""
        self.runner, self.tensors, self._shapes = runner, tensors, [tensor.shape for tensor in tensors]
        self._batch_size = tensors[0].shape[0] if tensors[0].ndim and not per_sample else 0
        self.axes = batching.get_leading_axes(self._shapes)
        dtypes = {tensor.dtype for tensor in (*tensors, *runner.module.parameters())}
        self._tolerance = max(_HALF_TOLERANCES.get(dtype, _TOLERANCE) for dtype in dtypes)
        self.outputs: dict[int, list[Tensor] | None] = {}  # by batch size: None if the module fails, empty above 2
        is_large = any(tensor.ndim and tensor[:1].numel() > _LARGE_INPUT_NUMEL for tensor in tensors)
        self.is_resizable = bool(self._batch_size) and ((is_large and self.can_run(1)) or self.can_run(2))
        self.is_independent = self.is_resizable and 2 not in self.outputs  # assumed for a large input
        if self._batch_size and not self.is_independent and not (self.is_resizable and runner.has_entry_per_sample):
            self.is_independent = self._test_independence() or self._search_batch_axes()
            self.is_resizable |= self.is_independent
        self.example_outputs = None if self.is_resizable else runner.run(tensors)

    def _test_independence(self) -> bool:
        def is_same_sample(actual: Tensor, expected: Tensor) -> bool:
            return self.is_close(actual, expected, allows_ties=not expected.is_floating_point())

        if not self.can_run(2) or not self.can_run(1):
            return False
        return batching.are_samples_independent(self.outputs[1] or [], self.outputs[2] or [], is_same_sample)

    def _search_batch_axes(self) -> bool:
        """Switch to the first other axes along which samples are independent, and return whether there are any."""
        initial = self.axes, self._batch_size, self.outputs, self.runner.has_entry_per_sample
        for axes in batching.generate_candidate_axes(self._shapes):
            if axes != initial[0]:
                self.axes, self._batch_size, self.outputs = axes, self._shapes[0][axes[0] or 0], {}
                if self._test_independence():
                    return True
        self.axes, self._batch_size, self.outputs, self.runner.has_entry_per_sample = initial
        return False

    def resize_inputs(self, batch_size: int) -> list[Tensor]:
        """Return inputs with `batch_size` samples. Sample 0 comes last, to expose a dependence on earlier samples."""
        indices = [index % self._batch_size for index in reversed(range(batch_size))]
        return batching.select_samples(self.tensors, self.axes, indices)

    def can_run(self, batch_size: int) -> bool:
        if batch_size not in self.outputs:
            outputs = self.runner.try_run(self.resize_inputs(batch_size))
            self.outputs[batch_size] = outputs if batch_size <= 2 or outputs is None else []
        return self.outputs[batch_size] is not None

    def is_batch_limited(self, signature: Signature) -> bool:
        """Return whether `signature` rejects batch sizes that the module accepts."""

        def is_accepted(batch_size: int) -> bool:
            return signature.accepts_shapes(batching.resize_batch(self._shapes, self.axes, batch_size))

        if not self.is_resizable:
            return False
        if not is_accepted(self._batch_size) or any(not is_accepted(n) and self.can_run(n) for n in (1, 2, 3, 4)):
            return True
        return is_accepted(4) and not all(map(is_accepted, (8, 32, 128, 1024)))

    def is_close(self, actual: Tensor, expected: Tensor, allows_ties: bool) -> bool:
        """Compare two outputs within the tolerance of the module's dtype. With `allows_ties`, a few may differ."""
        if actual.shape != expected.shape or not expected.numel():
            return actual.shape == expected.shape
        if expected.is_complex():
            actual, expected = torch.view_as_real(actual), torch.view_as_real(expected)
        # In blocks, because an output can be the largest tensor of the whole run.
        blocks = list(zip(actual.flatten().split(_BLOCK_NUMEL), expected.flatten().split(_BLOCK_NUMEL), strict=True))
        if expected.is_floating_point():
            abs_max = max(b.where(b.float().abs() < _MIN_MASK_MAGNITUDE, 0).abs().max().item() for _, b in blocks)
            limit = self._tolerance * abs_max + 1e-12
            matches = (a.float().isclose(b.float(), 1e-6, limit, equal_nan=True) for a, b in blocks)
        else:
            matches = (a == b for a, b in blocks)
        mismatch_count = expected.numel() - sum(int(block.count_nonzero()) for block in matches)
        return mismatch_count <= (_MAX_TIE_FRACTION * expected.numel() if allows_ties else 0)

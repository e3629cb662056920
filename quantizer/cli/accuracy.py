"""Measure a classifier's accuracy, and its divergence from the float model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from quantizer.metrics.output_figures import compute_kl_divergences
from quantizer.report.rows import format_percent
from quantizer.report.text import align_table

_SUM_TOLERANCE = 0.01  # of probabilities in bfloat16


def extract_scores(output: Any) -> Tensor | None:
    """Return a model's result as [samples, classes], or None if it is not a classifier's."""
    if isinstance(output, Mapping):
        output = output.get("logits", next(iter(output.values()), None))
    elif isinstance(output, tuple | list):
        output = next(iter(output), None)
    if not isinstance(output, Tensor) or output.ndim < 2 or not 1 < output.shape[1] == output[0].numel():
        return None
    return output.flatten(1).double().cpu() if output.is_floating_point() else None


class ClassifierComparison:
    """Accumulates the top classes of the float and the quantized model, and the KL divergence between them."""

    def __init__(self) -> None:
        self._top_classes: list[Tensor] = []  # [float and quantized, samples, up to 5] for each batch
        self._logit_sum = self._categorical_sum = self._multilabel_sum = 0.0
        self._is_in_unit_range = self._sums_to_one = True
        self._sample_count = self._class_count = 0

    def add_batch(self, expected: Tensor, actual: Tensor) -> None:
        """Compare scores of the shape [samples, classes]."""
        self._sample_count, self._class_count = self._sample_count + len(expected), expected.shape[1]
        self._top_classes.append(torch.stack([expected, actual]).topk(min(5, self._class_count)).indices)
        self._is_in_unit_range &= bool(((expected >= 0) & (expected <= 1)).all())
        self._sums_to_one &= bool(((expected.sum(1) - 1).abs() <= _SUM_TOLERANCE).all())
        self._logit_sum += compute_kl_divergences(actual, expected, are_probabilities=False).sum().item()
        if self._is_in_unit_range:
            self._categorical_sum += compute_kl_divergences(actual, expected, are_probabilities=True).sum().item()
            bernoullis = (torch.stack([x, 1 - x], -1) for x in (actual, expected))
            self._multilabel_sum += compute_kl_divergences(*bernoullis, are_probabilities=True).sum().item()

    def compute_divergence(self) -> float:
        """Return the mean KL divergence. The float scores of all samples decide how scores are interpreted.

        Scores in [0, 1] are probabilities: of one distribution if they sum to 1, and otherwise of independent labels.
        Any others are logits, which include log-probabilities.
        """
        probability_sum = self._categorical_sum if self._sums_to_one else self._multilabel_sum
        return (probability_sum if self._is_in_unit_range else self._logit_sum) / self._sample_count

    def format_lines(self, true_classes: Sequence[int] | None) -> list[str]:
        if not self._top_classes:
            return []
        top = torch.cat(self._top_classes, 1)
        lines = [
            f"Same top class as float: {format_percent((top[0, :, 0] == top[1, :, 0]).double().mean().item())}",
            f"KL divergence from float: {self.compute_divergence():.5f}",
        ]
        if true_classes is None:
            return lines
        rows = [[f"{len(true_classes):,} images", "float", "quantized", "change"]]
        for k in (1, 5) if self._class_count > 5 else (1,):
            before, after = (top[..., :k] == torch.tensor(true_classes)[:, None]).any(2).double().mean(1).tolist()
            rows.append([f"top-{k}", format_percent(before), format_percent(after), f"{100 * (after - before):+.2f}"])
        return [align_table(rows, text_columns=1), *lines]

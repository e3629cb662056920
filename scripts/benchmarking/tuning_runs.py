"""Quantize a model under each variant of the `tuning` subcommand, and compare it with the defaults."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarking import data
from benchmarking.jobs import MODEL_ALIASES
from benchmarking.measures import compute_kl_divergence
from benchmarking.results import Row
from benchmarking.tuning import Variant
from quantizer import quantize
from quantizer.finetune.solver_config import PRESETS

_IMAGE_COUNTS = {"deit": (128, 128), "detr": (24, 32)}  # for calibration and evaluation. The default is 256 each


class RawDetector(nn.Module):
    """DETR without post-processing: the logits and the box of every query."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.detector = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self.detector(pixel_values=images)
        return output.logits, output.pred_boxes


def patch_variant(variant: Variant) -> AbstractContextManager[Any]:
    if variant.name == "PRESETS":
        return mock.patch.dict(PRESETS, fast=replace(PRESETS["fast"], **variant.value))
    return mock.patch(f"quantizer.{variant.path}", variant.value)


def measure_variants(
    name: str, options: dict[str, Any], variants: Sequence[Variant], directory: Path, seed_count: int
) -> Iterator[Row]:
    """Yield a row for other seeds, which shows the noise, and then one for each of `variants`."""
    model = RawDetector().eval() if name == "detr" else data.load_model(MODEL_ALIASES[name])
    calibration_count, evaluation_count = _IMAGE_COUNTS.get(name, (256, 256))
    batches = data.load_calibration_batches(directory, calibration_count)
    holdout = data.load_holdout_batches(directory)[: evaluation_count // data.BATCH_SIZE]
    expected = _predict_outputs(model, holdout)

    def measure_errors(first_seed: int = 0) -> list[float]:
        """Return the KL and, for a detector, the RMS error of its boxes."""
        errors = []
        for seed in range(first_seed, first_seed + seed_count):
            logits, *boxes = _predict_outputs(quantize(model, batches, seed=seed, progress=False, **options), holdout)
            box_errors = [(actual - expected[1]).square().mean().sqrt().item() for actual in boxes]
            errors.append([compute_kl_divergence(expected[0], logits), *box_errors])
        return [statistics.geometric_mean(values) for values in zip(*errors, strict=True)]

    def make_row(label: str, change: str, errors: list[float]) -> Row:
        ratios = (error / default for error, default in zip(errors, defaults, strict=True))
        return {"name": label, "change": change, **dict(zip(("ratio", "box_ratio"), ratios, strict=False))}

    defaults = measure_errors()
    yield make_row("(noise)", "other seeds", measure_errors(seed_count))
    for variant in variants:
        with patch_variant(variant):
            errors = measure_errors()
        yield make_row(f"`{variant.name}`", variant.description or str(variant.value), errors)


@torch.no_grad()
def _predict_outputs(model: nn.Module, batches: Sequence[Tensor]) -> list[Tensor]:
    """Return each output for all `batches`, with one row for each image or query."""
    outputs = [output if isinstance(output, tuple) else (output,) for output in map(model, batches)]
    return [torch.cat(tensors).flatten(0, -2) for tensors in zip(*outputs, strict=True)]

"""Load models, images and sentences.

A directory of images holds `calib/` (512 images), `val/` and `val.csv` (`file,label`). Every image is 224x224 already.
"""

import csv
import itertools
import random
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn

from benchmarking.results import InputError

BATCH_SIZE = 8
CALIBRATION_IMAGE_COUNT = 256
_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def load_model(name: str) -> nn.Module:
    return timm.create_model(name, pretrained=True).eval()


def load_image(path: Path) -> Tensor:
    """Decode and normalize one image, with no resize or crop."""
    with Image.open(path) as image:
        pixels = torch.from_numpy(np.array(image.convert("RGB")))
    return (pixels.permute(2, 0, 1).contiguous() / 255 - _MEAN) / _STD


def _load_batches(paths: Sequence[Path]) -> list[Tensor]:
    """Decode every image now, so that decoding is never timed."""
    return [torch.stack(list(map(load_image, batch))) for batch in itertools.batched(paths, BATCH_SIZE)]


def load_calibration_batches(directory: Path, count: int = CALIBRATION_IMAGE_COUNT) -> list[Tensor]:
    return _load_batches(_list_calibration_paths(directory, 0, count))


def load_holdout_batches(directory: Path) -> list[Tensor]:
    """Return the 256 images of `calib/` that follow the calibration set: tune on these, never on `val/`."""
    return _load_batches(_list_calibration_paths(directory, CALIBRATION_IMAGE_COUNT, 2 * CALIBRATION_IMAGE_COUNT))


def load_validation_batches(directory: Path) -> tuple[list[Tensor], Tensor]:
    """Return the images of `val/` and their labels."""
    with (directory / "val.csv").open(newline="") as file:
        records = list(csv.DictReader(file))
    labels = torch.tensor([int(record["label"]) for record in records])
    return _load_batches([directory / "val" / record["file"] for record in records]), labels


def load_evaluation_batches(directory: Path, holdout: bool, count: int | None) -> tuple[list[Tensor], Tensor | None]:
    """Return `count` evenly spaced validation images (or all) with their labels, or held-out images without labels."""
    batches, labels = (load_holdout_batches(directory), None) if holdout else load_validation_batches(directory)
    if count is None:
        return batches, labels
    images = torch.cat(batches)
    chosen = torch.linspace(0, len(images) - 1, count).long()
    return list(images[chosen].split(BATCH_SIZE)), None if labels is None else labels[chosen]


def sample_sentences(path: Path, count: int, pattern: str = ".+") -> list[str]:
    """Return a seeded sample of the distinct lines that match `pattern`."""
    lines = sorted({line for line in path.read_text("utf-8").splitlines() if re.fullmatch(pattern, line)})
    if len(lines) < count:
        raise InputError(f"{path} has {len(lines)} distinct lines that match {pattern}, but {count} are needed")
    return random.Random(0).sample(lines, count)


def _list_calibration_paths(directory: Path, start: int, stop: int) -> list[Path]:
    paths = sorted((directory / "calib").iterdir())
    if len(paths) < stop:
        raise InputError(f"{directory / 'calib'} holds {len(paths)} images, but {stop} are needed")
    return paths[start:stop]

"""What the readers of images, arrays, text and audio have in common."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class Reader(ABC):
    """Converts `files` to batches of a model's inputs."""

    files: list[Path]
    sample_noun = "sample"
    description = ""  # of the preprocessing
    metadata: Mapping[str, Any] = {}  # saved with a model, so that later commands read their data in the same way

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of samples."""

    @abstractmethod
    def read_batches(self, indices: Sequence[int], batch_size: int) -> Iterator[Any]:
        """Yield the samples at the sorted `indices`, which run through all files."""


def concatenate_samples(samples: Iterable[Mapping[str, Tensor]], batch_size: int) -> Iterator[dict[str, Tensor]]:
    """Join batches of one sample. A batch ends early where a shape changes, since padding could change the result."""
    for _, group in itertools.groupby(samples, key=lambda sample: [x.shape for x in sample.values()]):
        for batch in itertools.batched(group, batch_size):
            yield {name: torch.cat([sample[name] for sample in batch]) for name in batch[0]}

"""Decode audio files to mono clips at a feature extractor's sample rate."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from quantizer.cli.readers import Reader, concatenate_samples
from quantizer.errors import DataError, summarize_error
from quantizer.util.extras import import_extra

_MIN_SECONDS = 0.1  # shorter clips may not fill a model's first convolution
_MAX_SECONDS = 30  # Whisper's window. It also bounds the memory of attention in other models


class AudioClips(Reader):
    """A sample for each file. A file that is longer than the extractor's window is split into equal clips."""

    sample_noun = "clip"

    def __init__(self, files: list[Path], extractor: Any) -> None:
        self._soundfile, self._soxr = (import_extra(name, "audio") for name in ("soundfile", "soxr"))
        self._extractor, self._max_seconds = extractor, getattr(extractor, "chunk_length", None) or _MAX_SECONDS
        self._clips = [(file, *frames) for file in files for frames in self._split_file(file)]
        self.files, self.description = files, f"mono, {extractor.sampling_rate} Hz, at most {self._max_seconds} s each"

    def __len__(self) -> int:
        return len(self._clips)

    def read_batches(self, indices: Sequence[int], batch_size: int) -> Iterator[dict[str, Tensor]]:
        waves = (self._read_clip(*self._clips[index]) for index in indices)
        rate = self._extractor.sampling_rate
        return concatenate_samples(
            (self._extractor(x, sampling_rate=rate, return_tensors="pt") for x in waves), batch_size
        )

    def _split_file(self, path: Path) -> Iterator[tuple[int, int]]:
        """Return the first and the last frame, exclusive, of each clip."""
        with self._open_file(path) as file:
            frame_count, seconds = file.frames, file.frames / file.samplerate
        if seconds < _MIN_SECONDS:
            raise DataError(f"{path} lasts {seconds:.2g} s, and a clip needs {_MIN_SECONDS} s. Remove or replace it.")
        clip_count = math.ceil(seconds / self._max_seconds)
        return itertools.pairwise(frame_count * index // clip_count for index in range(clip_count + 1))

    def _read_clip(self, path: Path, start: int, stop: int) -> np.ndarray:
        with self._open_file(path) as file:
            file.seek(start)
            wave = file.read(stop - start, dtype="float32", always_2d=True).mean(1)
            return self._soxr.resample(wave, file.samplerate, self._extractor.sampling_rate)

    @contextmanager
    def _open_file(self, path: Path) -> Iterator[Any]:
        try:
            with self._soundfile.SoundFile(path) as file:
                yield file
        except self._soundfile.SoundFileError as error:
            raise DataError(
                f"The audio file {path} cannot be read ({summarize_error(error)}). Remove or replace it."
            ) from error

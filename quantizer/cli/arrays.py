"""Read .npy and .npz files in batches. Nothing is unpickled."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantizer.cli.readers import Reader
from quantizer.errors import DataError, summarize_error


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return a file's arrays by name. A .npy file is memory-mapped."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except Exception as error:  # from zipfile, zlib and NumPy's header parser alike
        cause = "it holds pickled objects, or is not a NumPy file" if "pickle" in str(error) else summarize_error(error)
        raise DataError(f"{path} cannot be read as arrays of numbers: {cause}") from error


class ArrayFiles(Reader):
    """Reads samples along the first axis of arrays. A file's only array may also be a single sample."""

    def __init__(self, files: list[Path], shape: Sequence[int] | None, model_shape: Sequence[int] | None) -> None:
        """The shape of one sample is the user's `shape`, or else the model's."""
        self.files, self.metadata = files, {"arrays": {"shape": shape}}
        self._sample_rank = len(shape or model_shape or ()) or None
        self._counts = {file: len(next(iter(self._read_samples(file).values()))) for file in files}

    def __len__(self) -> int:
        return sum(self._counts.values())

    def read_batches(self, indices: Sequence[int], batch_size: int) -> Iterator[Any]:
        selected, offset = np.asarray(indices, dtype=np.int64), 0
        for file, count in self._counts.items():
            rows = selected[slice(*np.searchsorted(selected, [offset, offset + count]))] - offset
            offset += count
            arrays = self._read_samples(file) if len(rows) else {}
            for start in range(0, len(rows), batch_size):
                batch_rows = rows[start : start + batch_size]
                yield _create_batch({name: np.array(array[batch_rows]) for name, array in arrays.items()})

    def _read_samples(self, file: Path) -> dict[str, np.ndarray]:
        arrays = {name: x for name, x in read_arrays(file).items() if x.dtype.kind in "biuf" and x.ndim}
        if len(arrays) == 1:
            return {name: x[None] if x.ndim == self._sample_rank else x for name, x in arrays.items()}
        if not arrays:
            raise DataError(f"{file} holds no array of real numbers.")
        if len({len(array) for array in arrays.values()}) > 1:
            lengths = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
            raise DataError(f"The arrays in {file} must hold the same number of samples, but {lengths}.")
        return arrays


def _create_batch(arrays: dict[str, np.ndarray]) -> Any:
    """Return the model's arguments: by position for arrays that were saved without names, and otherwise by name."""
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    return tuple(arrays.values()) if all(name.startswith("arr_") for name in arrays) else arrays

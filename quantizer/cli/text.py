"""Tokenize text files: as windows of running text for a decoder, and line by line for other models."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantizer.cli.input_files import read_text
from quantizer.cli.readers import Reader
from quantizer.errors import DataError

_LINES_PER_CALL = 10_000  # a tokenizer needs about a hundred times the memory of its text


class TextWindows(Reader):
    """Consecutive windows of `length` tokens. Each starts with the BOS token, if the tokenizer adds that to a text."""

    sample_noun = "window"

    def __init__(self, files: list[Path], tokenizer: Any, length: int) -> None:
        prefix = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
        lines = "\n".join(read_text(file, DataError).strip() for file in files).splitlines(keepends=True)
        chunks = map("".join, itertools.batched(lines, _LINES_PER_CALL))
        ids = (tokenizer(chunk, add_special_tokens=False, verbose=False).input_ids for chunk in chunks)
        tokens = torch.tensor(list(itertools.chain.from_iterable(ids)), dtype=torch.int64)
        size = min(length - len(prefix), len(tokens))
        if size < 2:
            raise DataError(
                f"{files[0]} has {len(tokens)} tokens, and --sequence-length is {length}. Both must be larger."
            )
        windows = tokens.unfold(0, size, size)
        self._windows = torch.cat([tokens.new_tensor(prefix).expand(len(windows), -1), windows], 1)
        self.files, self.description = files, f"{self._windows.shape[1]} tokens each"

    def __len__(self) -> int:
        return len(self._windows)

    def read_batches(self, indices: Sequence[int], batch_size: int) -> Iterator[dict[str, Tensor]]:
        return ({"input_ids": self._windows[list(batch)]} for batch in itertools.batched(indices, batch_size))


class TextLines(Reader):
    """A sample for each line that is not blank, of at most `length` tokens. A tab separates the texts of a pair."""

    sample_noun = "line"

    def __init__(self, files: list[Path], tokenizer: Any, length: int) -> None:
        lines = (line.strip() for file in files for line in read_text(file, DataError).split("\n"))
        self._samples = [tuple(line.split("\t", 1)) if "\t" in line else line for line in lines if line]
        if not self._samples:
            raise DataError(f"{files[0]} holds no text.")
        self._tokenizer, self._length = tokenizer, length
        self.files, self.description = files, f"truncated to {length} tokens"

    def __len__(self) -> int:
        return len(self._samples)

    def read_batches(self, indices: Sequence[int], batch_size: int) -> Iterator[dict[str, Tensor]]:
        can_pad = self._tokenizer.pad_token is not None
        for batch in itertools.batched(indices, batch_size if can_pad else 1):
            texts = [self._samples[index] for index in batch]
            yield dict(
                self._tokenizer(texts, padding=can_pad, truncation=True, max_length=self._length, return_tensors="pt")
            )

"""The raw bytes of tensors, and hashes of them."""

import functools
import hashlib
import zlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**22  # converted at a time
_HASHED_WORDS = 2**15  # of each sample at a time, on a GPU


def view_bytes(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor."""
    return _flatten(tensor).view(torch.uint8).numpy().data


def _flatten(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor's elements with a stride of 1, which `view(dtype)` requires even of a single one."""
    return tensor.resolve_conj().resolve_neg().as_strided((tensor.numel(),), (1,))


def hash_samples(batches: Sequence[Tensor]) -> list[int]:
    """Return a hash of each sample along dimension 0 of all `batches`. It is fast, and only tells samples apart."""
    if any(batch.is_cpu for batch in batches):
        return [compute_crc(sample) for sample in zip(*batches, strict=True)]
    return hash_on_device(batches).tolist()


def hash_on_device(batches: Sequence[Tensor]) -> Tensor:
    """Return, for each sample, the sum of its words times random numbers, modulo 2**64."""
    hashes = torch.zeros(len(batches[0]), dtype=torch.int64, device=batches[0].device)
    for seed, batch in enumerate(batches):
        words = _flatten(batch.detach().contiguous()).view(torch.int32 if batch.element_size() >= 4 else torch.uint8)
        words = words.view(len(batch), len(words) // len(batch))
        multipliers = _draw_multipliers(min(words.shape[1], _HASHED_WORDS), seed, batch.device)
        for chunk in words.split(_HASHED_WORDS, 1) if words.numel() else ():
            hashes = hashes * multipliers[0] + (chunk * multipliers[: chunk.shape[1]]).sum(1)
    return hashes


@functools.lru_cache(maxsize=8)
def _draw_multipliers(count: int, seed: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return (torch.randint(2**62, (count,), generator=generator, device="cpu") * 2 + 1).to(device)


def compute_crc(tensors: Iterable[Tensor]) -> int:
    """Return a CRC of `tensors`: several times as fast as `compute_digest`, and enough to tell samples apart."""
    total = 0
    for tensor in tensors:
        total = zlib.crc32(view_bytes(tensor.detach().cpu().to_dense().contiguous()), total)
    return total


def compute_digest(tensors: Iterable[Tensor], text: str = "", dtype: torch.dtype | None = None) -> str:
    """Return a SHA-256 of `text` and `tensors`, which are converted to `dtype` if that is given."""
    total = hashlib.sha256(text.encode())
    for tensor in tensors:
        total.update(str((tensor.shape, dtype or tensor.dtype)).encode())
        for chunk in tensor.detach().to_dense().flatten().split(_CHUNK_ELEMENTS):
            total.update(view_bytes(chunk.to("cpu", dtype).contiguous()))
    return total.hexdigest()

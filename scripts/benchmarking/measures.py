"""Measure error, time and memory. Peers' environments import this module, so it must not import quantizer."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Predictor = Callable[[Tensor], Tensor]


@dataclass
class Cost:
    """The time and memory that a block of code used. Memory is measured on Linux only."""

    cpu_seconds: float = 0.0
    wall_seconds: float = 0.0
    added_megabytes: float | None = None


@contextmanager
def measure_cost() -> Iterator[Cost]:
    """Fill in the yielded `Cost` when the block ends."""
    cost = Cost()
    resident = _reset_peak_memory()
    cpu, wall = time.process_time(), time.perf_counter()
    yield cost
    cost.cpu_seconds = time.process_time() - cpu
    cost.wall_seconds = time.perf_counter() - wall
    if resident is not None:
        cost.added_megabytes = _read_peak_megabytes() - resident


def time_call(function: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    """Return the CPU seconds of one call."""
    start = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - start


@torch.no_grad()
def time_float_pass(model: Callable[[Any], object], batches: Sequence[Any]) -> float:
    """Return the CPU seconds of one eager pass. The caller sets the number of threads."""
    model(batches[0])  # the first call also builds kernels
    return sum(time_call(model, batch) for batch in batches)


@torch.no_grad()
def predict(model: Predictor, batches: Sequence[Tensor]) -> Tensor:
    """Return the logits of all batches."""
    return torch.cat([model(batch) for batch in batches])


def compute_kl_divergence(expected: Tensor, logits: Tensor) -> float:
    """Return the mean KL divergence from the softmax of `expected` to that of `logits`, in nats."""
    log_p, log_q = expected.double().log_softmax(1), logits.double().log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).sum(1).mean().item()


def compute_top1(logits: Tensor, labels: Tensor) -> float:
    """Return the percentage of correct predictions."""
    return 100 * (logits.argmax(1) == labels).double().mean().item()


def score_logits(expected: Tensor, logits: Tensor, labels: Tensor | None) -> dict[str, float]:
    scores = {"kl": compute_kl_divergence(expected, logits)}
    if labels is not None:
        scores |= {"top1": compute_top1(logits, labels), "float_top1": compute_top1(expected, labels)}
    return scores


def _reset_peak_memory() -> float | None:
    """Lower the kernel's high-water mark to the present resident size, and return it."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _read_peak_megabytes()


def _read_peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6

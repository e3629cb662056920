"""The product's error measure on plain tensors, and simpler measures to check it against."""

import torch

from quantizer.metrics.output_error import OutputError
from quantizer.metrics.output_kinds import OutputHint
from quantizer.metrics.variance import VarianceObserver
from quantizer.resources.process_group import ProcessGroup


def measure_outputs(actual, expected, population=None):
    """Return the product's measurement. `population`, by default `expected`, gives the output variance."""
    population = expected if population is None else population
    observer = VarianceObserver([OutputHint()])
    observer.add([population], len(population))
    error = OutputError(observer.finalize(ProcessGroup()))
    error.add([actual], [expected], len(expected))
    return error.finalize(ProcessGroup())


def compute_output_error(actual, expected, population=None):
    return measure_outputs(actual, expected, population).error


def compute_relative_error(actual, expected):
    """Return the norm of the difference relative to the norm of `expected`."""
    assert actual.shape == expected.shape
    dtype = torch.complex128 if expected.is_complex() else torch.float64
    return ((actual.to(dtype) - expected.to(dtype)).norm() / expected.to(dtype).norm().clamp_min(1e-9)).item()


def compute_max_channel_error(actual, expected):
    """Return the largest RMS error of a channel along dimension 1, relative to that channel's standard deviation."""
    assert actual.shape == expected.shape
    actual, expected = (x.detach().double().transpose(0, 1).flatten(1) for x in (actual, expected))
    return ((actual - expected).square().mean(1).sqrt() / expected.std(1)).max().item()


def compute_normalized_error(actual, expected):
    """Return the RMS error relative to the standard deviation of all the values."""
    assert actual.shape == expected.shape
    return ((actual - expected).square().mean().sqrt() / expected.std()).item()

"""Families of operations with random attributes, for the differential tests of each file format."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

CHANNELS = 4
RESHAPE_BY_RANK = {1: lambda x: x.flatten(2), 2: lambda x: x, 3: lambda x: torch.stack([x, x.flip(1), -x, x / 2, x], 2)}


def apply_at_rank(rank, function):
    return lambda x: function(RESHAPE_BY_RANK[rank](x))


def generate_pools(rng):
    for rank in (2, 2, 2, 2, 1, 3):
        kernel = [rng.randint(2, 4 if rank < 3 else 3) for _ in range(rank)]
        window = {"kernel_size": kernel, "stride": [rng.randint(1, 3) for _ in kernel]}
        window["padding"] = [rng.randint(0, size // 2) for size in kernel]
        for ceil_mode in (False, True):
            dilation = rng.randint(1, 2 if rank < 3 else 1)
            yield apply_at_rank(
                rank, partial(getattr(F, f"max_pool{rank}d"), **window, dilation=dilation, ceil_mode=ceil_mode)
            )
            counts_padding = rng.random() < 0.7
            average = partial(
                getattr(F, f"avg_pool{rank}d"), **window, ceil_mode=ceil_mode, count_include_pad=counts_padding
            )
            yield apply_at_rank(rank, average)
    yield partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True, divisor_override=5)
    yield lambda x: F.max_pool2d(x.flatten(0, 1), 2).unflatten(0, (-1, CHANNELS))  # without a batch dimension


def generate_reductions(rng):
    for rank in (1, 2, 2, 3):
        for size in (1, [rng.randint(2, 5) for _ in range(rank)]):
            yield apply_at_rank(rank, partial(getattr(F, f"adaptive_avg_pool{rank}d"), output_size=size))
    yield from (partial(F.adaptive_avg_pool2d, output_size=size) for size in ((None, 3), (2, 4), 20))
    for dims in ((2, 3), (2,), (-1,)):
        yield from (partial(f, dim=dims, keepdim=rng.random() < 0.5) for f in (torch.mean, torch.sum, torch.amax))


def generate_convolutions(rng):
    for rank in (2, 2, 2, 2, 2, 1, 3):
        kernel, stride, dilation = ([rng.randint(1, maximum) for _ in range(rank)] for maximum in (3, 2, 2))
        options = {"dilation": dilation, "groups": rng.choice([1, 1, 2, CHANNELS]), "bias": rng.random() < 0.7}
        padding = [rng.randint(0, 2) for _ in kernel]
        mode = rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
        forward, transposed = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose"))
        output_padding = [rng.randrange(step) for step in stride]
        for layer in (
            forward(CHANNELS, CHANNELS, kernel, stride, padding, padding_mode=mode, **options),
            forward(CHANNELS, CHANNELS, kernel, padding="same", **options),
            transposed(CHANNELS, CHANNELS, kernel, stride, [min(p, 1) for p in padding], output_padding, **options),
        ):
            yield nn.Sequential(FunctionModule(RESHAPE_BY_RANK[rank]), layer)


def generate_resampling(rng):
    for mode in ("constant", "reflect", "replicate", "circular"):
        yield partial(F.pad, pad=[rng.randint(0, 3) for _ in range(4)], mode=mode)
    yield partial(F.pad, pad=(-1, 2, 1, 0), value=0.7)
    for rank, mode in ((2, "nearest"), (2, "bilinear"), (1, "nearest"), (1, "linear"), (3, "nearest")):
        corners = {} if mode == "nearest" else {"align_corners": rng.random() < 0.5}
        for size in ({"scale_factor": rng.randint(2, 3)}, {"size": [rng.randint(1, 23) for _ in range(rank)]}):
            yield apply_at_rank(rank, partial(F.interpolate, mode=mode, **size, **corners))
    yield lambda x: F.pixel_shuffle(torch.cat([x] * 4, 1), 2)


def generate_activations(rng):
    unary = (F.relu, F.relu6, F.silu, F.mish, F.gelu, F.hardswish, F.hardsigmoid, torch.sigmoid, torch.tanh, torch.erf)
    yield from (*unary, torch.neg, torch.abs, nn.PReLU(CHANNELS), partial(F.gelu, approximate="tanh"))
    yield from (partial(F.leaky_relu, negative_slope=rng.random()), partial(F.hardtanh, min_val=-rng.random()))
    yield from (partial(f, dim=rng.choice([1, -1])) for f in (F.softmax, F.log_softmax))
    yield from (lambda x: (x / 3).exp(), lambda x: (x.abs() + 1).log(), lambda x: (x.abs() + 1).sqrt(), lambda x: x**2)
    yield from (lambda x: x.clamp(max=0.5), lambda x: x + x.flip(2), lambda x: x * x.sigmoid(), lambda x: x - x.tanh())
    yield from (lambda x: x / (2 + x.tanh()), lambda x: x @ x.mT, lambda x: torch.add(x, x.tanh(), alpha=0.5))
    yield nn.Sequential(
        FunctionModule(lambda x: x.permute(0, 2, 3, 1)),
        nn.LayerNorm(CHANNELS),
        nn.Linear(CHANNELS, CHANNELS),
        FunctionModule(lambda x: x.permute(0, 3, 1, 2)),
    )


def generate_data_movement(rng):
    start, step = rng.randint(0, 2), rng.randint(1, 3)
    yield from (
        lambda x: x[:, :, start::step],
        lambda x: x[..., -1],
        lambda x: x.transpose(2, 3),
        lambda x: x.flatten(2),
    )
    yield from (lambda x: torch.cat(x.chunk(2, 1)[::-1], 1), lambda x: torch.cat(x.split([1, 3], 1)[::-1], 1))
    yield from (lambda x: torch.cat([x, x.relu()], 3), lambda x: x.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2))
    yield from (lambda x: x[:, :1].expand(-1, CHANNELS, -1, -1), lambda x: x.unsqueeze(2).squeeze(2))
    yield lambda x: x.masked_fill(torch.arange(x.shape[3]) > 3, 0.5)
    yield lambda x: x[:, torch.arange(CHANNELS).flip(0)]
    yield lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3)


def generate_fallback_ops(rng):
    shift = rng.randint(1, 3)
    yield from (F.elu, F.softplus, nn.GroupNorm(2, CHANNELS), nn.InstanceNorm2d(CHANNELS), lambda x: x.cumsum(3))
    yield from (lambda x: x.roll(shift, 3), lambda x: x.repeat(1, 1, 2, 1), lambda x: x * x.shape[3] ** -0.5)
    yield from (lambda x: x.max(2).values, partial(F.interpolate, scale_factor=2, mode="bicubic"))


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def draw_batch(count, height, width):
    return 3 * torch.randn(count, CHANNELS, height, width) + 2 * torch.randn(count, CHANNELS, 1, 1)


FAMILIES = [
    generate_pools,
    generate_reductions,
    generate_convolutions,
    generate_resampling,
    generate_activations,
    generate_data_movement,
    generate_fallback_ops,
]

"""The data that the tests share. Without a seed, each call returns new values."""

import torch
import torch.nn.functional as F


def make_images(count=4, size=8):
    return torch.randn(count, 3, size, size)


def make_fixed_images(count=24, size=8, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 3, size, size, generator=generator) + torch.randn(count, 3, 1, 1, generator=generator)


def make_large_images(count=16, size=16, seed=1):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(seed))


def make_smooth_images(count, size=16, seed=0):
    """Return images whose neighbouring pixels are correlated, as in photos."""
    noise = torch.randn(count, 3, size // 4, size // 4, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(noise, size, mode="bilinear") * 2


def make_blurred_images(count, size=16, channels=3):
    return F.interpolate(torch.randn(count, channels, 6, 6), size=size, mode="bilinear")


def make_speech(count):
    t, k = torch.arange(1024), torch.arange(1, 5)[:, None]
    tones = torch.sin((0.05 + 0.15 * torch.rand(count, 1, 1)) * k * t + 6 * torch.rand(count, 4, 1)) / k**2
    return 0.3 * tones.sum(1) + 1e-3 * torch.randn(count, 1024)


def make_tokens(count, length):
    return torch.randint(50, (count, length)), torch.arange(length) < torch.randint(1, length + 1, (count, 1))

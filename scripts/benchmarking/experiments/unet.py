"""A U-Net for images or volumes, which none of timm, torchvision and transformers has."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_LAYER_TYPES = {
    2: (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.ConvTranspose2d),
    3: (nn.Conv3d, nn.BatchNorm3d, nn.MaxPool3d, nn.ConvTranspose3d),
}


class UNet(nn.Module):
    """Has a level of two convolutions for each of `channels[1:]`. It pads to match its skip connections."""

    def __init__(self, spatial_rank: int, channels: Sequence[int], class_count: int) -> None:
        super().__init__()
        conv, norm, pool, transposed_conv = _LAYER_TYPES[spatial_rank]

        def build_level(inputs: int, outputs: int) -> nn.Module:
            blocks = [(conv(n, outputs, 3, padding=1, bias=False), norm(outputs), nn.ReLU()) for n in (inputs, outputs)]
            return nn.Sequential(*itertools.chain(*blocks))

        self.down = nn.ModuleList(itertools.starmap(build_level, itertools.pairwise(channels)))
        self.up = nn.ModuleList(transposed_conv(a, b, 2, 2) for a, b in itertools.pairwise(channels[:0:-1]))
        self.merge = nn.ModuleList(build_level(2 * count, count) for count in channels[-2:0:-1])
        self.pool, self.head = pool(2), conv(channels[1], class_count, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for level in self.down[1:]:
            skips.append(level(self.pool(skips[-1])))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x, skip = up(x), skips.pop()
            padding = [size for axis in range(x.ndim - 1, 1, -1) for size in (0, skip.shape[axis] - x.shape[axis])]
            x = merge(torch.cat([skip, nn.functional.pad(x, padding)], 1))
        return self.head(x)

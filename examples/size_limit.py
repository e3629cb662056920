"""Fit a model into a size: 4-bit weights everywhere, against bit widths chosen layer by layer under a limit.

python examples/size_limit.py photos/ --max-size 6.5MB
"""

import argparse
from collections import Counter
from pathlib import Path

import timm
from timm.data import ImageDataset, create_transform, resolve_model_data_config
from torch.utils.data import DataLoader

from quantizer import quantize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a directory with a few hundred images")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--max-size", default="6.5MB")
    parser.add_argument("--output", type=Path, default=Path("out/size_limit"))
    arguments = parser.parse_args()

    model = timm.create_model(arguments.model, pretrained=True)
    transform = create_transform(**resolve_model_data_config(model))
    loader = DataLoader(ImageDataset(arguments.images, transform=transform), batch_size=8)

    for name, options in (("uniform", {"weight_bits": 4}), ("limited", {"max_size": arguments.max_size})):
        q = quantize(model, loader, **options)
        q.save(arguments.output / name)
        size = sum(file.stat().st_size for file in (arguments.output / name).iterdir())
        layer_counts = dict(sorted(Counter(layer.weight_bits for layer in q.report.layers).items()))
        print(f"{options}: {size / 1e6:.2f} MB on disk, error {q.report.error:.2%}, layers by bits {layer_counts}")


if __name__ == "__main__":
    main()

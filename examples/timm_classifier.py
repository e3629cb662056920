"""Quantize a timm classifier, then follow the report's first suggestion and see what it gains.

python examples/timm_classifier.py photos/
"""

import argparse
from pathlib import Path

import timm
from timm.data import ImageDataset, create_transform, resolve_model_data_config
from torch.utils.data import DataLoader

from quantizer import quantize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a directory with a few hundred images")
    parser.add_argument("--model", default="mobilenetv3_large_100.ra_in1k")
    parser.add_argument("--output", type=Path, default=Path("out/classifier"))
    arguments = parser.parse_args()

    model = timm.create_model(arguments.model, pretrained=True)
    transform = create_transform(**resolve_model_data_config(model))
    loader = DataLoader(ImageDataset(arguments.images, transform=transform), batch_size=8)

    q = quantize(model, loader)
    print(q.report)
    if q.report.suggestions:
        first = q.report.suggestions[0]
        changed = quantize(model, loader, overrides=first.overrides)
        print(f"\nWith {first}, the error goes from {q.report.error:.2%} to {changed.report.error:.2%}.")

    q.save(arguments.output)
    q.export_onnx(arguments.output / "model.onnx")
    q.report.save(arguments.output / "report.html")


if __name__ == "__main__":
    main()

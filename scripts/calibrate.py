"""The calibration job in its shortest form. `quantizer quantize` is the complete version.

python scripts/calibrate.py resnet18.a1_in1k photos/ out/
"""

import argparse
from pathlib import Path

import timm
from timm.data import ImageDataset, create_transform, resolve_model_data_config
from torch.utils.data import DataLoader

from quantizer import quantize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a timm name")
    parser.add_argument("images", help="a directory with a few hundred images; no labels are needed")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()

    model = timm.create_model(arguments.model, pretrained=True)
    transform = create_transform(**resolve_model_data_config(model))
    loader = DataLoader(ImageDataset(arguments.images, transform=transform), batch_size=8)

    q = quantize(model, loader)
    q.save(arguments.output)
    q.export_onnx(arguments.output / "model.onnx")
    print(q.report)


if __name__ == "__main__":
    main()

"""Quantize a torchvision detector, unedited, with the DataLoader that trained it.

The file holds the preprocessing, the anchors and the NMS, and takes one image of any size.

python examples/detector.py photos/
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import to_tensor

from quantizer import load, quantize


class Photos(Dataset):
    """A placeholder for your own data set: images of any size, with targets, which quantizing ignores."""

    def __init__(self, directory: Path) -> None:
        self.files = sorted(file for file in directory.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, dict[str, Any]]:
        with Image.open(self.files[index]) as image:
            return to_tensor(image.convert("RGB")), {"image_id": index, "boxes": torch.zeros(0, 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory with a few hundred images")
    parser.add_argument("--model", default="ssdlite320_mobilenet_v3_large")
    parser.add_argument("--output", type=Path, default=Path("out/detector"))
    arguments = parser.parse_args()

    model = torchvision.models.get_model(arguments.model, weights="DEFAULT").eval()
    photos = Photos(arguments.images)
    loader = DataLoader(photos, batch_size=4, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))

    q = quantize(model, loader)
    print(q.report)
    q.save(arguments.output)
    (path,) = q.export(arguments.output / "model.onnx")
    print(f"\nWrote {path}")

    for name, detector in (("float", model), ("the file", load(arguments.output).deployed(path))):
        with torch.no_grad():
            detections = detector([photos[0][0]])[0]
        print(f"{name}: {(detections['scores'] > 0.5).sum()} objects in {photos.files[0].name}")


if __name__ == "__main__":
    main()

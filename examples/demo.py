"""Quantize a pretrained model on the photos that scikit-image and scikit-learn ship. Only the model is downloaded.

Ten photos show the flow, not the accuracy: for that, calibrate on a few hundred images of your own.
"""

import argparse
from pathlib import Path

import skimage.data
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config
from torchvision.transforms import RandomResizedCrop

from quantizer import load, quantize

SKIMAGE_PHOTOS = ("cat", "coffee", "astronaut", "rocket", "camera", "hubble_deep_field", "retina")
DISPLAYED_PHOTOS = ("cat", "coffee", "camera", "motorcycle")  # ImageNet has classes for these


def load_photos() -> dict[str, Image.Image]:
    arrays = {name: getattr(skimage.data, name)() for name in SKIMAGE_PHOTOS}
    arrays["motorcycle"] = skimage.data.stereo_motorcycle()[0]
    arrays |= {name: load_sample_image(f"{name}.jpg") for name in ("china", "flower")}
    return {name: Image.fromarray(array).convert("RGB") for name, array in arrays.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm ImageNet model (default: %(default)s)")
    parser.add_argument("--crops", type=int, default=6, help="random crops of each photo (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=Path("out/demo"), help="(default: %(default)s)")
    arguments = parser.parse_args()

    model = timm.create_model(arguments.model, pretrained=True).eval()
    transform = create_transform(**resolve_model_data_config(model))
    images, crop = load_photos(), RandomResizedCrop(256, scale=(0.2, 1))
    torch.manual_seed(0)
    batches = [torch.stack([transform(crop(image)) for image in images.values()]) for _ in range(arguments.crops)]

    q = quantize(model, batches)
    print(q.report)
    q.save(arguments.output)
    q.report.save(arguments.output / "report.html")
    q.export_onnx(arguments.output / "model.onnx")

    uncropped = torch.stack([transform(image) for image in images.values()])
    print(f"\n{q.verify([uncropped], arguments.output / 'model.onnx', model=model)}")
    displayed = torch.stack([transform(images[name]) for name in DISPLAYED_PHOTOS])
    with torch.no_grad():
        predictions = [network(displayed).argmax(1).tolist() for network in (model, load(arguments.output, model))]
    describe = ImageNetInfo().index_to_description
    print(f"\n{'photo':12}{'float':26}quantized, loaded from the directory")
    for name, *classes in zip(DISPLAYED_PHOTOS, *predictions, strict=True):
        float_class, quantized_class = (describe(index).partition(",")[0] for index in classes)
        print(f"{name:12}{float_class:26}{quantized_class}")
    print(f"\nWrote {arguments.output}: the saved model, model.onnx and report.html.")
    print("Ten photos show the flow, not the accuracy. Calibrate on a few hundred images of your own.")


if __name__ == "__main__":
    main()

"""Label a photo with an ImageNet classifier's .tflite file. It needs only LiteRT and Pillow.

quantizer quantize mobilenetv2_100.ra_in1k photos/ -o out/ --target litert
python examples/litert_classify.py out/model.tflite photo.jpg --labels imagenet_classes.txt
"""

import argparse
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageOps

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])  # as in calibration


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("photo")
    parser.add_argument("--labels", type=Path, help="class names, one a line")
    arguments = parser.parse_args()

    interpreter = Interpreter(arguments.model)
    interpreter.allocate_tensors()
    (image,), (scores,) = interpreter.get_input_details(), interpreter.get_output_details()

    _, height, width, _ = image["shape"]  # channels are last
    photo = ImageOps.fit(ImageOps.exif_transpose(Image.open(arguments.photo)).convert("RGB"), (width, height))
    pixels = (np.asarray(photo) / 255 - MEAN) / STD
    scale, zero_point = image["quantization"]
    int_data = (np.rint(pixels / scale) + zero_point).clip(-128, 127).astype(np.int8)

    interpreter.set_tensor(image["index"], int_data[None])
    interpreter.invoke()
    best = int(interpreter.get_tensor(scores["index"]).argmax())  # quantization preserves the order
    print(arguments.labels.read_text("utf-8-sig").splitlines()[best] if arguments.labels else f"class {best}")


if __name__ == "__main__":
    main()

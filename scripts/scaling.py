"""Time two quantizations on CUDA, in wall seconds. Weights and data are random, so nothing is downloaded.

    python scripts/scaling.py gpu

ResNet-50 takes 1,024 images. A model of SmolLM2-135M's shape takes 32 sequences of 256 tokens, at 4 bits in blocks.
It runs from a clone with the core dependencies, torchvision and transformers, and writes no file.
`benchmark.py timing gpu` runs the same measurement and publishes it.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the package may not be installed

Case = tuple[Any, Any, dict[str, Any]]  # a model, its batches, and the options of `quantize`


def build_resnet() -> Case:
    """Return ResNet-50 with small residual branches and fitted BatchNorms, as after training."""
    import torch
    import torchvision

    model = torchvision.models.resnet50()
    images = torch.nn.functional.interpolate(torch.randn(1024, 3, 7, 7), size=224, mode="bilinear")
    with torch.no_grad():
        for name, layer in model.named_modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.fill_(0.1 if name.endswith("bn3") else 1.0)
        model(images[:16])
    return model, images.split(32), {}


def build_smollm() -> Case:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    config = LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    batches = [{"input_ids": tokens} for tokens in torch.randint(config.vocab_size, (32, 256)).split(4)]
    return LlamaForCausalLM(config), batches, {"weight_bits": 4, "block_size": 32}


CASES = {"ResNet-50": build_resnet, "SmolLM2-135M": build_smollm}


def time_gpu_calls() -> Iterator[dict[str, Any]]:
    """Yield a row for each of three calls of each model. A first call also imports, loads and compiles kernels."""
    import torch

    from quantizer import quantize

    for name, build_case in CASES.items():
        torch.manual_seed(0)
        model, batches, options = build_case()
        model = model.eval().cuda()
        for call in ("first", "second", "third"):
            seconds = quantize(model, batches, progress=False, **options).report.seconds
            yield {"device": torch.cuda.get_device_name(), "model": name, "call": call, "wall_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["gpu"])
    parser.parse_args()
    for row in time_gpu_calls():
        print("{device}, {model}, {call} call: {wall_seconds:.1f} s".format_map(row), flush=True)


if __name__ == "__main__":
    main()

"""A script for Vitis AI's PyTorch quantizer in which only the import has changed.

python examples/vitis_script.py calib --fast_finetune
python examples/vitis_script.py test --fast_finetune --deploy
"""

import argparse

import torch
from torch import Tensor, nn

from quantizer.vitis import torch_quantizer  # was: from pytorch_nndct.apis import torch_quantizer

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def evaluate(model: nn.Module, loader: list[tuple[Tensor, Tensor]]) -> float:
    model = model.eval().to(device)
    correct = [model(images.to(device)).argmax(1).cpu() == labels for images, labels in loader]
    return torch.cat(correct).float().mean().item()


def build_placeholders() -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
    """Replace this with your trained model and your data: random weights, and noise that the float model labels."""
    torch.manual_seed(0)
    features = [nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU6(), nn.Conv2d(8, 8, 3, 2), nn.ReLU()]
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(72, 10)).eval()
    return model, [(images, model(images).argmax(1)) for images in torch.randn(16, 16, 3, 16, 16)]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("quant_mode", choices=["calib", "test"])
    parser.add_argument("--config_file")
    parser.add_argument("--fast_finetune", action="store_true")
    parser.add_argument("--deploy", action="store_true")
    args = parser.parse_args()
    model, loader = build_placeholders()

    example = torch.randn(1, 3, 16, 16)
    quantizer = torch_quantizer(args.quant_mode, model, (example,), device=device, quant_config_file=args.config_file)
    quant_model = quantizer.quant_model
    if args.fast_finetune and args.quant_mode == "calib":
        quantizer.fast_finetune(evaluate, (quant_model, loader[:8]))
    elif args.fast_finetune:
        quantizer.load_ft_param()
    print(f"Agreement with the float model: {evaluate(quant_model, loader[8:]):.3f}")
    if args.quant_mode == "calib":
        quantizer.export_quant_config()
    if args.deploy:
        quantizer.export_onnx_model()


if __name__ == "__main__":
    main()

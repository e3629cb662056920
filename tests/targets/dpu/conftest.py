import pytest
import torch

from tests.nets import fit_batch_norms
from tests.targets.dpu.common import load_reference_data, load_reference_model, quantize_for_dpu


@pytest.fixture(scope="package")
def small():
    """Return the reference model and its finetuned quantized model."""
    model = load_reference_model()
    return model, quantize_for_dpu(model, load_reference_data("calibration"))


@pytest.fixture(scope="package", params=["resnet18", "mobilenetv2_035"])
def deep(request):
    """Return a timm architecture with random weights, and its quantized model."""
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    x = torch.randn(8, 3, 40, 40)
    model = fit_batch_norms(timm.create_model(request.param, num_classes=20), x)
    return model, quantize_for_dpu(model, x, finetune=None)

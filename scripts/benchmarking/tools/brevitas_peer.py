"""Run Brevitas's layerwise back end with GPTQ and bias correction, and no equalization.

The other settings are the defaults of its ImageNet example.
"""

from pathlib import Path

import torch
from brevitas.graph.quantize import preprocess_for_quantize
from brevitas_examples.imagenet_classification.ptq import ptq_common
from torch import Tensor, nn

from benchmarking.jobs import SCHEMES, Job
from benchmarking.measures import measure_cost
from benchmarking.tools import ToolResult


def run_brevitas(model: nn.Module, batches: list[Tensor], job: Job, directory: Path) -> ToolResult:
    loader = [(images, None) for images in torch.cat(batches).split(32)]
    with measure_cost() as cost:
        quantized = ptq_common.quantize_model(
            # By default ReLU6 becomes ReLU, which changes MobileNetV2's output before anything is quantized.
            preprocess_for_quantize(model, equalize_iters=0, relu6_to_relu=False),
            backend="layerwise",
            weight_bit_width=SCHEMES[job.scheme].weight_bits,
            act_bit_width=8,
            bias_bit_width=32,
            layerwise_first_last_bit_width=8,
            weight_quant_granularity="per_channel",
            act_quant_percentile=99.999,
            act_quant_type="sym",
            scale_factor_type="float_scale",
            quant_format="int",
        )
        with torch.no_grad():
            quantized.eval()(batches[0][:1])  # GPTQ needs the weight scales, which the first call sets.
        ptq_common.calibrate(loader, quantized)
        ptq_common.apply_gptq(loader, quantized, create_weight_orig=True)
        ptq_common.apply_bias_correction(loader, quantized)
    return ToolResult(quantized, cost)

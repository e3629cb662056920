"""Measure peak memory in fresh processes."""

import itertools
import multiprocessing
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchvision
from torch import Tensor, nn

from benchmarking.data import BATCH_SIZE, load_image, load_model
from benchmarking.experiments.unet import UNet
from benchmarking.jobs import MODEL_NAMES
from benchmarking.measures import measure_cost
from benchmarking.results import Row
from benchmarking.selection import get_input, select_models
from quantizer import quantize
from quantizer.options import Options
from quantizer.pipeline.job import Job
from quantizer.resources.isolation import isolate_torch_state
from quantizer.resources.memory_usage import release_free_heap
from quantizer.util.digests import compute_digest


def _build_deeplab() -> nn.Module:
    return torchvision.models.get_model("deeplabv3_mobilenet_v3_large", weights_backbone=None)


# Memory depends only on shapes, so these have random weights, and random samples of the given shape.
_LARGE_MODELS = {
    "DeepLabV3-MobileNetV3, 1024x1024": (_build_deeplab, (3, 1024, 1024)),
    "3-D U-Net, 96x96x96": (partial(UNet, 3, (1, 16, 32, 64, 128), 3), (1, 96, 96, 96)),
}
_LLAMA_CONFIG = {  # the shapes of Llama 3.2 1B
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
_LLAMA_OPTIONS = {"Llama 1B": {}, "Llama 1B, 4 bits": {"weight_bits": 4, "block_size": 32}}


def _stream_images(directory: Path, indices: range) -> Iterator[Tensor]:
    """Decode batches on demand. The images repeat, shifted and flipped, for as many `indices` as there are."""
    paths = sorted((directory / "calib").iterdir())

    def load_augmented(index: int) -> Tensor:
        epoch, path_index = divmod(index, len(paths))
        shifted = load_image(paths[path_index]).roll((13 * epoch, 29 * epoch), (1, 2))
        return shifted.flip(2) if epoch % 2 else shifted

    for batch in itertools.batched(indices, BATCH_SIZE):
        yield torch.stack([load_augmented(index) for index in batch])


def _measure_rank(case: Row, images: Path, rendezvous: str, world_size: int, rank: int) -> Row:
    """Run a `Job` as `quantize` does, in order to read its counters."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if world_size > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", rendezvous, world_size=world_size, rank=rank)
    indices = range(rank, case["samples"], world_size)
    if case["model"] in _LARGE_MODELS:
        build_model, shape = _LARGE_MODELS[case["model"]]
        model, batches = build_model().eval(), (torch.randn(1, *shape) for _ in indices)
    else:
        model, batches = load_model(MODEL_NAMES[case["model"]]), _stream_images(images, indices)
    budget = None if case["budget"] == "default" else case["budget"]
    options = Options(memory_budget=budget, finetune=case["finetune"], distributed=world_size > 1, progress=False)
    with measure_cost() as cost, isolate_torch_state(options.seed), closing(Job(model, options)) as job:
        job.read(batches)
        quantized = job.finish()
    layers = [layer for part in quantized.parts.values() for layer in part.layers.values()]
    return case | {
        "added_megabytes": cost.added_megabytes,
        "spilled_megabytes": job.budget.cache.file.size / 1e6,
        "wall_seconds": cost.wall_seconds,
        "exchanged_megabytes": (job.ranks.bytes_reduced + job.ranks.bytes_broadcast) / len(layers) / 1e6,
        "weights_digest": compute_digest(layer.weight.int_data for layer in layers)[:8],
    }


def _measure_case(arguments: Namespace, model: str, sample_count: int, budget: str, world_size: int = 1) -> Row:
    """Return the figures of rank 0."""
    case = {"model": model, "samples": arguments.samples or sample_count, "budget": budget}
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(world_size, context) as pool:
        shared = (case | {"finetune": arguments.finetune}, get_input(arguments, "images"))
        rendezvous = Path(directory, "rendezvous").as_uri()
        futures = [pool.submit(_measure_rank, *shared, rendezvous, world_size, rank) for rank in range(world_size)]
        rows = [future.result() for future in futures]
    return rows[0]


def measure_budgets(arguments: Namespace) -> Iterator[Row]:
    for model in select_models(["MobileNetV2", *_LARGE_MODELS], arguments):
        if model in _LARGE_MODELS:
            yield _measure_case(arguments, model, 4, "2GB")
            continue
        limited, unlimited = (_measure_case(arguments, model, 2560, budget) for budget in ("768MB", "16GB"))
        limited["time_ratio"] = limited["wall_seconds"] / unlimited["wall_seconds"]
        limited["has_same_weights"] = limited["weights_digest"] == unlimited["weights_digest"]
        yield from (limited, unlimited, _measure_case(arguments, model, 256, "default"))


def _measure_llama(options: dict[str, Any], sample_count: int, token_count: int) -> Row:
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**_LLAMA_CONFIG), dtype=torch.bfloat16).eval()
    batches = torch.randint(model.config.vocab_size, (sample_count, token_count)).split(4)
    release_free_heap()
    with tempfile.TemporaryDirectory() as directory, measure_cost() as cost:
        quantized = quantize(model, batches, progress=False, **options)
        file_bytes = sum(path.stat().st_size for path in quantized.export(Path(directory, "model.onnx")))
    return {
        "samples": sample_count,
        "tokens": token_count,
        "options": ", ".join(f"`{name}={value}`" for name, value in options.items()) or "defaults",
        "model_megabytes": sum(weight.nbytes for weight in model.parameters()) / 1e6,
        "quantize_megabytes": quantized.report.peak_memory / 1e6,
        "added_megabytes": cost.added_megabytes,
        "file_megabytes": file_bytes / 1e6,
    }


def measure_large_models(arguments: Namespace) -> Iterator[Row]:
    for model in select_models(_LLAMA_OPTIONS, arguments):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            future = pool.submit(_measure_llama, _LLAMA_OPTIONS[model], arguments.samples or 8, arguments.tokens)
            yield {"model": model} | future.result()


def measure_ranks(arguments: Namespace) -> Iterator[Row]:
    for model in select_models(["ResNet-18", "MobileNetV2"], arguments):
        one_rank, two_ranks = (_measure_case(arguments, model, 2560, "16GB", world_size) for world_size in (1, 2))
        yield two_ranks | {"one_rank_seconds": one_rank["wall_seconds"]}

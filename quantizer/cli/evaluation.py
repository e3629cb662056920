"""`quantizer evaluate`: the deployed file's error against float, and its accuracy or perplexity."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from quantizer.api import load
from quantizer.cli import labels
from quantizer.cli.accuracy import ClassifierComparison, extract_scores
from quantizer.cli.config import read_settings
from quantizer.cli.data import Dataset, open_inputs
from quantizer.cli.deployed_file import DeployedFile, FileOutputs, match_file_outputs
from quantizer.cli.huggingface import HuggingFaceModel
from quantizer.cli.parser import ExitCode
from quantizer.cli.token_scores import TokenComparison, compare_texts
from quantizer.data.loader import BatchAdapter, create_call, find_adapter
from quantizer.data.model_calls import count_samples
from quantizer.data.samples import select_evenly
from quantizer.errors import DataError, FormatError
from quantizer.graph.capture.copying import copy_frozen_model
from quantizer.graph.signature import Call
from quantizer.model import QuantizedModel
from quantizer.partition.host_model import CHECKSUM_KEY, compute_weights_checksum
from quantizer.validation.calls import call_model
from quantizer.validation.float_error import find_excess_error
from quantizer.validation.output_distances import OutputComparison

type _Results = Iterable[tuple[Call, Any, Any]]  # each call, with the float and the quantized model's result
_IDENTITY_SAMPLE_COUNT = 64  # on which the error is compared with the report, if the directory has no checksum


@torch.no_grad()
def run_evaluate(arguments: Namespace) -> ExitCode:
    options, _ = read_settings(vars(arguments))
    loaded, dataset = open_inputs(arguments, verbose=False)
    device = torch.device(options.device or "cpu")
    quantized, reference = load(arguments.directory, loaded.model).to(device), copy_frozen_model(loaded.model, device)
    checksum = quantized.notes.get(CHECKSUM_KEY)
    if checksum is not None and checksum != compute_weights_checksum(loaded.model):
        raise FormatError(
            f"{arguments.model} has other weights than the float model that was quantized into {arguments.directory}. "
            "Pass the same MODEL and --weights as to quantize."
        )
    model, outputs = _open_model(arguments, quantized)
    if (pretrained := loaded.pretrained) and pretrained.is_seq2seq:
        _select_labelled(arguments, dataset, None)  # rejects --labels
        calls = _read_calls(dataset, BatchAdapter(None, create_call, device), options.progress)
        print("\n".join(_compare_generation(pretrained, [reference, model], calls, dataset.sequence_length)))
        return ExitCode.DONE
    first_batch = next(dataset.read_batches(dataset.indices[:1]))
    adapter = find_adapter(reference, first_batch, None, device, lambda call: call_model(reference, call))

    def run_model(version: nn.Module, call: Call) -> Any:
        return outputs.convert_result(call_model(version, call), is_from_file=version is model)

    first_result = run_model(reference, adapter(first_batch))
    true_classes = _select_labelled(arguments, dataset, first_result)
    calls = _read_calls(dataset, adapter, options.progress)
    results = ((call, run_model(reference, call), run_model(model, call)) for call in calls)
    if pretrained and pretrained.modality != "images" and getattr(first_result.get("logits"), "ndim", 0) == 3:
        print("\n".join(_compare_tokens(results, pretrained.is_decoder)))
    else:
        print("\n".join(_compare_outputs(results, outputs, true_classes)))
    if checksum is None:
        calls = map(adapter, dataset.read_batches(select_evenly(dataset.indices, _IDENTITY_SAMPLE_COUNT)))
        error = find_excess_error(quantized.host_model, quantized.parts, quantized.report, reference, calls)
        if error is not None:
            print(
                f"MISMATCH: The simulation's error against float is {error:.1%}, and the report says "
                f"{quantized.report.error:.1%}. Either the float model has other weights than the one that was "
                "quantized, or this data is unlike the calibration data."
            )
            return ExitCode.MISMATCH
    return ExitCode.DONE


def _read_calls(dataset: Dataset, adapter: BatchAdapter, shows_progress: bool) -> Iterator[Call]:
    print(dataset, file=sys.stderr)
    with tqdm(total=len(dataset.indices), unit="sample", leave=False, disable=not shows_progress) as progress:
        for call in map(adapter, dataset.read_batches(dataset.indices)):
            yield call
            progress.update(count_samples(call, "The data"))


def _compare_outputs(results: _Results, outputs: FileOutputs, true_classes: list[int] | None) -> list[str]:
    errors, classifier = OutputComparison(outputs.file_names), ClassifierComparison()
    for call, expected, actual in results:
        errors.add(actual, expected, count_samples(call, "The data"))
        scores = extract_scores(expected), extract_scores(actual)
        if scores[0] is not None and scores[1] is not None and scores[0].shape == scores[1].shape:
            classifier.add_batch(scores[0], scores[1])
    return [*classifier.format_lines(true_classes), *errors.format_lines()]


def _compare_tokens(results: _Results, is_decoder: bool) -> list[str]:
    comparison = TokenComparison()
    for call, expected, actual in results:
        tokens = call.kwargs.get("input_ids", call.get_tensors()[0]) if is_decoder else None
        comparison.add_batch(expected["logits"], actual["logits"], call.kwargs.get("attention_mask"), tokens)
        del expected, actual  # before the next batch is computed
    return comparison.format_lines()


def _compare_generation(
    pretrained: HuggingFaceModel, models: list[nn.Module], calls: Iterable[Call], max_length: int
) -> list[str]:
    """Compare the texts of the float and the quantized model, which are `models` in that order."""
    batches = ([pretrained.generate_texts(model, call, max_length) for model in models] for call in calls)
    return compare_texts([pair for texts in batches for pair in zip(*texts, strict=True)])


def _open_model(arguments: Namespace, quantized: QuantizedModel) -> tuple[nn.Module, FileOutputs]:
    """Return the model to score, and how its outputs correspond to the float model's."""
    if arguments.simulate:
        print("Running the simulation", file=sys.stderr)
        return quantized, FileOutputs()
    file = DeployedFile(arguments, quantized.report.target, arguments.directory)
    path = file.find_path(quantized)
    print(f"Running {path or 'a new export'} in {file.format.describe_runtime()}", file=sys.stderr)
    model = quantized.deployed(path)
    return model, match_file_outputs(quantized.parts, file.format, path) if path else FileOutputs()


def _select_labelled(arguments: Namespace, dataset: Dataset, float_result: Any) -> list[int] | None:
    """If there are labels, restrict `dataset.indices` to the labelled images and return their classes."""
    files, scores, has_labels = dataset.files, extract_scores(float_result), bool(arguments.labels or arguments.classes)
    images = files.by_kind["images"] if dataset.kind == "images" else []
    if has_labels and (not images or not files.path.is_dir()):
        raise DataError(f"With --labels or --classes, {files.path} must be a directory of images.")
    if has_labels and scores is None:
        raise DataError("--labels and --classes need a classifier, which returns a score for each class. Omit them.")
    has_subdirectories = files.path.is_dir() and any(image.parent != files.path for image in images)
    if scores is None or not (has_labels or has_subdirectories):
        return None
    class_count, classes = scores.shape[1], arguments.classes and labels.read_classes(arguments.classes)
    if arguments.labels:
        by_image = labels.read_labels(arguments.labels, files.path, images, classes)
    else:
        by_image = labels.label_by_subdirectory(files.path, images, class_count, classes)
    for image, label in by_image.items():
        if label >= class_count:
            raise DataError(f"{image} has the label {label}, and the model's classes are 0 to {class_count - 1}.")
    dataset.indices = select_evenly([i for i, x in enumerate(images) if x in by_image], arguments.samples)
    return [by_image[images[index]] for index in dataset.indices]

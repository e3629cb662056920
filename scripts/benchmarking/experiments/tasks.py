"""Score four pretrained models on their tasks, in the simulation."""

import itertools
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import skimage.data
import sklearn.datasets
import torch
import transformers
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert

from benchmarking import data
from benchmarking.measures import compute_top1, predict
from benchmarking.results import Row
from benchmarking.selection import get_input, select_models
from quantizer import quantize
from quantizer.validation.output_distances import match_detections

_SHORT_SIDE, _CALIBRATION_PHOTO_COUNT = 320, 16
_MIN_FLOAT_SCORE, _MIN_QUANTIZED_SCORE = 0.7, 0.5
_CALIBRATION_SENTENCE_COUNT, _TEST_SENTENCE_COUNT = 128, 400

_Score = tuple[str, str, str, bool]  # the calibration data, the measurement, the goal, and whether that is met


def _score_classifier(name: str, arguments: Namespace) -> _Score:
    model, images = data.load_model(name.removeprefix("timm/")), get_input(arguments, "images")
    quantized = quantize(model, data.load_calibration_batches(images))
    batches, labels = data.load_validation_batches(images)
    before, after = (compute_top1(predict(candidate, batches), labels) for candidate in (model, quantized))
    measured = f"top-1 {before:.1f} → {after:.1f} on {len(labels):,} images"
    return f"{data.CALIBRATION_IMAGE_COUNT} images", measured, "loses under 1 point", before - after < 1


def _decode_detections(output: Any, min_score: float) -> dict[str, Tensor]:
    scores, labels = output.logits[0].softmax(1)[:, :-1].max(1)
    detections = {"boxes": box_convert(output.pred_boxes[0], "cxcywh", "xyxy"), "scores": scores, "labels": labels}
    return {name: values[scores > min_score] for name, values in detections.items()}


def _score_detector(name: str, arguments: Namespace) -> _Score:
    paths, count = sorted((get_input(arguments, "images") / "calib").iterdir()), _CALIBRATION_PHOTO_COUNT
    photos = [Image.open(path).convert("RGB") for path in paths[: 3 * count]]
    # These have other sizes and aspect ratios than the calibration photos.
    photos += [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()]
    photos += sklearn.datasets.load_sample_images().images
    size = {"shortest_edge": _SHORT_SIDE, "longest_edge": _SHORT_SIDE * 3 // 2}
    processor = transformers.AutoImageProcessor.from_pretrained(name, size=size)
    batches = [processor(images=photo, return_tensors="pt") for photo in photos]
    model = transformers.AutoModelForObjectDetection.from_pretrained(name).eval()
    quantized, tests = quantize(model, batches[:count]), batches[count:]
    actual = (_decode_detections(quantized(**batch), _MIN_QUANTIZED_SCORE) for batch in tests)
    expected = (_decode_detections(model(**batch), _MIN_FLOAT_SCORE) for batch in tests)
    matches = torch.cat(list(map(match_detections, actual, expected)))
    fraction = matches.float().mean().item()
    measured = f"keeps {int(matches.sum())} of {len(matches)} detections ({fraction:.1%}) in {len(tests)} photos"
    return f"{count} photos", measured, "90% or more", fraction >= 0.9


def _score_sentiment(name: str, arguments: Namespace) -> _Score:
    count = _CALIBRATION_SENTENCE_COUNT
    sentences = data.sample_sentences(get_input(arguments, "sentences"), count + _TEST_SENTENCE_COUNT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenize = partial(tokenizer, padding=True, truncation=True, return_tensors="pt")
    calibration, tests = (
        [tokenize(list(batch)) for batch in itertools.batched(sorted(subset, key=len), data.BATCH_SIZE)]
        for subset in (sentences[:count], sentences[count:])
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    quantized = quantize(model, calibration)
    agreeing = sum(int((model(**x).logits.argmax(1) == quantized(**x).logits.argmax(1)).sum()) for x in tests)
    measured = f"agrees on {agreeing} of {_TEST_SENTENCE_COUNT} sentences ({agreeing / _TEST_SENTENCE_COUNT:.2%})"
    return f"{count} sentences", measured, "98% or more", agreeing >= 0.98 * _TEST_SENTENCE_COUNT


_SCORERS = {
    "timm/deit_tiny_patch16_224.fb_in1k": _score_classifier,
    "timm/resnet50.a1_in1k": _score_classifier,
    "facebook/detr-resnet-50": _score_detector,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": _score_sentiment,
}


def measure_tasks(arguments: Namespace) -> Iterator[Row]:
    for name in select_models(_SCORERS, arguments):
        calibration, measured, goal, is_met = _SCORERS[name](name, arguments)
        yield {"model": name, "calibration": calibration, "measured": measured, "goal": goal, "is_met": is_met}

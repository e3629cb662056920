"""Compare a model that predicts tokens with the float model: by its logits, or by the text that it generates."""

import difflib
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from quantizer.metrics.output_figures import BLOCK_ELEMENTS, compute_kl_divergences
from quantizer.report.rows import format_percent
from quantizer.report.text import align_table


class TokenComparison:
    """Sums over the tokens or audio frames of each batch, so that no logits outlive their batch."""

    def __init__(self) -> None:
        self._position_count = self._agreement_count = 0
        self._divergence_sum = 0.0
        self._loss_sums = defaultdict[int, float](
            float
        )  # the cross-entropy of the float (0) and of the quantized model (1)

    def add_batch(self, expected: Tensor, actual: Tensor, mask: Tensor | None, tokens: Tensor | None) -> None:
        """Compare logits of the shape [samples, positions, vocabulary] where `mask` is 1.

        `tokens` are a decoder's input. Each position then predicts the next token, and the last one is not scored.
        """
        if mask is None or mask.shape != expected.shape[:2]:  # an audio model's mask is not over its frames
            mask = torch.ones(expected.shape[:2])
        is_scored = mask.bool()
        if tokens is not None:
            is_scored = is_scored[:, :-1] & is_scored[:, 1:]
        for block in is_scored.nonzero().split(max(1, BLOCK_ELEMENTS // expected.shape[2])):
            samples, positions = block.unbind(1)
            rows = [logits[samples, positions].float() for logits in (expected, actual)]
            self._position_count += len(block)
            self._agreement_count += int((rows[0].argmax(1) == rows[1].argmax(1)).sum())
            self._divergence_sum += compute_kl_divergences(rows[1], rows[0], are_probabilities=False).sum().item()
            if tokens is not None:
                targets = tokens[samples, positions + 1].long()
                for index, logits in enumerate(rows):
                    self._loss_sums[index] += nn.functional.cross_entropy(logits, targets, reduction="sum").item()

    def format_lines(self) -> list[str]:
        if not (count := self._position_count):
            return []
        lines = [
            f"Same top token as float: {format_percent(self._agreement_count / count)}",
            f"KL divergence from float: {self._divergence_sum / count:.5f}",
        ]
        if not self._loss_sums:
            return lines
        before, after = (math.exp(total / count) for total in self._loss_sums.values())
        header = [f"{count:,} tokens", "float", "quantized", "change"]
        row = ["perplexity", f"{before:.3f}", f"{after:.3f}", f"{after / before - 1:+.2%}"]
        return [align_table([header, row], text_columns=1), *lines]


def compare_texts(texts: Sequence[tuple[str, str]]) -> list[str]:
    """Describe how many texts and words agree, given the float and the quantized model's text for each sample."""
    pairs = [(expected.split(), actual.split()) for expected, actual in texts]
    blocks = (block for pair in pairs for block in difflib.SequenceMatcher(None, *pair, False).get_matching_blocks())
    same_words, word_count = sum(block.size for block in blocks), sum(max(map(len, pair)) for pair in pairs)
    return [
        f"Same text as float: {sum(a == b for a, b in pairs):,} of {len(pairs):,} samples",
        f"Same words as float: {same_words:,} of {word_count:,}",
    ]

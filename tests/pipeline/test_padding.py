"""The error measure leaves out the tokens that `attention_mask` masks."""

import pytest
import torch
from torch import nn

from quantizer.metrics.padding import find_token_mask, replace_padding
from tests.helpers import quantize

pytestmark = pytest.mark.usefixtures("without_gradients")


class Encoder(nn.Module):
    """As in T5, one large value in the padding token's row makes the others round to zero."""

    def __init__(self):
        super().__init__()
        self.table, self.branch = nn.Embedding(64, 32), nn.Sequential(nn.Embedding(64, 8), nn.Linear(8, 31))
        self.table.weight.data[0, 0] = 1000

    def forward(self, input_ids, attention_mask):
        return self.table(input_ids)[..., 1:], self.branch(input_ids) * attention_mask[..., None]


def make_batch():
    mask = (torch.arange(8) < torch.randint(2, 9, (64, 1))).long()
    return {"input_ids": torch.randint(1, 64, (64, 8)) * mask, "attention_mask": mask}


def test_padded_tokens_cause_no_error_and_no_fallback():
    model, batch = Encoder().eval(), make_batch()
    quantized = quantize(model, [batch])
    assert quantized.report.error < 0.03 and "table" in [layer.name for layer in quantized.report.layers]
    result = quantized.verify([make_batch()], model=model)
    assert result.ok and result.error < 0.03
    unmasked = quantize(model, [batch | {"attention_mask": torch.ones(64, 8, dtype=torch.int64)}])
    assert "table" not in [layer.name for layer in unmasked.report.layers]


class SummingEncoder(Encoder):
    def forward(self, input_ids, attention_mask):
        return sum(super().forward(input_ids, attention_mask.new_ones(1, 1)))


def test_layers_are_not_fitted_to_padded_tokens():
    model, batch = SummingEncoder().eval(), make_batch()
    actual, expected = (x(**batch)[batch["attention_mask"].bool()] for x in (quantize(model, [batch]), model))
    assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("seed", range(5))
def test_each_sample_is_filled_evenly_with_its_unmasked_positions(seed):
    mask = torch.rand(16, 6, generator=torch.Generator().manual_seed(seed)) < 0.4
    positions = torch.arange(6)[None, :, None].expand(16, 6, 2)
    for row, actual in zip(mask, replace_padding(positions, mask), strict=True):
        counts, expected = actual[:, 0].bincount(minlength=6), row if row.any() else ~row
        assert torch.equal(counts > 0, expected) and counts[expected].max() - counts[expected].min() <= 1


def test_mask_follows_the_sampled_positions_of_a_wide_head():
    logits = torch.arange(16.0)[None, :, None].expand(1, 16, 2**17)
    assert replace_padding(logits, torch.arange(64)[None] < 32)[0, :, 0].tolist() == 2 * list(range(8))


def test_only_an_unambiguous_mask_is_used():
    batch = make_batch()
    tokens, mask = batch.values()
    assert torch.equal(find_token_mask(batch | {"input_ids": tokens[:, 5:]}), mask[:, 5:].bool())
    for changes in ({"attention_mask": mask.float()}, {"attention_mask": mask.bool()}, {"decoder_input_ids": tokens}):
        assert find_token_mask(batch | changes) is None
    for other in (torch.rand(64, 8), torch.rand(64, 7, 3)):
        assert replace_padding(other, mask.bool()) is other

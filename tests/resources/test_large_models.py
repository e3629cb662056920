"""The paths that keep a large model's memory low. The tests lower the sizes from which those apply."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from quantizer.core.qtensor import QuantizedTensor
from quantizer.core.quantized_storage import QuantizedStorage
from quantizer.finetune import chunked_fitting, weight_only
from quantizer.graph import build, compact_matrix, editable_graph, wide_heads
from quantizer.graph.capture import shared_weights
from quantizer.graph.compact_matrix import CompactMatrix, HalfStorage
from quantizer.graph.kernels import compute_linear
from quantizer.pipeline import job
from quantizer.resources import mapped_tensors
from quantizer.resources.tensor_cache import SpillFile
from quantizer.serialization import packing
from quantizer.util.digests import compute_digest
from tests.helpers import compute_fingerprint, measure_error, quantize, save_and_load

VOCABULARY_SIZE, WIDTH, LENGTH = 4096, 32, 64
TOKENS = torch.randint(VOCABULARY_SIZE, (24, LENGTH), generator=torch.Generator().manual_seed(0))


class LanguageModel(nn.Module):
    def __init__(self, head="tied", finish=lambda logits: logits):
        super().__init__()
        self.table, self.norm = nn.Embedding(VOCABULARY_SIZE, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 64), nn.Parameter(torch.randn(64, WIDTH) / 8)
        self.head, self.finish = nn.Linear(WIDTH, VOCABULARY_SIZE) if head == "untied" else None, finish

    def forward(self, tokens):
        x = self.table(tokens)
        x = self.norm(x + self.up(x).relu() @ self.down)
        return self.finish(self.head(x) if self.head else x @ self.table.weight.T)


class LogitLengths(TorchDispatchMode):
    """Records the number of positions in each batch of logits that an operation returns."""

    def __init__(self):
        super().__init__()
        self.lengths = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.shape[2:] == (VOCABULARY_SIZE,) and len(result) > 1:
            self.lengths |= set() if result.is_meta else {result.shape[1]}
        return result


@pytest.fixture
def compact_weights(monkeypatch):
    monkeypatch.setattr(editable_graph, "_MIN_COMPACT_TOTAL", 0)
    monkeypatch.setattr(editable_graph, "_MIN_COMPACT_ELEMENTS", 0)
    monkeypatch.setattr(compact_matrix, "_CPU_CHUNK_ELEMENTS", 2**15)


@pytest.fixture
def chunked_head(monkeypatch):
    monkeypatch.setattr(chunked_fitting, "_MAX_WHOLE_WEIGHTS", 2**16)
    monkeypatch.setattr(chunked_fitting, "_CHUNK_WEIGHTS", 1000 * WIDTH)
    monkeypatch.setattr(weight_only, "CHUNK_ELEMENTS", 1000 * WIDTH)


@pytest.fixture
def sampled_logits(monkeypatch):
    monkeypatch.setattr(wide_heads, "_MAX_SAMPLE_LOGITS", 0)


@pytest.fixture
def sharing(monkeypatch):
    monkeypatch.setattr(shared_weights, "_MIN_TOTAL_BYTES", 0)
    monkeypatch.setattr(shared_weights, "_MIN_WEIGHT_BYTES", 0)


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(["half", "transposed", "tensor", "rows", "blocks"]))
def test_compact_matrix_equals_its_float_values(row_count, column_count, kind):
    torch.manual_seed(0)
    if kind in ("half", "transposed"):
        data = torch.randn(row_count, column_count).bfloat16()
        matrix, expected = HalfStorage(data).to_matrix(), data.float()
        if kind == "transposed":
            matrix = torch.ops.aten.t.default(HalfStorage(data.T.contiguous()).to_matrix())
    else:
        shape = {"tensor": [1], "rows": [row_count], "blocks": [row_count, -(-column_count // 8)]}[kind]
        blocks = (1, 8, torch.randint(-8, 8, shape, dtype=torch.int8)) if kind == "blocks" else ()
        int_data = torch.randint(-8, 8, (row_count, column_count), dtype=torch.int8)
        weight = QuantizedTensor(int_data, torch.rand(shape), 4, *blocks)
        matrix, expected = QuantizedStorage(weight, torch.device("cpu")).to_matrix(), weight.dequantize()
    assert isinstance(matrix, CompactMatrix) and (matrix.shape, matrix.dtype) == (expected.shape, torch.float32)
    x, indices = torch.randn(2, 3, column_count, requires_grad=True), torch.randint(row_count, (2, 3))
    bias, gradient = torch.randn(row_count), torch.randn(2, 3, row_count)

    def compute_results(weight):
        y, rows = compute_linear(x, weight, bias), torch.ops.aten.embedding.default(weight, indices)
        others = weight[1::3], weight[:, 0], weight.T, weight * 2, torch.cat([weight, weight]), weight.data.numpy()
        return y, torch.autograd.grad(y, x, gradient), rows, others

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compact_matrix, "_CPU_CHUNK_ELEMENTS", 64)
        torch.testing.assert_close(compute_results(matrix), compute_results(expected), rtol=1e-4, atol=1e-4)
    with pytest.raises(IndexError):
        torch.ops.aten.embedding.default(matrix, torch.tensor([-1]))


@pytest.mark.usefixtures("compact_weights", "chunked_head", "sampled_logits", "sharing")
@pytest.mark.parametrize(("head", "options"), [("tied", {}), ("untied", {"weight_bits": 4, "block_size": 16})])
def test_no_float_copy_of_a_table_is_made(head, options, tmp_path, monkeypatch):
    model, logits, read_rows = LanguageModel(head).bfloat16().eval(), LogitLengths(), HalfStorage.read_rows
    row_counts, run_pipeline = [], job.run_pipeline

    def record_rows(storage, rows):
        result = read_rows(storage, rows)
        row_counts.append(len(result))
        return result

    def run_tracked(*arguments):
        with logits:
            return run_pipeline(*arguments)

    monkeypatch.setattr(HalfStorage, "read_rows", record_rows)
    monkeypatch.setattr(job, "run_pipeline", run_tracked)
    q = quantize(model, [TOKENS[:12]], **options)
    assert 0 < max(row_counts) <= VOCABULARY_SIZE / 4
    assert max(logits.lengths) == 16
    assert sum(weight.numel() for weight in q.parameters()) < 2 * VOCABULARY_SIZE  # biases
    assert q(TOKENS[:2]).shape == (2, LENGTH, VOCABULARY_SIZE)
    assert measure_error(q, model, TOKENS[12:]) < (0.1 if options else 0.02)
    save_and_load(q, model, tmp_path, TOKENS[:2])
    assert torch.equal(copy.deepcopy(q).to("cpu")(TOKENS[:2]), q(TOKENS[:2]))
    assert q.verify([TOKENS[:2]], q.export(tmp_path / "m.onnx")[0]).ok


@pytest.mark.parametrize("head", ["tied", "untied"])
def test_large_model_paths_keep_the_errors(head, request):
    model = LanguageModel(head, lambda logits: (logits / 30).tanh() * 30).eval()
    plain = quantize(model, [TOKENS[:16]])
    for name in ("compact_weights", "chunked_head", "sampled_logits"):
        request.getfixturevalue(name)
    reduced = quantize(model, [TOKENS[:16]])
    assert reduced.report.error == pytest.approx(plain.report.error, rel=0.25)
    assert reduced.report.layers[-1].weight_error == pytest.approx(plain.report.layers[-1].weight_error, rel=0.25)
    assert measure_error(reduced, model, TOKENS[16:]) < 1.15 * measure_error(plain, model, TOKENS[16:])


@pytest.mark.parametrize(
    ("finish", "is_sampled"),
    [
        (lambda x: (x / 2).log_softmax(-1), True),
        (lambda x: x.softmax(1), False),
        (lambda x: x[:, -1], False),
        (lambda x: x * torch.arange(x.shape[1])[:, None], False),
    ],
)
def test_head_is_sampled_only_if_positions_stay_independent(finish, is_sampled):
    network = build(LanguageModel(finish=lambda x: finish(x.abs() if not is_sampled else x)).eval(), TOKENS[:2, :4])
    assert bool(wide_heads.find_wide_heads(network)) == is_sampled


class WritingModel(nn.Module):
    """Writes to one weight when it enters eval mode, as LoRA layers do, and to another in `forward`."""

    def __init__(self):
        super().__init__()
        self.merged, self.clipped, self.plain = (nn.Linear(16, 16) for _ in range(3))
        self.gain = nn.Parameter(torch.ones(16))

    def train(self, mode=True):
        if self.training and not mode:
            self.merged.weight.data += 0.1
        return super().train(mode)

    def forward(self, x):
        self.clipped.weight.data[:8].clamp_(-0.1, 0.1)
        x = self.plain(self.clipped(self.merged(x)))
        return x * self.gain if x.sum().isfinite() else x


@pytest.mark.parametrize("in_parts", [False, True])
def test_shared_weights_are_isolated_from_the_users_model(in_parts, request):
    model = WritingModel() if in_parts else nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16))
    x, before, is_shared = torch.randn(32, 16), compute_digest(model.parameters()), []

    def calibrate(private):
        private(x)
        is_shared[:] = [
            a.data_ptr() == b.data_ptr() for a, b in zip(private.parameters(), model.parameters(), strict=True)
        ]

    expected = quantize(model, calibrate)
    assert not any(is_shared)
    request.getfixturevalue("sharing")
    q = quantize(model, calibrate)
    assert is_shared.count(False) == 2 * in_parts and compute_digest(model.parameters()) == before
    assert compute_fingerprint(q) == compute_fingerprint(expected)
    for weight in model.parameters():
        weight.data.zero_()
    assert torch.equal(q(x), expected(x))


def test_mapped_tensors_keep_their_values(tmp_path, monkeypatch):
    monkeypatch.setattr("quantizer.resources.tensor_cache.is_in_memory", lambda directory: False)
    tensors = [torch.randint(-128, 128, (257, 259), dtype=torch.int8), torch.randn(2**14 + 1)]
    expected = compute_digest(tensors)
    mapped_tensors.map_to_disk(tensors, SpillFile(tmp_path))
    assert not any(x.untyped_storage().resizable() for x in tensors) and not list(tmp_path.iterdir())
    mapped_tensors.load_into_memory(tensors)
    assert all(x.untyped_storage().resizable() for x in tensors) and compute_digest(tensors) == expected


@pytest.mark.usefixtures("compact_weights")
def test_earlier_round_waits_on_disk_and_can_win(monkeypatch):
    monkeypatch.setattr("quantizer.resources.tensor_cache.is_in_memory", lambda directory: False)
    model, x, is_mapped = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 4)).eval(), torch.randn(16, 256), []
    expected = quantize(model, [x], finetune=None)

    def repeat_once(plan, attempts):
        for (earlier,) in plan.history:
            is_mapped.append(earlier.network.layers["0"].weight.int_data in mapped_tensors._mapped_tensors)
        return None if plan.history else plan.retry(history=[[attempts[0].result]])

    monkeypatch.setattr("quantizer.pipeline.loop.add_fallbacks", repeat_once)
    q = quantize(model, [x], finetune=None)
    assert is_mapped == [True] and q.parts[""].layers["0"].weight.int_data not in mapped_tensors._mapped_tensors
    assert torch.equal(q(x), expected(x))


@pytest.mark.parametrize("bits", range(2, 8))
def test_packing_does_not_depend_on_its_chunks(bits, monkeypatch):
    values = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (7, 11), dtype=torch.int8)
    expected = packing.pack_weights(values, bits)
    monkeypatch.setattr(packing, "_CHUNK_COUNT", 16)
    assert torch.equal(packing.pack_weights(values, bits), expected)
    assert torch.equal(packing.unpack_weights(expected, bits, values.shape), values)

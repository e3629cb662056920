"""What only a real GPU can show. Skipped without one; `test_cuda_flows.py` also runs on an emulated one."""

import pytest
import torch

from quantizer import load
from quantizer.options import CHOICES
from quantizer.resources import tensor_cache
from quantizer.resources.host_memory import HostMemory
from quantizer.resources.tensor_cache import TensorCache
from tests.finetune import triton_cases
from tests.helpers import compute_fingerprint, measure_relative_error, quantize
from tests.nets import Branching, Residual, make_seeded
from tests.processes import read_output, start_python
from tests.resources import cuda_rank
from tests.samples import make_fixed_images

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((Residual, {"target": target}) for target in CHOICES["target"]),
        (Residual, {"finetune": "best", "weight_bits": 4}),
        (Residual, {"finetune": None, "ranges": "entropy"}),
        (Residual, {"max_size": "1MB"}),
        (Residual, {"max_error": 0.05}),
        (Branching, {}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_gpu_matches_cpu_and_saved_model_loads_on_both(tmp_path, model_type, options):
    data, x = make_fixed_images(64).split(8), make_fixed_images(64, seed=3)
    cpu_error = measure_relative_error(quantize(make_seeded(model_type), data, **options), make_seeded(model_type), x)
    quantized = quantize(make_seeded(model_type).cuda(), data, **options)
    assert measure_relative_error(quantized, make_seeded(model_type).cuda(), x.cuda()) < 1.5 * cpu_error
    quantized.save(tmp_path)
    assert torch.equal(load(tmp_path, make_seeded(model_type).cuda())(x.cuda()), quantized(x.cuda()))
    assert measure_relative_error(load(tmp_path, make_seeded(model_type)), make_seeded(model_type), x) < 1.5 * cpu_error


def test_cpu_model_with_cuda_device(tmp_path):
    first, resumed = (
        quantize(make_seeded(), [make_fixed_images()], device="cuda", checkpoint=tmp_path) for _ in range(2)
    )
    assert not first(make_fixed_images()).is_cuda
    assert compute_fingerprint(first) == compute_fingerprint(resumed)


def test_cache_orders_its_copies_with_the_computation(tmp_path, monkeypatch):
    """The host runs far ahead of the device here, so a missing wait would copy stale or reused memory."""
    monkeypatch.setattr(tensor_cache, "is_in_memory", lambda directory: False)
    device, size = torch.device("cuda"), 2**22
    cache, identity = TensorCache(0, tmp_path, HostMemory(device, 4 * size * 24)), torch.eye(2**11, device=device)

    def compute_slowly(x):
        for _ in range(20):
            x = x.view(-1, 2**11) @ identity
        return x

    cached = [cache.put(compute_slowly(torch.full((size,), float(index), device=device))) for index in range(32)]
    ends = [torch.stack(compute_slowly(handle.get()).aminmax()) for handle in cached]
    assert torch.stack(ends).tolist() == [[index, index] for index in range(32)]
    assert cache.host.used_bytes and cache.file.size


def test_two_ranks_agree_under_nccl(tmp_path):
    processes = [start_python("-m", cuda_rank.__name__, (tmp_path / "rendezvous").as_uri(), rank) for rank in range(2)]
    first, second = (read_output(process).splitlines()[-1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert first == second


@pytest.mark.parametrize("name", triton_cases.CASES)
def test_triton_kernel_equals_the_torch_path(name):
    assert triton_cases.measure_difference(name, "cuda") == 0

"""The Triton kernels, without a GPU: in the interpreter, and compiled for an H100."""

import json
import sys
from unittest import mock

import pytest
import torch

from quantizer.finetune.solvers import kernel_launch
from tests.finetune import triton_cases
from tests.finetune.triton_cases import CASES
from tests.processes import read_output, start_python


@pytest.fixture
def treat_cpu_as_gpu(monkeypatch):
    monkeypatch.setattr(kernel_launch, "can_use_triton", lambda tensor: True)
    monkeypatch.setattr(kernel_launch, "_failed_kernels", set())


def test_interpreted_kernels_equal_the_torch_paths(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # which Triton reads when it is imported
    assert json.loads(read_output(start_python("-m", triton_cases.__name__))) == dict.fromkeys(CASES, 0)


@pytest.mark.parametrize("name", ["rows", "blocks", "blocks with half scales"])
def test_kernel_compiles_for_sm_90(name, tmp_path, monkeypatch, treat_cpu_as_gpu):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with mock.patch.object(JITFunction, "run", autospec=True) as run:  # records the solver's own arguments
        CASES[name]("cpu")
    (kernel, *arguments), options = run.call_args_list[0]
    constants = {key: value for key, value in options.items() if key.isupper()}
    types = [*map(mangle_type, arguments), *["constexpr"] * len(constants)]
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": options["enable_fp_fusion"]})
    assert "sm_90" in compiled.asm["ptx"] and compiled.asm["cubin"]
    assert "div.rn.f32" in compiled.asm["ptx"] and "div.full" not in compiled.asm["ptx"]  # the latter is approximate
    assert "tf32" not in compiled.asm["ptx"]


@pytest.mark.parametrize("name", ["rows", "blocks"])
@pytest.mark.parametrize("failure", ["import", "compilation"])
def test_torch_path_runs_if_triton_fails(name, failure, monkeypatch, request):
    expected = CASES[name]("cpu")
    request.getfixturevalue("treat_cpu_as_gpu")
    if failure == "import":
        monkeypatch.delitem(sys.modules, "quantizer.finetune.solvers.triton_kernels", raising=False)
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        jit = pytest.importorskip("triton.runtime.jit")
        monkeypatch.setattr(jit.JITFunction, "run", mock.Mock(side_effect=RuntimeError("Failed to find C compiler")))
    with pytest.warns(UserWarning, match="Triton cannot run") as caught:
        actual = CASES[name]("cpu")
    assert len(caught) == 1
    assert all(map(torch.equal, actual, expected))

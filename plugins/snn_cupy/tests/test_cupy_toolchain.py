import sys

import cupy
import pytest
import torch

import pairwise
import snncore
from gpu_jobs import compile_matrix, gpu_jobs, recurrent_work
from snn_cupy import CupyBackend, compiler, diagnosis
from snn_cupy.recurrent import CudaRecurrentWriter
from snn_cupy.settings import Settings
from snn_cupy.writer import CudaWriter
from snncore.testing.oracle import assert_matches, fatigue, fatigue_params, uniform

JOBS = gpu_jobs()


@pytest.mark.parametrize("name", compile_matrix(JOBS))
def test_nvrtc_compiles_with_no_gpu(name):
    for architecture in (75, 90):  # sm_75 has no instruction that rounds to bfloat16.
        cubin = compiler.compile_cubin(
            CudaWriter(JOBS[name]).write().text, Settings(), architecture
        )
        assert cubin.startswith(b"\x7fELF")
        assert len(cubin) % 8 == 0


@pytest.mark.parametrize("architecture", pairwise.OTHER_ARCHITECTURES)
def test_compiles_for_each_architecture(architecture):
    for name in ("fitted forward", "every operation torch.float16 backward"):
        source = CudaWriter(JOBS[name]).write().text
        assert compiler.compile_cubin(source, Settings(), architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", [80, 90, *pairwise.OTHER_ARCHITECTURES[1:]])
def test_persistent_kernels_compile_with_no_gpu(architecture):
    for job, tiling in recurrent_work(architecture).values():
        source = CudaRecurrentWriter(job, tiling).write().text
        assert compiler.compile_cubin(source, Settings(), architecture).startswith(b"\x7fELF")


def test_lanes_follow_alignment():
    def lanes(neurons, dtype=torch.float32, offset=0):
        x = torch.empty(4 * neurons + offset, dtype=dtype, device="meta")[offset:].view(4, neurons)
        job, _ = snncore.testing.training_jobs(snncore.IF(), x, torch.device("cuda"))
        return CudaWriter(job).tiling.lanes

    wide = 1 << 20
    assert [lanes(wide), lanes(wide, torch.float16), lanes(wide, torch.float64)] == [4, 8, 2]
    assert [lanes(wide + 2), lanes(wide + 1), lanes(wide, offset=1)] == [2, 1, 1]


def test_settings_reach_the_compiler(monkeypatch):
    monkeypatch.setenv("SNN_CUPY_THREADS", "96")
    monkeypatch.setenv("SNN_CUPY_OPTIONS", "-lineinfo --no-such-option")
    backend = CupyBackend()
    source = backend.source(JOBS["LIF forward"])
    assert "__launch_bounds__(96)" in source
    with pytest.raises(RuntimeError, match="no-such-option"):
        compiler.compile_cubin(source, backend.settings, 90)


@pytest.mark.parametrize(
    ("name", "value"), [("SNN_CUPY_COMPILER", "gcc"), ("SNN_CUPY_THREADS", "33")]
)
def test_bad_setting(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .* but is '{value}'"):
        CupyBackend().problems("cuda")


def test_two_builds_of_cupy(monkeypatch):
    monkeypatch.setattr(diagnosis, "_is_installed", lambda name: name.endswith(("12x", "13x")))
    (problem,) = diagnosis.installation_problems(Settings())
    assert "pip uninstall cupy-cuda12x cupy-cuda13x" in problem


def test_no_cupy(monkeypatch):
    monkeypatch.delitem(sys.modules, "snn_cupy.compiler")
    monkeypatch.setitem(sys.modules, "cupy", None)
    (problem,) = diagnosis.installation_problems(Settings())
    assert "CuPy does not import" in problem
    assert "snncore[cupy-cuda" in problem


@pytest.mark.parametrize("name", ["nvrtc", "nvcc"])
def test_no_compiler(monkeypatch, name):
    def missing():
        raise OSError("libnvrtc.so: no such file")

    monkeypatch.setattr(compiler, "compiler_version", compiler.compiler_version.__wrapped__)
    monkeypatch.setattr(compiler.nvrtc, "getVersion", missing)
    monkeypatch.setattr(cupy.cuda, "get_nvcc_path", lambda: None)
    (problem,) = diagnosis.installation_problems(Settings(name))
    assert f"finds no {name.upper()}" in problem


@pytest.mark.gpu
def test_nvcc_with_options_and_threads(add_backend, device):
    backend = CupyBackend()
    backend.name, backend.settings = "cupy-nvcc", Settings("nvcc", ("-lineinfo",), 256)
    with snncore.use_backend(add_backend(backend)):
        x = uniform(19, 512, 1024, device=device, dtype=torch.bfloat16)
        assert_matches(fatigue, x, fatigue_params(1, device=device))

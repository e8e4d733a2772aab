"""The CUDA kernels with no GPU: compiled for sm_90, and run as plain Python, thread by thread."""

import dataclasses
import gc
import math
import subprocess
import sys
import types
import weakref
from importlib import metadata

import numpy as np
import pytest
import torch

import pairwise
import snncore
from gpu_jobs import compile_matrix, gpu_jobs
from snn_numba import gpu
from snn_numba.expressions import LIBM
from snn_numba.packing import packing_source
from snn_numba.writers import STORED_AS_BITS, CudaWriter
from snncore import testing
from snncore.codegen import tiling
from snncore.plugin import INPUTS, NOISE, OPERATIONS, Backend, Kernel, Pack, Unpack, python_function
from snncore.testing.oracle import assert_matches, fatigue, fatigue_params, uniform

JOBS = gpu_jobs()


@pytest.mark.parametrize("name", compile_matrix(JOBS))
def test_compiles_with_no_gpu(name):
    job = JOBS[name]
    ptx = gpu.compile_ptx(job, CudaWriter(job).write(), 90)
    assert ".target sm_90" in ptx
    assert gpu.assemble(ptx, 90).startswith(b"\x7fELF")
    if name == "large forward":
        assert "mul.rn.f32" in ptx  # ptxas may fuse a plain mul.f32.
        assert not any(word in ptx for word in ("fma.", "mul.f32", "add.f64", "mul.f64", ".local"))


def test_compiling_keeps_no_tensor_of_its_caller():
    def caller(job):
        tensor = torch.ones(3)
        gpu.compile_ptx(job, CudaWriter(job).write(), 90)
        return weakref.ref(tensor)

    gc.disable()
    try:
        assert caller(JOBS["large backward"])() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("word", [torch.int8, torch.int64], ids=str)
def test_packing_compiles_with_no_gpu(word):
    fields = (torch.device("cuda"), 77, word, 1)
    for task in (Pack(*fields, magnitude=-1, checked=True), Unpack(*fields)):
        assert gpu.assemble(gpu.compile_ptx(task, packing_source(task), 90), 90)[1:4] == b"ELF"


def to_bfloat16(value):
    return torch.tensor(value).bfloat16().view(torch.uint16).item()


NAMES = {name: getattr(np, name) for name in LIBM if name != "erf"} | {
    "erf": lambda a: type(a)(math.erf(a)),
    "divide": np.divide,
    "fast_divide": np.divide,
    "fast_exp": np.exp,
    "multiply": np.multiply,
    "select": lambda condition, a, b: a if condition else b,
    "invert": lambda a: 1 / np.float64(a),
    "rewritten": np.float64,
    **dict.fromkeys(("stack", "stack_of_bits"), lambda length: [None] * length),
    "uint16": np.uint16,
    "uint32": lambda value: int(value) & 0xFFFFFFFF,
    "int32": int,
    "bits_of": lambda value: int(value.view(np.uint32)),
    "exact_multiply_add": lambda a, b, c: np.float32(float(a) * float(b) + float(c)),
    "from_float16": lambda bits: np.float32(bits.view(np.float16)),
    "to_float16": lambda value: np.float16(value).view(np.uint16),
    "from_bfloat16": lambda bits: np.uint32(int(bits) << 16).view(np.float32),
    "to_bfloat16": to_bfloat16,
    "float32": np.float32,
    "inf": math.inf,
}


def memory(value):
    """Exactly the elements that a tensor spans, so that a stray access raises."""
    if isinstance(value, float):
        return value
    extent = 1 + sum(
        (n - 1) * stride for n, stride in zip(value.shape, value.stride(), strict=True)
    )
    flat = value.detach().as_strided((extent,), (1,))
    return (flat.view(torch.uint16) if flat.dtype in STORED_AS_BITS else flat).numpy()


class SimulatedBackend(Backend):
    name, api_version, devices = "numba-simulated", 1, ("cpu",)
    operations = OPERATIONS | {INPUTS, NOISE}

    def build(self, job):
        writer = CudaWriter(dataclasses.replace(job, device=torch.device("cuda")))
        source, cuda = writer.write(), types.SimpleNamespace(syncwarp=lambda: None)
        real = np.float64 if job.dtype == torch.float64 else np.float32
        with python_function(source, NAMES | {"real": real, "cuda": cuda}) as kernel:
            pass

        @np.errstate(all="ignore")
        def run(*arguments):
            arrays = [memory(value) for value in arguments]
            for thread in range(writer.tiling.blocks(job) * writer.tiling.threads):
                cuda.grid = lambda dimensions, thread=thread: thread
                kernel(*arrays, *source.sizes)

        return Kernel(run)


CASES = testing.cases(inputs=True, noise=True)


@pytest.mark.parametrize(("name", "case"), pairwise.matrix([SimulatedBackend.name], CASES))
def test_case(add_backend, name, case):
    add_backend(SimulatedBackend())
    case.run(name)


@pytest.mark.parametrize("steps", [5, 17, 25, 35])
def test_kernels_that_are_fitted_to_their_length(add_backend, monkeypatch, steps):
    monkeypatch.setattr(tiling, "_WORTH_FITTING", 0)
    x = uniform(steps, 6, device="cpu", dtype=torch.bfloat16)
    with snncore.use_backend(add_backend(SimulatedBackend())):
        assert_matches(fatigue, x, fatigue_params(6, device="cpu"))


@pytest.mark.parametrize("architecture", [75, *pairwise.OTHER_ARCHITECTURES])
def test_compiles_for_each_architecture(architecture):
    for name in ("fitted forward", "every operation torch.float16 backward"):
        ptx = gpu.compile_ptx(JOBS[name], CudaWriter(JOBS[name]).write(), architecture)
        assert ".maxntid 512" in (ptx := gpu.with_bound(ptx, 512))
        assert gpu.assemble(ptx, architecture).startswith(b"\x7fELF")


def test_cpu_still_works_where_numba_cuda_does_not_load():
    program = """
import sys, torch, snn_numba, snncore.cli
sys.modules["numba_cuda"] = None
snn_numba.gpu_problems = list  # With no GPU, it would not look for numba-cuda.
snncore.cli.main(["info"])
print(snncore.IF(backend="numba")(torch.ones(2, 3)).sum().item())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert f"numba (snn-numba {metadata.version('snn-numba')}): usable" in printed
    assert "runs on cuda: no, numba-cuda does not load (ModuleNotFoundError" in printed
    assert 'pip install "snncore[numba' in printed
    assert printed.endswith("6.0\n")

"""The conformance suite on the generated CUDA C, built for the CPU."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

import pairwise
import snncore
from snn_cupy.packing import packing_grid, packing_source
from snn_cupy.writer import CudaWriter
from snncore import testing
from snncore.codegen import tiling
from snncore.plugin import (
    INPUTS,
    NOISE,
    OPERATIONS,
    Backend,
    Kernel,
    Number,
    cached_kernel,
    raw_arguments,
)
from snncore.testing.oracle import assert_matches, fatigue, fatigue_params, uniform

HEADER = Path(__file__).with_name("host.h").read_text()
# A vector access that is not aligned stops the process, as it would stop a GPU.
CHECKS = "-fsanitize=alignment -fsanitize-undefined-trap-on-error"
COMPILER = f"c++ -fPIC -ffp-contract=off {CHECKS}"


@functools.cache
def precompiled_header(folder):
    """Parsing math.h would take two thirds of each compilation."""
    header = folder / "host.h"
    header.write_text(HEADER)
    subprocess.run(
        [*COMPILER.split(), "-x", "c++-header", header, "-o", f"{header}.gch"], check=True
    )
    return header


def compile_library(text, folder):
    command = [
        *COMPILER.split(),
        "-include",
        precompiled_header(folder),
        "-x",
        "c++",
        "-",
        "-shared",
        *("-nodefaultlibs", "-lm", "-lgcc"),  # The C++ library is slow to link.
    ]
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run([*command, "-o", file.name], input=text, text=True, check=True)
        return Path(file.name).read_bytes()


class HostBackend(Backend):
    name, api_version, devices = "cupy-on-the-host", 1, ("cpu",)

    operations = OPERATIONS | {INPUTS, NOISE, "pack", "unpack"}

    def __init__(self, folder):
        self.folder = folder

    def load(self, library):
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            file.write(library)
        return ctypes.CDLL(file.name).launch

    def launcher(self, work, source, name, kinds, blocks, threads, sizes):
        kinds = [*kinds, *["long"] * len(sizes)]
        names = [f"a{index}" for index in range(len(kinds))]
        declared = ", ".join(map(" ".join, zip(kinds, names, strict=True)))
        text = f"""{source}
        extern "C" void launch(long blocks, {declared}) {{
            for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
                for (threadIdx.x = 0; threadIdx.x < {threads}; ++threadIdx.x)
                    {name}({", ".join(names)});
        }}"""
        build = functools.partial(compile_library, text, self.folder)
        launch = cached_kernel(work, text, (COMPILER, HEADER), build, self.load)
        launch.argtypes = [
            ctypes.c_double if k == "double" else ctypes.c_long for k in ["", *kinds]
        ]
        return lambda *arguments: launch(blocks, *raw_arguments(arguments), *sizes)

    def build(self, job):
        writer = CudaWriter(job)
        source, tiling = writer.write(), writer.tiling
        kinds = ["double" if isinstance(a, Number) else "Address" for a in job.arguments]
        grid = (tiling.blocks(job), tiling.threads, source.sizes)
        run = self.launcher(job, source.text, source.name, kinds, *grid)
        return Kernel(run, sum_width=tiling.lanes)

    def build_task(self, task):
        blocks, threads, tensors, _, sizes = packing_grid(task)
        source, kinds = packing_source(task), ["Address"] * tensors
        return self.launcher(task, source, task.operation, kinds, blocks, threads, sizes)


CASES = testing.cases(inputs=True, noise=True)
CASES += [case for case in testing.cases(tasks=True) if case.name.startswith("packing")]


@pytest.mark.parametrize(("name", "case"), pairwise.matrix([HostBackend.name], CASES))
def test_case(add_backend, monkeypatch, tmp_path_factory, name, case):
    monkeypatch.setattr(tiling, "_ENOUGH_THREADS", 1)  # So that small layers get vectors too.
    add_backend(HostBackend(tmp_path_factory.getbasetemp()))
    case.run(name)


@pytest.mark.parametrize("steps", [5, 17, 25, 35])
def test_kernels_that_are_fitted_to_their_length(add_backend, monkeypatch, tmp_path_factory, steps):
    monkeypatch.setattr(tiling, "_WORTH_FITTING", 0)
    monkeypatch.setattr(tiling, "_ENOUGH_THREADS", 1)
    x = uniform(steps, 6, device="cpu", dtype=torch.bfloat16)
    with snncore.use_backend(add_backend(HostBackend(tmp_path_factory.getbasetemp()))):
        assert_matches(fatigue, x, fatigue_params(6, device="cpu"))

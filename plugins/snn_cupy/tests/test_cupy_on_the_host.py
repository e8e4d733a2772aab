"""The conformance suite on the generated CUDA C, built for the CPU."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import pytest

from snn_cupy.writer import CudaWriter
from snncore import testing
from snncore.codegen import tiling
from snncore.plugin import Backend, Kernel, Number, cached_kernel, raw_arguments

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
    ]
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run([*command, "-o", file.name], input=text, text=True, check=True)
        return Path(file.name).read_bytes()


class HostBackend(Backend):
    name, api_version, devices = "cupy-on-the-host", 1, ("cpu",)

    def __init__(self, folder):
        self.folder = folder

    def load(self, library):
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            file.write(library)
        return ctypes.CDLL(file.name).launch

    def build(self, job):
        writer = CudaWriter(job)
        source = writer.write()
        kinds = ["double" if isinstance(a, Number) else "Address" for a in job.arguments]
        kinds += ["long"] * len(source.sizes)
        declared = ", ".join(map(" ".join, zip(kinds, source.parameters, strict=True)))
        text = f"""{source.text}
        extern "C" void launch(long blocks, {declared}) {{
            for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
                for (threadIdx.x = 0; threadIdx.x < {writer.tiling.threads}; ++threadIdx.x)
                    {source.name}({", ".join(source.parameters)});
        }}"""
        build = functools.partial(compile_library, text, self.folder)
        launch = cached_kernel(job, text, (COMPILER, HEADER), build, self.load)
        launch.argtypes = [
            ctypes.c_double if k == "double" else ctypes.c_long for k in ["", *kinds]
        ]
        blocks = writer.tiling.blocks(job)
        return Kernel(
            lambda *arguments: launch(blocks, *raw_arguments(arguments), *source.sizes),
            sum_width=writer.tiling.lanes,
        )


@pytest.mark.parametrize("case", testing.cases(), ids=lambda case: case.name)
def test_case(add_backend, monkeypatch, tmp_path_factory, case):
    monkeypatch.setattr(tiling, "_ENOUGH_THREADS", 1)  # So that small layers get vectors too.
    case.run(add_backend(HostBackend(tmp_path_factory.getbasetemp())))

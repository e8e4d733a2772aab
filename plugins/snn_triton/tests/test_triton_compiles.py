"""The conformance suite runs these kernels under the interpreter. Here they are compiled."""

import json
import os
import re
import subprocess
import sys

import pytest

PROGRAM = """
import json, sys
from gpu_jobs import compile_matrix, gpu_jobs, network_work, precision_jobs, recurrent_work
from snn_triton import TritonBackend, tasks
from snn_triton.compiler import compile_for_threads, compile_job, compile_written
from snn_triton.recurrent import TritonRecurrentWriter
from snncore.plugin import Task
from snn_triton.writer import TritonWriter

architecture, kernels = int(sys.argv[1]), {}
work = gpu_jobs()
if sys.argv[2] == "some":
    quick = [row.values[0] for row in compile_matrix(work) if not row.marks]
    work = {name: work[name] for name in quick if architecture == 90 or name.startswith("large")}
work |= precision_jobs(float8=architecture >= 89)
for name, job in (work | (network_work(TritonBackend()) if architecture == 90 else {})).items():
    if isinstance(job, Task):
        def prepare(launch):
            given = (launch.signature, launch.constants, launch.grid.threads, architecture)
            kernels.setdefault(name, compile_written(launch.kernel, *given).ptx)
        tasks.build(job, prepare)
        continue
    writer = TritonWriter(job)
    stages = compile_job(writer.write(), writer.signature(), writer.tiling.threads, architecture)
    assert stages.cubin.startswith(b"\\x7fELF")
    kernels[name] = stages.ptx
for name, (job, tiling) in recurrent_work(architecture).items():
    writer = TritonRecurrentWriter(job, tiling)
    given = (writer.write(), writer.signature(), tiling.threads, architecture)
    kernels[name] = compile_for_threads(*given).ptx
    assert ".minnctapersm 1" in kernels[name]
json.dump(kernels, sys.stdout)
"""


@pytest.mark.parametrize("architecture", [80, 89, 90])
@pytest.mark.parametrize("layers", ["some", pytest.param("all", marks=pytest.mark.long)])
def test_compiles_with_no_gpu(architecture, layers, tmp_path):
    # A process of its own, since Triton cannot compile once its interpreter is on.
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment |= dict.fromkeys(("TRITON_CACHE_DIR", "SNN_CACHE_DIR"), str(tmp_path))
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", PROGRAM, str(architecture), layers]
    kernels = json.loads(subprocess.check_output(command, env=environment))
    for name, ptx in kernels.items():
        assert f".target sm_{architecture}" in ptx, name
    narrowed = re.findall(r"cvt.rn.f32.f64\s+\S+, (\S+);", kernels["from float64 forward"])
    assert {*narrowed} == {"copy"}  # See `to_single`.
    forward = kernels["large forward"]
    assert "ld.global.v4" in forward
    assert "st.global.v4" in forward
    assert "div.rn.f32" in forward
    assert "fma." not in forward
    if architecture == 90:
        for task in ("moments", "max_pool", "max_unpool"):  # The first of each is channels-last.
            assert "ld.global.v4" in next(kernels[k] for k in kernels if k.startswith(task)), task
        (of_bits,) = (kernels[name] for name in kernels if name.startswith("max_pool_bits"))
        assert "st.global.v4" in of_bits
        for ptx in (kernels[name] for name in kernels if name.startswith("matmul")):
            assert "mma" in ptx
            assert not re.search(r"(ld|st)\.global\.[bu]16", ptx), "it moves one value at a time"
    if architecture >= 89:  # Through float16, it would round twice.
        assert "cvt.rn.satfinite.e4m3x2.f32" in kernels["e4m3 forward"]
        assert "cvt.rn.satfinite.e5m2x2.f32" in kernels["e5m2 forward"]

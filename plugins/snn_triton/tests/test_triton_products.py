"""Compiles the float32 products for real GPUs, in a process without the interpreter."""

import json
import os
import subprocess
import sys

import pytest

COMPILING = """
import json, re, sys, torch
from snn_triton import compiler, products
from snncore.backends.product_launch import strided
from snncore.plugin import SpikeProduct

def prepare(launch):
    given = (launch.signature, launch.constants, launch.grid.threads, int(sys.argv[1]))
    stages = compiler.compile_written(launch.kernel, *given)
    if stages.name == "product":
        print(json.dumps([stages.shared_bytes, stages.ptx]))

x, w, y = (torch.empty(shape, device="meta") for shape in ((8192, 384), (512, 384), (8192, 512)))
with_spikes = [(x, w.T, y, True), (x.T, y, w.T, True)]
for a, b, c, is_exact in (*with_spikes, (y, w, x, False), (y.T, x, w, False)):
    layouts = map(strided, (a, b, c))
    task = SpikeProduct(x.device, x.dtype, c.shape, a.shape[1], *layouts, (is_exact, False), False)
    products.build(task, prepare)
"""


@pytest.mark.long
@pytest.mark.parametrize(("architecture", "kilobytes"), [(80, 163), (90, 227)])
def test_the_tiles_fit_and_use_the_tensor_cores(architecture, kilobytes):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-c", COMPILING, str(architecture)]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert len(lines) == 4
    for shared_bytes, ptx in map(json.loads, lines):
        assert shared_bytes <= kilobytes << 10
        assert ".f32.bf16.bf16" in ptx
        # A step must wait for the tensor cores before the next overwrites their registers.
        after_last_product = ptx.rpartition("wgmma.mma_async")[2].partition(" bra")[0]
        assert architecture < 90 or "wgmma.wait_group.sync.aligned 0" in after_last_product

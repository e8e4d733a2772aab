"""A spread of jobs for the plugins to compile with no GPU."""

import torch
from torch import nn

import snncore
from snncore.cli.layers import BUILT_INS
from snncore.plugin import OPERATIONS
from snncore.testing import training_jobs
from snncore.testing.oracle import DTYPES


def every_operation(x, v, *, p):
    smooth = x.exp().log().sqrt().tanh().sigmoid().erf().sin().cos() ** p / nn.functional.softplus(
        v
    )
    flag = (x < v) & (x <= p) | ~(x == v) & (x != p)
    return torch.maximum(-smooth, x.abs()).minimum(v.floor()) + flag * 0.1, v - x.round()


def layers():
    yield from ((name, cls(), (3, 33), torch.float32) for name, cls in BUILT_INS.items())
    yield "large", snncore.LIF(), (4, 1 << 20), torch.float32
    yield "past 32 bits", snncore.LIF(stateful=True), (3, 1 << 30), torch.float16
    per_channel = snncore.LIF(nn.Parameter(torch.full((3, 1), 2.0)), batch_first=True)
    yield "looped", per_channel, (2, 35, 3, 5), torch.float32
    yield "looped halves", snncore.Izhikevich(), (35, 1 << 18), torch.bfloat16
    for dtype in DTYPES:
        layer = snncore.Neuron(every_operation, {"p": nn.Parameter(torch.ones(1))})
        yield f"every operation {dtype}", layer, (2, 33), dtype


def jobs_of(layers):
    jobs = {}
    for name, layer, shape, dtype in layers:
        x = torch.empty(shape, dtype=dtype, device="meta")
        passes = training_jobs(layer, x, torch.device("cuda", 0))
        jobs |= dict(zip((f"{name} forward", f"{name} backward"), passes, strict=True))
    return jobs


def gpu_jobs():
    jobs = jobs_of(layers())
    assert {line.op for job in jobs.values() for line in job.plan.step} >= OPERATIONS
    return jobs


def precision_jobs(float8):
    half, e4m3, e5m2 = torch.float16, torch.float8_e4m3fn, torch.float8_e5m2
    chosen = {
        "halves": (snncore.Precision(torch.bfloat16, half, half, torch.bool), torch.float32),
        "from float64": (snncore.Precision(half, torch.float32, half, torch.uint8), torch.float64),
    }
    if float8:
        chosen["e4m3"] = snncore.Precision(e4m3, e4m3, e4m3), torch.float32
        chosen["e5m2"] = snncore.Precision(e5m2, e5m2, e5m2), torch.bfloat16
    return jobs_of(
        (name, snncore.LIF(precision=precision), (2, 1 << 20), dtype)
        for name, (precision, dtype) in chosen.items()
    )

"""Tensors that a kernel reads in place through several strides, and gradients that it folds."""

import pytest
import torch
from built_jobs import note_jobs

import snncore
from snncore.backends.contract import STRIDES
from snncore.backends.layout import Layout
from snncore.backends.reference import ReferenceBackend
from snncore.backends.selection import Preference
from snncore.backends.task_launch import task_kernel
from snncore.backends.tasks import ColumnSums
from snncore.codegen import tiling
from snncore.runtime import launch_spec
from snncore.testing.inputs import gated, gated_params
from snncore.testing.layouts import DENSE
from snncore.testing.oracle import assert_matches, fatigue, fatigue_params, loop, uniform

SHAPE = (3, 2, 8, 3, 5)


@pytest.fixture
def jobs(monkeypatch):
    return note_jobs(monkeypatch)


@pytest.fixture
def x(device):
    return DENSE["channels last"](uniform(*SHAPE, device=device, dtype=torch.float64))


def test_gates_and_the_gradient_of_a_sum_are_not_copied(x, device, monkeypatch):
    for name in ("copy_series", "copy_broadcast"):
        monkeypatch.setattr(Layout, name, lambda *_, **__: pytest.fail("it made a copy"))
    leak = uniform(3, 2, 8, 1, 1, high=1, device=device, dtype=x.dtype)
    gate = uniform(3, 1, 8, 3, 1, device=device, dtype=x.dtype)
    params = gated_params(2, 8, 1, 1, device=device, dtype=x.dtype)
    inputs = (torch.cat([x, x], 2)[:, :, 4:12], leak, gate)
    found = []
    for run in (snncore.scan, loop):
        with snncore.use_backend("triton"):
            counts = run(gated, inputs, params).spikes.sum((3, 4))
        found.append(
            (counts, torch.autograd.grad(counts.square().sum(), (x, leak, gate, params["gain"])))
        )
    assert counts.std() > 0
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("is_listed", [False, True])
def test_only_a_backend_that_lists_strides_gets_axes(is_listed, x, device, add_backend, jobs):
    class Planned(ReferenceBackend):
        name = f"planned_{is_listed}".lower()
        operations = ReferenceBackend.operations - (set() if is_listed else {STRIDES})

    leak = uniform(3, 2, 8, 1, 1, high=1, device=device, dtype=x.dtype)
    with snncore.use_backend(add_backend(Planned())):
        assert_matches(gated, (x, leak, leak > 0.3), gated_params(device=device, dtype=x.dtype))
    assert any(getattr(read, "axes", ()) for job in jobs for read in job.reads) == is_listed


def test_parameters_of_several_shapes_are_folded(x, device, monkeypatch, jobs):
    monkeypatch.setattr(launch_spec, "_MIN_PERIOD", 50)
    like = {"device": device, "dtype": x.dtype}
    params = fatigue_params(8, 1, 1, **like)
    params["decay"] = uniform(1, 1, 5, high=1, **like)
    params["cost"] = uniform(2, 8, 1, 1, high=1, **like)
    with snncore.use_backend("triton"):
        assert_matches(fatigue, x, params)
    assert {job.period for job in jobs if job.plan.backward} == {80}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_lanes_that_share_an_element(dtype, device, monkeypatch, jobs):
    monkeypatch.setattr(tiling, "_ENOUGH_THREADS", 1)
    x, leak = (uniform(3, 5, size, high=1, device=device, dtype=dtype) for size in (8, 1))
    with snncore.use_backend("triton"):
        assert_matches(gated, (2 * x, leak, leak > 0.2), gated_params(device=device, dtype=dtype))
    assert all(tiling.tile_for_gpu(job).lanes > 1 for job in jobs)


def test_the_period_fits_what_the_device_runs_at_once(x, device, monkeypatch, add_backend, jobs):
    class Small(ReferenceBackend):
        name = "small"

        def build(self, job):
            return super().build(job)._replace(at_once=110)

    monkeypatch.setattr(launch_spec, "_MIN_PERIOD", 50)
    with snncore.use_backend(add_backend(Small())):
        assert_matches(fatigue, x, fatigue_params(8, 1, 1, device=device, dtype=x.dtype))
    assert jobs[-1].period == 80


def test_tritons_sums_of_columns(device):
    terms = torch.randint(-9, 9, (2, 2100 * 6 + 4), device=device).float()
    totals, task = terms.new_empty(2, 6), ColumnSums(device, terms.dtype, 2, len(terms[0]), 2100, 6)
    task_kernel(task, Preference.resolve("triton"))(terms, totals)
    assert torch.equal(totals, terms[:, :-4].unflatten(1, (-1, 6)).sum(1))

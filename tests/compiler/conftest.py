import contextlib

import pytest
import torch

from compiled_models import pair
from snncore import _torch
from snncore.compiler.cuda_graphs import cuda, recording
from snncore.compiler.cuda_graphs.copies import empty_like, span
from snncore.compiler.cuda_graphs.draws import drawing_from
from snncore.compiler.passes.regions import inductor, members, outlining
from snncore.compiler.passes.stretches import grouping
from snncore.ops import layouts, patches


@pytest.fixture(autouse=True)
def _fresh_compiler(quick_kernels):
    """The tests' models share their code, and Dynamo limits the graphs of one function."""
    torch.compiler.reset()


@pytest.fixture
def narrow_stems(monkeypatch):
    """The tests' first layers have too few channels to be convolved as patches."""
    monkeypatch.setattr(patches, "FEWEST_OUTPUTS", 1)


@pytest.fixture
def channels_last(monkeypatch, narrow_stems):
    monkeypatch.setattr(layouts, "channels_last_pays", lambda x: True)


@pytest.fixture
def regions(monkeypatch, device, request):
    """Gives small tensors regions too. A CPU runs their traces, since Inductor would be slow."""
    monkeypatch.setattr(members, "MIN_SAVING", 1)
    monkeypatch.setattr(outlining, "_known", {})

    def fail(fallback, failures):
        raise AssertionError(failures)

    monkeypatch.setattr(inductor, "warn_of_fallback", fail)
    if device.type == "cpu":
        monkeypatch.setattr(inductor, "is_available", lambda device: True)
        if "real_inductor" not in request.fixturenames:
            monkeypatch.setattr(_torch, "compile_with_inductor", lambda traced, *_: traced)


@pytest.fixture
def real_inductor(regions):
    """A CPU then compiles its regions too."""


def zeros_like(tensor):
    span(zeros := empty_like(tensor)).zero_()
    if tensor.dim() == 0:  # It may be a padded sequence's number of steps.
        zeros.copy_(tensor.detach())
    return zeros


def dropout_on_a_cpu(x, kept, generator):
    mask = torch.empty_like(x, dtype=torch.uint8).bernoulli_(kept, generator=generator)
    return x * mask / kept, mask


def record_on_a_cpu(work, device, pool, models):
    """A stand-in for CUDA, which tests all but CUDA's own part.

    It replays by running `work` again, and copying its results into those of the first run.
    """

    def flat(results):
        return [result for result in results if result is not None]

    def replay_on_a_cpu():
        generator = torch.Generator().set_state(state := torch.get_rng_state())
        with (
            torch.set_grad_enabled(grad_mode),
            torch.autocast("cpu", *autocast),
            drawing_from(generator),
        ):
            results = work()
        assert torch.equal(torch.get_rng_state(), state), "a draw has missed the graph's generator"
        torch.set_rng_state(generator.get_state())
        for kept, result in zip(flat(first), flat(results), strict=True):
            span(kept.data).copy_(span(result.data))
        return state

    grad_mode = torch.is_grad_enabled()
    autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
    tensors = [tensor for model in models for tensor in (*model.buffers(), *model.parameters())]
    before = [tensor.detach().clone() for tensor in tensors]
    with torch.random.fork_rng([]):
        first = work()
    for tensor, value in zip(tensors, before, strict=True):  # Recording runs nothing.
        tensor.data.copy_(value)
    for result in flat(first):
        result.data.fill_(torch.nan if result.is_floating_point() else 85)
    return first, replay_on_a_cpu


class Replays:
    """Counts the replays of the models that `pair` makes."""

    def __init__(self, device):
        self.device, self.models, self.count = device, [], 0

    def pair(self, model, *dtype, **options):
        models = pair(model, self.device, *dtype, **options)
        self.models.append(models[0])
        return models

    def counting(self, record):
        def counted(*arguments):
            def run():
                self.count += 1
                return replay_it()

            results, replay_it = record(*arguments)
            return results, run

        return counted


@pytest.fixture
def replays(device, monkeypatch):
    found, record = Replays(device), cuda.record
    if device.type == "cpu":
        stand_ins = {
            "can_record": lambda device: True,
            "is_recording": lambda: False,
            "stream": lambda device: None,
            "new_pool": object,
            "isolated": contextlib.nullcontext,
            "reserved_bytes": lambda device: 0,
            "free_bytes": lambda device: 0,
            "unallocated_bytes": lambda device: cuda.free_bytes(device),
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(cuda, name, stand_in)

        monkeypatch.setattr(_torch, "fused_dropout", dropout_on_a_cpu)
        # The stand-in runs what it records, and a label must then be a valid index.
        monkeypatch.setattr(recording, "empty_like", zeros_like)

        def record(*arguments):
            return record_on_a_cpu(*arguments, found.models)

    monkeypatch.setattr(cuda, "record", found.counting(record))
    monkeypatch.setattr(recording, "_pools", type(recording._pools)())
    return found


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def short_stretches(monkeypatch):
    """Makes the tests' few steps count as a long sequence."""
    monkeypatch.setattr(grouping, "FEWEST_STEPS", 5)
    monkeypatch.setattr(grouping, "_stretch_length", lambda steps: 2)

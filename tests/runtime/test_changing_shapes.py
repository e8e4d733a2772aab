"""A new shape needs new launches to copy parameters and sum gradients, since those fix sizes."""

import copy
import ctypes
import math

import pytest
import torch
from torch import nn

import snncore
from snncore import _torch
from snncore.backends import small_tensors
from snncore.runtime.call_cache import CallCache
from snncore.testing.oracle import uniform

pytestmark = pytest.mark.usefixtures("quick_kernels")


def write_copies_on_the_host(script, names, like):
    """Like the GPU's launch, each copy has its example's shape and size, whatever it is given."""

    def copier(shape, dtype):
        def run(tensor):
            new = torch.empty(shape, dtype=dtype)
            assert new.nbytes <= tensor.nbytes
            ctypes.memmove(new.data_ptr(), tensor.data_ptr(), new.nbytes)
            return new

        return run

    pairs = zip(names, like, strict=True)
    return [script.assign(script.call(copier(t.shape, t.dtype), name)) for name, t in pairs]


def write_sums_on_the_host(script, name, device, terms, pitch, shape):
    def run(rows):
        return rows.as_strided((math.prod(shape), terms), (pitch, 1)).sum(1).view(shape)

    return script.assign(script.call(run, name))


@pytest.fixture
def written(device, monkeypatch):
    """The names of the launches that are written. With no GPU, the host stands in for them."""
    monkeypatch.setattr(CallCache, "of", lambda *_: CallCache())
    if device.type == "cpu":
        monkeypatch.setattr(_torch, "current_cuda_device", lambda: None)
        monkeypatch.setattr(small_tensors, "can_copy", lambda tensors: True)
        monkeypatch.setattr(small_tensors, "can_sum", lambda *_: True)
        monkeypatch.setattr(small_tensors, "write_copies", write_copies_on_the_host)
        monkeypatch.setattr(small_tensors, "write_sums", write_sums_on_the_host)
    names = []
    for name in ("write_copies", "write_sums"):

        def noting(*arguments, name=name, write=getattr(small_tensors, name)):  # noqa: B008
            names.append(name)
            return write(*arguments)

        monkeypatch.setattr(small_tensors, name, noting)
    return names


def step(x, v, *, decay, gain):
    v = decay * v + gain * x
    return v.tanh(), v


def train(layer, x):
    output, parameters = layer(x), [*layer.parameters()]
    gradients = torch.autograd.grad(output.square().sum(), [x, *parameters])
    return output, gradients


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_parameter_changes_its_shape_between_calls(device, written, is_recurrent):
    neuron = snncore.Neuron(
        step, {name: nn.Parameter(torch.ones(())) for name in ("decay", "gain")}
    )
    layer = (snncore.Recurrent(neuron, 5) if is_recurrent else neuron).to(device)
    shapes = [(), (5,), (1,), (3, 1), (1, 1), (3, 5), ()]
    for batch, decay, gain in zip([3] * 6 + [70], shapes, shapes[::-1], strict=True):
        # Through `.data`, so that the layer sees no assignment.
        neuron.decay.data, neuron.gain.data = (torch.rand(s, device=device) for s in (decay, gain))
        plain, x = copy.deepcopy(layer), uniform(4, batch, 5, device=device)
        plain.backend = "reference"
        torch.testing.assert_close(train(layer, x), train(plain, x))
    assert written.count("write_copies") == len(shapes)
    assert written.count("write_sums") == (0 if is_recurrent else 6)

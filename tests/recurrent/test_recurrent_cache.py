"""A recurrent call is bound once, and must still notice every change."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from torch import nn

import snncore
from snncore.backends.reference import ReferenceBackend
from snncore.frontend import binding
from snncore.plugin import Kernel, RecurrentJob
from snncore.runtime import dispatch, feedback_paths
from snncore.testing.oracle import uniform
from snncore.testing.recurrence import on_grid

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
SIZE = 6


fire = snncore.surrogate.ATan()


def two_inputs(x, other, v, *, decay, threshold):
    h = decay * v + x - 0.5 * other
    s = fire(h - threshold)
    return s, h * (1 - s)


def make(device, **options):
    params = {"decay": nn.Parameter(torch.full((SIZE,), 0.5)), "threshold": 1.0}
    layer = snncore.Recurrent(snncore.Neuron(two_inputs, params, inputs=2, **options), SIZE)
    layer.weight = nn.Parameter(4 * on_grid(SIZE, SIZE))
    return layer.to(device)


def train(layer, x, state=None, record=(), lengths=None, context=contextlib.nullcontext):
    with context():
        result = layer.scan((x, x.detach() / 2), state, record, lengths=lengths)
    outputs = [result.spikes, *result.state.values(), *result.traces.values()]
    if not result.spikes.requires_grad:
        return outputs
    leaves = [each for each in (x, *layer.parameters()) if each.requires_grad]
    gradients = torch.autograd.grad(sum(each.sum() for each in outputs), leaves)
    layer.detach()
    return [*outputs, *gradients]


def assign(path, value):
    def change(layer, x):
        owner, _, name = path.rpartition(".")
        target = getattr(layer, owner) if owner else layer
        setattr(target, name, value(layer) if callable(value) else value)
        return {}

    return change


# Each changes the layer, or returns other arguments for `train`.
CHANGES = {
    "into": assign("into", "other"),
    "self_connections": assign("self_connections", False),
    "batch_first": assign("batch_first", True),
    "stateful": assign("stateful", True),
    "a number": assign("neuron.threshold", 0.5),
    "a parameter's shape": assign("neuron.decay", lambda m: nn.Parameter(m.neuron.decay[:1] / 2)),
    "another weight": assign("weight", lambda m: nn.Parameter(-m.weight)),
    "the weight's layout": assign("weight", lambda m: nn.Parameter(m.weight.t())),
    "the weight's dtype": assign("weight", lambda m: nn.Parameter(m.weight.half())),
    "a frozen weight": assign("weight.requires_grad", False),
    "the weight in place": lambda layer, x: layer.weight.data.neg_() is None or {},
    "steps": lambda layer, x: {"x": x[:3]},
    "the input's layout": lambda layer, x: {"x": x.mT.contiguous().mT},
    "no gradient for x": lambda layer, x: {"x": x.detach()},
    "no_grad": lambda layer, x: {"context": torch.no_grad},
    "packed_spikes": lambda layer, x: {"context": snncore.packed_spikes},
    "lengths": lambda layer, x: {"lengths": torch.tensor([5, 0, 2, 4, 1])},
    "record": lambda layer, x: {"record": ["v"]},
    "a number as feedback": lambda layer, x: {"state": {"feedback": 0.5}},
    "a tensor as feedback": lambda layer, x: {"state": {"feedback": x[0].detach().round()}},
}


@pytest.fixture
def x(device):
    return uniform(5, 5, SIZE, high=3, device=device)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls(device, x, change):
    layer = make(device)
    train(layer, x)
    given = {"x": x} | CHANGES[change](layer, x)
    plain = copy.deepcopy(layer)
    plain.backend = "reference"
    for _ in range(3):
        torch.testing.assert_close(train(layer, **given), train(plain, **given))


def test_a_number_as_feedback_may_change_from_and_to_zero(device, x):
    layer, plain = make(device), make(device, backend="reference")
    plain.load_state_dict(layer.state_dict())
    for last in (0.0, 1.0, 0.5, 0.0):
        torch.testing.assert_close(*(train(each, x, {"feedback": last}) for each in (layer, plain)))


def test_autocast_may_change_between_calls(device, x):
    layer = snncore.Recurrent(snncore.Neuron(lambda x: x), SIZE).to(device)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            found, expected = layer(x)[1], x[1] + nn.functional.linear(x[0], layer.weight)
        torch.testing.assert_close(found, expected)


def test_a_neuron_serves_with_and_without_feedback(device, x):
    layer = make(device)
    alone, fed = layer.neuron(x, x), layer(x, x)
    assert not torch.equal(alone, fed)
    assert torch.equal(layer.neuron(x, x), alone)
    assert torch.equal(layer(x, x), fed)


def test_the_backend_may_change_between_calls(device, x):
    layer = make(device)
    for _ in range(2):
        assert "Scan" in layer(x, x).grad_fn.name()
        with snncore.use_backend("reference"):
            assert "Scan" not in layer(x, x).grad_fn.name()


class Persistent(ReferenceBackend):
    """Its persistent kernel computes nothing, and notes each job that it runs."""

    name = "persistent"

    def __init__(self):
        self.built, self.launched = [], []

    def recurrent_refusals(self, job):
        return []

    def build(self, job):
        assert isinstance(job, RecurrentJob)
        self.built.append(job)
        return Kernel(lambda *_: self.launched.append(job))


def test_each_pass_obeys_tf32_as_it_is_then(device, x, add_backend, monkeypatch):
    backend, settings = Persistent(), [False, True, True, False, True, True]
    layer = make(device, backend=add_backend(backend))
    monkeypatch.setattr(feedback_paths, "allows_tf32", lambda _: settings[len(backend.launched)])
    for _ in range(3):
        train(layer, x)
    assert [job.allows_tf32 for job in backend.launched] == settings
    assert len(backend.built) == 4
    first, _, again, *_ = backend.launched
    assert dataclasses.replace(first, allows_tf32=True) == again


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({}, {}),
        ({"batch_first": True}, {"record": ["v"]}),
        ({"stateful": True}, {"lengths": torch.tensor([5, 0, 2, 4, 1])}),
    ],
    ids=["plain", "batch_first", "stateful"],
)
def test_a_later_call_binds_nothing(device, x, monkeypatch, options, given):
    layer, plain = make(device, **options), make(device, backend="reference", **options)
    plain.load_state_dict(layer.state_dict())
    expected = [train(plain, x, **given) for _ in range(3)]
    found = [train(layer, x, **given) for _ in range(2)]
    monkeypatch.delattr(binding, "bind")
    monkeypatch.delattr(dispatch, "bind")
    monkeypatch.delattr(dispatch.BoundKernel, "bind_backward")
    torch.testing.assert_close([*found, train(layer, x, **given)], expected)


def test_scan_binds_no_kernel_again(device, x, monkeypatch):
    def run(weight):
        params = {"decay": 0.5, "threshold": 1.0}
        return snncore.scan(two_inputs, (x, x), params, recurrent=weight).spikes

    weights = [4 * on_grid(SIZE, SIZE, device) for _ in range(2)]
    with snncore.use_backend("reference"):
        expected = run(weights[1])
    assert not torch.equal(run(weights[0]), expected)
    monkeypatch.delattr(dispatch, "bind")
    assert torch.equal(run(weights[1]), expected)


def test_a_training_step_multiplies_once_and_copies_nothing(device, x, add_backend):
    layer = snncore.Recurrent(snncore.LIF(backend=add_backend(Persistent())), SIZE).to(device)
    gradient = torch.ones_like(x)
    for _ in range(2):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.autograd.grad(layer(x), [x, layer.weight], gradient)
    ops = [event.name for event in profile.events() if event.name.startswith("aten::")]
    views = ("slice", "flatten", "view", "t", "transpose", "as_strided", "sum_to_size")
    free = {f"aten::{name}" for name in (*views, "empty_strided", "resolve_conj", "detach")}
    assert [name for name in ops if name not in free] == ["aten::mm"]


def test_the_weight_may_not_change_before_backward(device, x):
    layer = make(device)
    spikes = layer(x, x)
    with torch.no_grad():
        layer.weight.neg_()
    with pytest.raises(RuntimeError, match="inplace operation"):
        spikes.sum().backward()

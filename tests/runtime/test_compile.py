"""torch.compile and torch.export, through the two ops."""

import copy
import dataclasses
import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import snncore
from snncore.frontend import binding
from snncore.program.graph import Formats
from snncore.testing.oracle import assert_close, assert_matches, fatigue, fatigue_params, uniform


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def assert_same_training_step(model, other, x):
    results = []
    for module in (model, other):
        output = module(x)
        results.append(
            [output, *torch.autograd.grad(output.square().sum(), [x, *module.parameters()])]
        )
    for got, wanted in zip(*results, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("steps", [4, 20])
def test_scan(backend, device, steps):
    x = uniform(3, steps, 5, device=device).transpose(0, 1)
    params, state = fatigue_params(5, device=device), {"v": uniform(3, 5, device=device), "f": 0.1}
    assert_matches(fatigue, x, params, state, record=["h"], run=compiled(snncore.scan))


def test_different_neurons_in_one_graph(backend, device):
    stateless = snncore.Neuron(lambda x: 2 * x)
    layers = [snncore.PLIF(), stateless, snncore.IF(v_reset=None), snncore.LeakyIntegrator()]
    model = nn.Sequential(*layers).to(device)
    assert_same_training_step(compiled(model), model, uniform(4, 9, high=4, device=device))


def test_changed_number_structure_or_step_is_never_stale(backend, device):
    x = uniform(4, 9, device=device)
    layer = snncore.LIF()
    fast = compiled(layer)
    for name, value in [("tau", 2.0), ("tau", 1.5), ("tau", 1.25), ("v_reset", None)]:
        layer.params[name] = value
        assert_same_training_step(fast, layer, x)

    def scaled(gain):
        return snncore.Neuron(lambda x: x * gain)

    assert [compiled(scaled(gain))(torch.ones_like(x)).max().item() for gain in (2, 3)] == [2, 3]


@dataclasses.dataclass(frozen=True)
class Flat(snncore.Surrogate):
    height: float = 1.0

    def derivative(self, u):
        return self.height


def test_surrogate_made_in_compiled_code_or_frozen(backend, device):
    frozen = Flat(0.25)

    def step(x, *, first, second=frozen):
        return first(x) + second(x)

    def function(x):
        return snncore.scan(step, x, {"first": snncore.surrogate.LeakyKReLU(k=3.0)}).spikes

    x = uniform(2, 3, device=device)
    assert torch.autograd.grad(compiled(function)(x).sum(), x)[0].unique().item() == 3.25


def test_each_partial_keeps_its_own_default(quick_kernels, device):
    def step(x, *, gain):
        return gain * x

    def spikes(step, x):
        return snncore.scan(step, x).spikes

    run = torch.compile(spikes, backend="aot_eager", dynamic=False)
    x = torch.ones(1, device=device)
    assert [run(functools.partial(step, gain=k), x).item() for k in (2.0, 3.0, 5.0)] == [2, 3, 5]


def test_dynamic_shapes(backend, device):
    layer = snncore.PLIF(batch_first=True).to(device)
    fast = compiled(layer, dynamic=True)
    for shape in [(2, 4, 5), (3, 20, 7), (4, 50, 3)]:
        assert_same_training_step(fast, layer, uniform(*shape, device=device))


def test_a_pruned_parameter_stays_out_of_the_state_dict():
    layer = snncore.IF(torch.nn.Parameter(torch.tensor([1.0, 2.0])), backend="reference")
    keys = list(prune.l1_unstructured(layer, "v_threshold", 0.5).state_dict())
    spikes = torch.compile(layer, backend="eager")(torch.ones(2, 2))
    assert (spikes.sum(0).tolist(), list(layer.state_dict())) == ([2, 1], keys)


def test_stateful(backend, device):
    layer = snncore.LIF(stateful=True)
    fast = compiled(copy.deepcopy(layer))
    for x in uniform(3, 2, 9, device=device).detach():
        assert torch.equal(fast(x), layer(x))


def test_use_backend_reaches_the_compiled_op():
    fast, x = compiled(snncore.LIF()), torch.ones(2, 3, device="meta")
    with snncore.use_backend("triton"):
        graph = torch.export.export(snncore.LIF(), (x,)).graph
    assert [node.args[4] for node in graph.nodes if "snncore" in str(node.target)] == ["triton"]
    assert fast(x).shape == x.shape


def test_a_compiled_layer_follows_use_backend():
    fast, x = compiled(snncore.IF()), torch.ones(2, 3)
    with snncore.use_backend("reference"):
        assert fast(x).all()
    with snncore.use_backend("cupy"), pytest.raises(snncore.BackendError, match="on cpu"):
        fast(x)


def test_surrogate_on_a_tensor(device):
    spike, u = snncore.surrogate.ATan(np.float32(2)), uniform(9, device=device)
    slopes = [
        torch.autograd.grad(f(u - 1).sum(), u)[0] for f in (compiled(lambda u: spike(u)), spike)
    ]
    assert_close(*slopes)


def assert_opcheck(backend, device, steps, formats=()):
    params = fatigue_params(5, device=device)
    text = binding.bind(fatigue, 1, params, ("h",))[0].program.with_formats(Formats(*formats)).text
    x, cost = uniform(steps, 2, 5, device=device), uniform(5, high=0.2, device=device)
    tensors = [x, uniform(2, 5, device=device), params["decay"], cost]
    rest = ("tnttn", [0.0, 2.0], backend)
    ops = torch.ops.snncore
    outcomes = torch.library.opcheck(ops.scan_forward, (text, tensors, *rest, True, True))
    with torch.no_grad():
        written = ops.scan_forward(text, tensors, *rest, True, True)
    saved = [tensor.detach() for tensor in (*written[6:], *tensors[bool(formats) :], *written[4:6])]
    incoming = [torch.rand_like(written[0]), None, torch.rand_like(written[2]), None]
    arguments = (text, saved, *rest, incoming, [True] * 4, x.dtype)
    backward_outcomes = torch.library.opcheck(ops.scan_backward, arguments)
    assert {*outcomes.values(), *backward_outcomes.values()} == {"SUCCESS"}


@pytest.mark.parametrize("steps", [3, 20])
def test_opcheck(backend, device, steps):
    assert_opcheck(backend, device, steps)


def test_opcheck_with_formats(device):
    assert_opcheck("triton", device, 20, ("float16", None, None, "bfloat16"))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_exported_model_trains_at_any_length(backend, device, mode):
    layer, x = snncore.PLIF().to(device), uniform(20, 5, device=device)
    time = ({0: torch.export.Dim("T", max=1000)},)
    with mode():
        exported = torch.export.export(layer, (x.detach(),), dynamic_shapes=time).module()
    assert_same_training_step(exported, layer, uniform(35, 5, device=device))


def test_exported_program_runs_in_a_fresh_process(tmp_path, device):
    layer, x = (
        snncore.Neuron(fatigue, fatigue_params(5, device=device)),
        uniform(20, 5, device=device),
    )
    torch.export.save(torch.export.export(layer, (x.detach(),)), tmp_path / "model.pt2")
    torch.save((x.detach(), layer(x).detach()), tmp_path / "data.pt")
    program = f"""
import torch, snncore
x, spikes = torch.load({str(tmp_path / "data.pt")!r})
assert torch.equal(torch.export.load({str(tmp_path / "model.pt2")!r}).module()(x), spikes)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

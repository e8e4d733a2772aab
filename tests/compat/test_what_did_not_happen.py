"""`convert` and `explain` say when no kernel is reached, and `revert` undoes `convert`."""

import copy
import importlib
import pickle
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import snntorch
import torch
from torch import nn

import real_peers
import snncore
from real_peers import assert_same, currents, is_converted, with_gradients
from snncore.compat import libraries
from snncore.compat.spikingjelly import functional, neuron
from torch_versions import has_jit

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
any_version = real_peers.fixture("any_sj", real_peers.EVERY_API)
with_step_modes = real_peers.fixture("sj", real_peers.ACTIVATION_BASED)


def test_convert_warns_if_it_finds_no_neuron():
    with pytest.warns(RuntimeWarning, match="found no neuron.*Sequential.*snncore.Neuron"):
        snncore.convert(nn.Sequential(nn.ReLU()))
    snncore.convert(nn.Sequential(snncore.LIF()))


@pytest.fixture
def vendored(tmp_path, monkeypatch):
    """Imports a copy of SpikingJelly from inside another package, after an edit to its neurons."""

    def load(version, api, old="", new=""):
        source = Path(__file__).parents[2] / "build" / f"spikingjelly-{version}" / "spikingjelly"
        copied = shutil.copytree(source, tmp_path / "paper" / "sj")
        for path in copied.rglob("*.py"):
            text = path.read_text().replace("from spikingjelly", "from paper.sj")
            path.write_text(text.replace(old, new) if path.name == "neuron.py" else text)
        monkeypatch.syspath_prepend(tmp_path)
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(f"paper.sj.{api}.neuron")

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "paper"]:
        del sys.modules[name]


COPIES = {
    real_peers.OLDEST: ("clock_driven", lambda module: module.MultiStepParametricLIFNode()),
    real_peers.OLD: ("activation_based", lambda module: module.LIFNode(step_mode="m")),
}


@pytest.mark.parametrize("version", COPIES)
def test_a_vendored_copy_converts(vendored, version):
    api, make = COPIES[version]
    real, x = make(vendored(version, api)), currents(5, 20)
    ours = snncore.convert(copy.deepcopy(real))
    assert snncore.explain(ours, x).backend != "reference"
    for _ in range(2):
        assert_same(*(with_gradients([node(x), node.v], [x]) for node in (ours, real)), 1e-6)
        ours.reset(), real.reset()


def test_a_vendored_copy_that_was_edited_stays(vendored):
    api, make = COPIES[real_peers.OLDEST]
    edit = ("self.v = self.v + x\n", "self.v = (self.v + x).clamp(min=-50)\n")
    with pytest.warns(RuntimeWarning, match="paper.sj.clock_driven is a .*differs.*snncore.compat"):
        snncore.convert(make(vendored(real_peers.OLDEST, api, *edit)))


def test_an_unknown_version_converts_only_on_request(any_sj, monkeypatch):
    monkeypatch.setattr(libraries, "_RELEASED", ())
    with pytest.warns(RuntimeWarning, match="any_version=True"):
        assert not is_converted(snncore.convert(any_sj.neuron.IFNode()))
    node = snncore.convert(any_sj.neuron.IFNode(), any_version=True)
    assert is_converted(node)
    assert is_converted(pickle.loads(pickle.dumps(node)))


def test_each_release_is_known(any_sj):
    folder = Path(any_sj.surrogate.__file__).parent
    parts = ["neuron", *["layer"] * (any_sj.api == "activation_based")]
    assert {libraries._fingerprint(folder, part) for part in parts} <= libraries._RELEASED


class OwnLoop(neuron.LIFNode):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return torch.stack([*map(self.single_step_forward, x.add_(torch.rand(())))])


class OwnSequence(neuron.MultiStepLIFNode):
    def multi_step_forward(self, x):
        return x.tanh()


class OwnNeuron(snncore.LIF):
    def forward(self, x):
        return x


class Calling(neuron.MultiStepLIFNode):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).transpose(0, 1)


@pytest.mark.parametrize("make", [OwnLoop, OwnSequence, OwnNeuron, Calling])
def test_explain_follows_a_subclass_s_own_forward(make, device):
    node, x = make(), torch.ones(3, 4, device=device)
    before = dict(vars(node)), torch.get_rng_state()
    choice = snncore.explain(node, x)
    assert (choice.backend == "reference") == (make is not Calling)
    assert make is Calling or "reaches no kernel" in choice.refused["numba"][0]
    assert (getattr(node, "v", 0), getattr(node, "calls", 0), x.sum()) == (0, 0, 12)
    assert torch.equal(torch.get_rng_state(), before[1])


def test_explain_of_a_forward_that_takes_more():
    class Gained(neuron.IFNode):
        def forward(self, x, gain):
            return self.single_step_forward(gain * x)

    assert snncore.explain(Gained(), (torch.ones(3), 2.0)).backend == "reference"
    with pytest.raises(snncore.SnnError, match=r"could not run.*gain.*as a tuple"):
        snncore.explain(Gained(), torch.ones(3))


class WithConstant(neuron.MultiStepIFNode):
    def neuronal_charge(self, x):
        self.v = self.v * torch.exp(torch.tensor(-0.5)) + x


@has_jit
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("has_hooks", [False, True])
def test_a_tracer_leaves_no_loop_behind(has_hooks):
    """fvcore counts operations in this way."""
    lif = snncore.convert(snntorch.Leaky(0.9, init_hidden=True))
    model, x = nn.Sequential(WithConstant(), lif), torch.rand(3, 4)
    hooks = [m.register_forward_hook(lambda *_: None) for m in model.modules() if has_hooks]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*a hook on self.surrogate_function")
        torch.jit.trace(model, x, check_trace=False)
    for hook in hooks:
        hook.remove()
    snncore.reset(model)
    assert [snncore.explain(node, x).backend == "reference" for node in model] == [False] * 2


def network(sj):
    container = sj.layer.LinearRecurrentContainer(sj.neuron.IFNode(0.2), 4, 4)
    norm = sj.layer.SeqToANNContainer(nn.BatchNorm1d(4))
    model = nn.Sequential(norm, sj.neuron.ParametricLIFNode(v_threshold=0.2), container)
    functional.set_step_mode(model, "m")
    nn.init.uniform_(container.rc.weight, -0.2, 0.5)
    return model.double()


@pytest.mark.parametrize("way", ["convert", "optimize", "compile", "stateless"])
@pytest.mark.thinned
def test_revert(sj, way):
    real, x = network(sj), currents(4, 9, 4)
    ours = snncore.convert(copy.deepcopy(real))
    if way == "optimize":
        snncore.optimize(ours, x)
    elif way != "convert":
        snncore.compile(ours, stateless=way == "stateless")
    parameters = list(ours.parameters())
    assert_same([ours(x)], [real(x)])
    assert snncore.revert(ours) is ours
    if way == "stateless":
        functional.reset_net(real)
    assert [(type(m), {*vars(m)} - {"_compiled_call_impl"}) for m in ours.modules()] == [
        (type(m), {*vars(m)}) for m in real.modules()
    ]
    assert all(a is b for a, b in zip(parameters, ours.parameters(), strict=True))
    assert_same(*(with_gradients([m(x), m[1].v], list(m.parameters())) for m in (ours, real)))
    functional.reset_net(ours)
    assert b"snncore" not in pickle.dumps(ours)
    assert snncore.explain(snncore.convert(ours)[1], x).backend != "reference"


def test_revert_undoes_both_on_one_module_and_leaves_others():
    x, own = currents(20), nn.Sequential(snncore.LIF())
    real = snntorch.Leaky(0.9, init_hidden=True)
    ours = snncore.optimize(snncore.convert(copy.deepcopy(real)), x)
    ours(x), real(x)
    assert type(snncore.revert(ours)) is snntorch.Leaky
    assert not is_converted(ours)
    assert_same([ours(x), ours.mem], [real(x), real.mem], 1e-6)
    own.compile(backend="eager")
    assert snncore.revert(own)._compiled_call_impl is not None
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        snncore.revert([])

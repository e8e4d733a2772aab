"""A monitor counts a layer by the weight that it uses, or names it as left out."""

import copy
import functools
import types

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import qat, quantized
from torch.nn import functional
from torch.nn.utils import parametrize, prune

import real_peers
import snncore
from compiled_models import Net
from snncore.compat.spikingjelly import layer

any_version = real_peers.fixture("sj", real_peers.ACTIVATION_BASED)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def diagonal(self, x):
    return functional.linear(x, self.weight * torch.eye(3))


class Masked(nn.Linear):
    forward = diagonal


class Padding(nn.Conv1d):
    def forward(self, x):
        return super().forward(functional.pad(x, (1, 1)))


class Thresholded(layer.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight.relu(), bias)


class Mixed(layer.Conv1d, Padding):
    """Its first `forward` is a plain one, which calls the other."""


class Noisy(nn.Linear):
    def __init__(self):
        nn.Module.__init__(self)
        self.bias = None

    @property
    def weight(self):
        return torch.rand(3, 3).round()


class Diagonal(nn.Module):
    def forward(self, weight):
        return weight * torch.eye(3).to(weight)


class LowRank(nn.Module):
    """As a parametrization it adds to a weight, and as a wrapper to a layer's output."""

    def __init__(self, base=None):
        super().__init__()
        self.base = base
        self.up, self.down = nn.Parameter(torch.ones(3, 1)), nn.Parameter(torch.eye(1, 3))

    def forward(self, x):
        return self.base(x) + x @ self.up @ self.down if self.base else x + self.up @ self.down


def assigned(linear):
    linear.forward = types.MethodType(diagonal, linear)
    return linear


def aware_of_quantisation():
    return qat.Linear(3, 3, qconfig=quantization.get_default_qat_qconfig())


OWN_CODE = {
    "forward": lambda: Masked(3, 3),
    "padding": lambda: Padding(3, 3, 3),
    "_conv_forward": lambda: Thresholded(3, 3, 1),
    "a later base": lambda: Mixed(3, 3, 3),
    "assigned": lambda: assigned(nn.Linear(3, 3)),
    "property": Noisy,
    "quantisation": aware_of_quantisation,
}


def counted(model, x):
    with snncore.monitor(model) as found:
        model(x)
    return found


def assert_left_out(found, names):
    assert not found.operations.keys() & {*names}
    assert f"the weight or the input: {', '.join(names)}. " in str(found).splitlines()[-1]


@pytest.mark.filterwarnings("ignore:Please use quant_min")
@pytest.mark.parametrize("kind", OWN_CODE)
def test_a_layer_with_its_own_code_is_left_out_and_named(kind):
    found = counted(nn.Sequential(nn.Linear(3, 3), OWN_CODE[kind]()), torch.ones(2, 3, 3))
    assert found.operations == {"0": (54, 0, 54)}
    assert_left_out(found, ["1"])


def test_a_patched_class_is_left_out(monkeypatch):
    model, plain = nn.Sequential(layer.Linear(3, 3)), nn.Linear.forward
    assert counted(model, torch.ones(3)).operations
    monkeypatch.setattr(nn.Linear, "forward", functools.wraps(plain)(lambda s, x: plain(s, -x)))
    assert_left_out(counted(model, torch.ones(3)), ["0"])


@pytest.mark.parametrize(
    "change",
    [assigned, lambda linear: parametrize.register_parametrization(linear, "weight", Diagonal())],
)
def test_a_layer_that_gets_such_code_inside_the_monitor_is_left_out(change):
    model = nn.Sequential(nn.Linear(3, 3))
    for is_read_inside in (True, False):
        with snncore.monitor(net := copy.deepcopy(model)) as found:
            net(torch.ones(3))
            change(net[0])
            net(torch.ones(3))
            assert not (is_read_inside and found.operations)
        assert_left_out(found, ["0"])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_pruning_parametrizations_and_hooks_count_as_what_is_multiplied(is_compiled, device):
    class Named(layer.Linear):
        def reset_parameters(self):
            nn.init.ones_(self.weight)

    names = ("pruned", "masked", "adapted", "hooked", "resized")
    layers = {name: Named(3, 3, bias=False, device=device) for name in names}
    prune.custom_from_mask(layers["pruned"], "weight", torch.ones(3, 3, device=device).tril())
    parametrize.register_parametrization(layers["masked"], "weight", Diagonal())
    layers["adapted"].weight.data.zero_()
    parametrize.register_parametrization(layers["adapted"], "weight", LowRank().to(device))
    layers["hooked"].register_forward_pre_hook(lambda _, args: (args[0].tril() / 2,))
    layers["resized"].weight = nn.Parameter(torch.ones(5, 3, device=device))
    model = Net(lambda n, x: sum(each(x).sum() for each in n.children()), **layers)
    found = counted(snncore.compile(model) if is_compiled else model, torch.ones(2, 3).to(device))
    assert found.operations == {
        "pruned": (12, 0, 18),
        "masked": (6, 0, 18),
        "adapted": (6, 0, 18),
        "hooked": (0, 9, 18),
        "resized": (30, 0, 30),
    }
    assert "Not c" not in str(found)


def assert_counts_as_torchs(layers, device, *more):
    def model(layers, **mode):
        convolutions = (layers.Conv2d(2, 3, 2, **mode), layers.ConvTranspose2d(3, 2, 2, **mode))
        return nn.Sequential(*convolutions, layers.Linear(3, 3, **mode)).to(device)

    plain, theirs = model(nn), model(layers, step_mode="m").extend(more)
    x = torch.rand(4, 2, 2, 3, 3, device=device).round()
    theirs[:3].load_state_dict(plain.state_dict())
    expected = counted(plain, x.flatten(0, 1)).operations
    assert len(expected) == 3
    assert counted(theirs, x).operations == expected
    found = counted(snncore.compile(theirs), x)
    assert found.operations == expected
    return found


def test_our_layers_with_step_modes_are_counted(device):
    class Halved(layer.Linear):
        def forward(self, x):
            return super().forward(x.tril())

    assert_left_out(assert_counts_as_torchs(layer, device, Halved(3, 3, device=device)), ["3"])


def test_spikingjellys_layers_are_counted_unless_they_standardise(sj):
    more = [sj.layer.WSConv2d(2, 2, 1, step_mode="m")] if sj.version == real_peers.NEW else []
    found = assert_counts_as_torchs(sj.layer, "cpu", *more)
    assert ("the input: 3. " in str(found)) == bool(more)


def test_a_convolution_counts_with_the_settings_of_each_call():
    conv, x = nn.ConvTranspose1d(1, 1, 2), torch.ones(1, 4)
    with snncore.monitor(conv) as found:
        conv(output_size=[5], input=x)
        conv.padding = (1,)
        conv(x)
    conv.stride = (3,)
    assert found.operations[""] == (8 + 6, 0, 8 + 6)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_the_table_names_other_modules_with_matrices():
    cell = parametrize.register_parametrization(nn.RNNCell(3, 3), "weight_ih", Diagonal())
    parametrize.register_parametrization(cell, "weight_hh", Diagonal())
    fixed = nn.Module()
    fixed.register_buffer("weight", torch.eye(3))
    others = {"cell": cell, "fixed": fixed, "int8": quantized.Linear(3, 3), "norm": nn.LayerNorm(3)}
    model = Net(lambda n, x: n.lora(x), lora=LowRank(nn.Linear(3, 3)), **others)
    found = counted(model, torch.ones(3))
    assert found.operations == {"lora.base": (9, 0, 9)}
    assert str(found).endswith("Not called, or not counted: lora, cell, fixed, int8.")

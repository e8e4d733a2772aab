"""Code whose result depends on the layout, or on a tensor that fusion takes away."""

import copy
import dataclasses
import random
import signal
import sys
import time

import pytest
import torch
from torch import nn
from torch.nn import functional

import pairwise
import snncore
from compiled_models import logged, slow
from snncore.compat.spikingjelly import neuron
from snncore.compiler import findings
from snncore.memory import origin
from snncore.ops import layouts

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("narrow_stems"),
]


@pytest.fixture(autouse=True)
def _channels_last(monkeypatch):
    monkeypatch.setattr(layouts, "channels_last_pays", lambda x: True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)
        self.lif = snncore.LIF(v_threshold=0.3)

    def normalized(self, z):
        return self.bn(z).unflatten(0, (2, 2))

    def forward(self, x, branch=None):
        z = self.conv(x)
        return branch(self, z) if branch else self.lif(self.normalized(z)).mean((3, 4))


@dataclasses.dataclass
class Features:
    maps: torch.Tensor


def through(view):
    def branch(net, z):
        flat = view(z)
        z.relu_()
        return flat.min()

    return branch


def kept(net, z):
    net.features = z
    return z.mean()


def into_the_original(net, z):
    z.flatten(1).zero_()
    return z.sum()


def into_a_copy(net, z):
    z.permute(0, 2, 3, 1).contiguous().zero_()
    return z.sum()


BRANCHES = {
    "view": through(lambda z: z.view(len(z), -1)),
    "reshape": through(lambda z: z.reshape(len(z), -1)),
    "contiguous": through(torch.Tensor.contiguous),
    "into the original": into_the_original,
    "as_strided": lambda net, z: z.as_strided((5,), (1,)).sum(),
    "into a copy": into_a_copy,
    "dataclass": lambda net, z: Features(z),
    "two outputs": lambda net, z: (z, z.sin()),
    "dropout in place": lambda net, z: functional.dropout(z, inplace=True).sum(),
    "kept": kept,
    "dropout": lambda net, z: functional.dropout(z, 0.3),
    "noise": lambda net, z: z * torch.rand_like(z),
    "flattened in place": lambda net, z: z.flatten(1).relu_().sum(),
    "added in place": lambda net, z: z.unflatten(0, (2, 2)).add_(1).flatten(0, 1) + z,
}


def models(device, *example, **options):
    # cuDNN returns float64 contiguous, whatever the layout of its input.
    plain = Net().to(device, torch.float32 if device.type == "cuda" else torch.float64)
    x = torch.randn(4, 3, 4, 4).to(plain.conv.weight)
    return snncore.optimize(copy.deepcopy(plain), x, *example, **options), plain, x


def assert_same(optimized, plain, x, branch):
    results = []
    for model in (optimized, plain):
        torch.manual_seed(1)
        result = model(x, branch)
        results.append(result.maps.view(-1) if isinstance(result, Features) else result)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_that_the_example_missed_gives_the_plain_result(device, name):
    optimized, plain, x = models(device)
    with logged() as log:
        assert_same(optimized, plain, x, BRANCHES[name])
    assert log.graphs


def test_a_returned_norm_output_has_its_whole_gradient(device):
    def branch(net, z):
        y = net.normalized(z)
        return net.lif(y).sum() + y.mean(), y

    def gradient(model):
        total, y = model(x, branch)
        return torch.autograd.grad(total + y.sum(), y)[0]

    optimized, plain, x = models(device, channels_last=False)
    torch.testing.assert_close(gradient(optimized), gradient(plain))


@pytest.mark.parametrize(
    "change",
    [lambda y, w: y.transpose_(3, 4).mul_(w), lambda y, w: torch._foreach_mul_([y], 2.0)],
)
def test_a_change_in_place_through_a_view_of_a_norms_output(device, change):
    def branch(net, z):
        y = net.bn(z)
        change(y.unflatten(0, (2, 2)), net.conv.bias[0])
        return y.square()

    optimized, plain, x = models(device, channels_last=False)
    results = [torch.autograd.grad(m(x, branch).sum(), m.bn.weight) for m in (optimized, plain)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "count",
    [150, pytest.param(400, marks=pairwise.marks()), pytest.param(10_000, marks=pytest.mark.long)],
)
@slow
def test_an_interrupt_at_any_moment_leaves_torch_as_it_was(device, count, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def swallow(lost):
        swallowers.append(lost.exc_traceback.tb_frame.f_globals["__name__"])

    # Python drops an interrupt in a callback, such as the one that hypothesis gives the garbage
    # collector. pytest would keep it, and through its frames the tensors of the running model.
    swallowers = []
    monkeypatch.setattr(sys, "unraisablehook", swallow)
    model, _, x = models(device)
    model(x)
    started = time.perf_counter()
    model(x)
    took, dice = time.perf_counter() - started, random.Random(0)
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(count):
            try:
                signal.setitimer(signal.ITIMER_REAL, took * (0.1 + dice.random()), 1)
                while True:
                    model(x)
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert not torch.overrides._get_current_function_mode_stack()
            assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
            assert origin.scope.kept_as is None
            assert findings.current_report() is None
            assert torch.is_grad_enabled()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert torch.func.grad(torch.sin)(torch.tensor(0.0)) == 1
    assert not [name for name in swallowers if name.startswith("snncore")]


def test_reading_a_lazy_state_inside_the_model_keeps_channels_last(device):
    def branch(net, z):
        net.lif.reset()
        return net.lif(net.normalized(z)).sum() + net.lif.v.sum() + net.lif.v_seq.sum()

    plain, x = Net(), torch.randn(4, 3, 4, 4, device=device, dtype=torch.float64)
    plain.lif = neuron.MultiStepLIFNode()
    with logged() as log:
        optimized = snncore.optimize(copy.deepcopy(plain.to(x)), x, branch)
    assert (log.figure("patches"), log.fused) == (1, ["bn"])
    assert_same(optimized, plain, x, branch)

"""A monitor keeps the graphs that a rate's gradient needs, and no others."""

import contextlib
import gc
import weakref

import pytest
import snntorch
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import snncore
from compiled_models import Net, lif
from snncore.compat.spikingjelly import neuron

pytestmark = pytest.mark.usefixtures("quick_kernels")


class Token:
    """It lives as long as the node that holds it."""


def tracked(x, alive):
    """Returns `x` behind a node, which has a token in `alive` until it is freed."""
    x = x.detach().requires_grad_().clone()
    if x.grad_fn:
        alive.add(x.grad_fn.metadata.setdefault("token", Token()))
    return x


def live_tensors():
    gc.collect()
    return sum(type(each) is torch.Tensor for each in gc.get_objects())


def whole(net, x):
    return net.lif(net.first(x))


def steps(net, x):
    return torch.stack([net.lif.forward_step(net.first(each)) for each in x])


def network(body, device="cpu"):
    layers = {"first": nn.Linear(4, 4), "lif": lif(stateful=True)}
    return Net(body, **layers).to(device)


ENDINGS = {
    "backward": lambda y: y.sum().backward(),
    "retained": lambda y: y.sum().backward(retain_graph=True),
    "nothing": lambda y: None,
    "no_grad": lambda y: None,
}


@pytest.mark.parametrize(
    ("body", "ending", "is_compiled"),
    [
        *((body, ending, False) for body in (whole, steps) for ending in ENDINGS),
        *((whole, "backward", True), (steps, "nothing", True), (whole, "no_grad", True)),
    ],
)
def test_an_epoch_keeps_only_the_latest_graph(body, ending, is_compiled, device):
    torch.compiler.reset()
    model, alive, means, kept = network(body, device), weakref.WeakSet(), [], []
    model = snncore.compile(model) if is_compiled else model
    with snncore.monitor(model) as epoch, torch.set_grad_enabled(ending != "no_grad"):
        for x in torch.rand(12, 3, 2, 4, device=device):
            y = model(tracked(x, alive))
            ENDINGS[ending](y)
            means.append(y.mean().item())
            del y
            snncore.reset(model)
            kept.append(len(alive))
    assert max(kept) <= {"backward": 1, "no_grad": 0}.get(ending, 8)
    assert len(alive) <= 1
    assert epoch.rates["lif"].item() == pytest.approx(sum(means) / 12)
    cure = "new monitor for each step" if ending == "backward" else "larger max_sequences"
    if ending == "no_grad":
        assert not epoch.rates["lif"].requires_grad
    else:
        with pytest.raises(snncore.SnnError, match=cure):
            epoch.rates["lif"].backward()


def test_an_epoch_keeps_no_more_tensors_as_it_goes_on():
    def epoch():
        for ending in [*ENDINGS.values()] * 4:
            snncore.reset(model)
            ending(model(torch.rand(16, 2, 4)))
        return live_tensors()

    with snncore.monitor(model := network(steps)):
        early, late = epoch(), epoch()
    assert late <= early


def test_a_layer_that_the_loss_never_reaches_lets_go_too():
    model = nn.ModuleList([network(whole), network(whole)])
    alive = weakref.WeakSet()
    with snncore.monitor(model):
        for x in torch.rand(10, 3, 2, 4):
            model[0](tracked(x, alive)).sum().backward()
            model[1](tracked(x, alive))
            snncore.reset(model)
        assert len(alive) <= 2


def test_a_weight_that_autocast_caches_does_not_make_one_sequence_of_all():
    model, alive = network(whole), weakref.WeakSet()
    with snncore.monitor(model, max_sequences=2), torch.autocast("cpu"):
        for x in torch.rand(8, 3, 2, 4):
            model(tracked(x, alive))
            snncore.reset(model)
        assert len(alive) <= 1


CELLS = {
    "ours": lambda: neuron.LIFNode(v_threshold=0.3, detach_reset=True),
    "snnTorch": lambda: snntorch.Leaky(0.9, threshold=0.3, init_hidden=True),
}


@pytest.mark.parametrize("cell", CELLS)
def test_sequences_of_any_length_are_differentiable_with_no_output_kept(cell, device):
    model = nn.Sequential(nn.Linear(4, 4), CELLS[cell](), nn.Linear(4, 4), CELLS[cell]())
    model, x = model.to(device), 3 * torch.rand(3, 20, 2, 4, device=device)

    def outputs():
        for sequence in x:
            snncore.reset(model)
            for each in model[1::2] if cell == "snnTorch" else ():
                each.reset_mem()
            yield from map(model, sequence)

    with snncore.monitor(model, max_sequences=3) as found:
        for _ in outputs():
            pass
    rates = found.rates["3"], torch.stack([*outputs()]).mean()
    assert_close(*([rate, *torch.autograd.grad(rate, model[0].weight)] for rate in rates))


@pytest.mark.parametrize(("limit", "calls"), [(0, 1), (3, 3), (3, 4), (40, 40)])
def test_max_sequences_is_how_many_a_gradient_can_cover(limit, calls):
    model, x = nn.Sequential(lif(), lif()), torch.rand(calls, 3, 2, 4, requires_grad=True)
    with snncore.monitor(model, max_sequences=limit) as found:
        expected = torch.stack([model(x[at]) for at in range(calls)]).mean()
    assert_close(found.rates["1"], expected)
    refused = pytest.raises(snncore.SnnError, match=f"'1' covers more than {limit} sequences")
    with refused if calls > limit else contextlib.nullcontext():
        gradient = torch.autograd.grad(found.rates["1"], x, retain_graph=True)
        assert_close(gradient, torch.autograd.grad(expected, x))


def test_max_sequences_is_a_count():
    with pytest.raises(TypeError, match="must be an int"):
        snncore.monitor(lif(), max_sequences=None)
    with pytest.raises(ValueError, match="0 or more"):
        snncore.monitor(lif(), max_sequences=-1)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_tangent_covers_every_call(needs_grad):
    model, x = lif(), torch.rand(20, 3, 2, 4, requires_grad=needs_grad)
    with forward_ad.dual_level(), snncore.monitor(model) as found:
        expected = torch.stack([model(forward_ad.make_dual(each, 2 * each)) for each in x]).mean()
        assert_close(*map(forward_ad.unpack_dual, (found.rates[""], expected)))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_rate_from_a_reentrant_checkpoint_can_be_read_but_refuses_a_gradient(is_compiled, device):
    torch.compiler.reset()
    inner = nn.Sequential(nn.Linear(4, 4), lif())
    model = nn.Sequential(inner, lif()).to(device)
    x = torch.rand(3, 2, 4, device=device, requires_grad=True)
    with snncore.monitor(model) as plain:
        model(x)
    if is_compiled:
        snncore.compile(inner)
    with snncore.monitor(model) as found:
        model[1](checkpoint(inner, x, use_reentrant=True))
        rates = found.rates
        rates["1"].backward()
    assert_close(x.grad, torch.autograd.grad(plain.rates["1"], x)[0])
    assert str(found) == str(plain)
    with pytest.raises(snncore.SnnError, match=r"'0\.1' .* use_reentrant=False"):
        (x.sum() + rates["0.1"]).backward()
    with pytest.raises(snncore.SnnError, match="use_reentrant=False"):
        torch.autograd.grad(inner[0].weight.sum() + rates["0.1"], inner[0].weight)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_monitor_inside_a_checkpoint_is_repeated_with_it(is_reentrant, device):
    def penalty(x):
        with snncore.monitor(model) as found:
            output = model(x)
        return output.sum() + sum(rate.square() for rate in found.rates.values())

    model = nn.Sequential(nn.Linear(4, 4), lif()).to(device)
    x = torch.rand(3, 2, 4, device=device, requires_grad=True)
    with snncore.monitor(model) as outer:
        checkpoint(penalty, x, use_reentrant=is_reentrant).backward()
    output = model(x)
    assert_close(x.grad, torch.autograd.grad(output.sum() + output.mean().square(), x)[0])
    assert outer.operations["0"].dense == 3 * 2 * 4 * 4

"""Backward sees a neuron's parameters as forward did, whatever has updated them since."""

import copy

import pytest
import snntorch
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import snncore
from compiled_models import Net, each
from snncore.compat.spikingjelly import neuron
from snncore.testing.oracle import uniform

pytestmark = pytest.mark.usefixtures("quick_kernels")
SIZE = 8


def values(low=0.4):
    return torch.linspace(low, low + 0.5, SIZE)


def lif():
    return snncore.LIF(
        nn.Parameter(values(1.5)),
        v_threshold=values(),
        surrogate=snncore.surrogate.ATan(values(2)),
        initial={"v": nn.Parameter(values(0))},
    )


def node():
    layer = neuron.IFNode(step_mode="m")
    del layer.v_threshold
    layer.register_buffer("v_threshold", values())
    return layer


def pooled(n, x):
    return n.lif(each(n.pool, each(n.bn, x[..., None].repeat(1, 1, 1, 2).cumsum(-1))).squeeze(-1))


def two_norms(n, x):
    return n.lif(each(n.bn, x) + each(n.other, x.sin()))


def counted(n, x):
    with FlopCounterMode(display=False):
        return n.lif(x)


def torch_compiled(model):
    model.compile(backend="aot_eager", fullgraph=True)
    return model


def normed(body, **others):
    return snncore.compile(Net(body, bn=nn.BatchNorm1d(SIZE), lif=lif(), **others))


MODELS = {
    "a neuron": lif,
    "the op": lambda: Net(counted, lif=lif()),
    "torch.compile": lambda: torch_compiled(nn.Sequential(lif(), snncore.Recurrent(lif(), SIZE))),
    "a recurrent layer": lambda: snncore.Recurrent(lif(), SIZE),
    "a compiled recurrent layer": lambda: snncore.compile(snncore.Recurrent(lif(), SIZE)),
    "NormNeuron": lambda: snncore.NormNeuron(nn.BatchNorm1d(SIZE), lif()),
    "a pool after a fused norm": lambda: normed(pooled, pool=nn.MaxPool1d(2)),
    "two fused norms": lambda: normed(two_norms, other=nn.BatchNorm1d(SIZE)),
    "a node": node,
    "a converted cell": lambda: snncore.convert(
        Net(lambda n, x: n.cell.scan(x).spikes, cell=snntorch.Leaky(0.9, values()))
    ),
}


def constants_of(model):
    """All but the recurrent weight, which a plain loop reads again too."""
    for module in model.modules():
        yield from (p for p in module.parameters(recurse=False) if p.dim() == 1)
        for name in ("v_threshold", "threshold"):
            yield from filter(torch.is_tensor, [getattr(module, name, None)])
        if isinstance(module, snncore.Neuron):
            yield module.surrogate.alpha


@pytest.mark.parametrize("name", MODELS)
def test_an_update_between_the_passes_changes_no_gradient(name, device):
    torch.compiler.reset()
    model = MODELS[name]().to(device)
    x = uniform(6, 3, SIZE, high=2, device=device)

    def gradients(update):
        snncore.reset(model)
        loss = (model(x) * x.detach()).sum()
        with torch.no_grad():
            for tensor in constants_of(model):
                update(tensor)
        return torch.autograd.grad(loss, [x, *model.parameters()])

    for update in (lambda tensor: tensor.add_(0.2), lambda tensor: tensor.data.sub_(0.3)):
        expected = gradients(lambda tensor: None)
        torch.testing.assert_close(gradients(update), expected)
        assert not torch.allclose(gradients(lambda tensor: None)[0], expected[0])


def test_convert_keeps_the_gradients_of_a_cell_whose_threshold_adapts(device):
    def gradient(cell):
        mem, loss = cell.reset_mem(), 0
        for current in x:
            spikes, mem = cell(current, mem)
            cell.threshold.data += 0.2 * spikes.detach().mean(0)
            loss = loss + spikes.sum()
        return torch.autograd.grad(loss, x)[0]

    x = uniform(6, 3, SIZE, high=2, device=device)
    plain = snntorch.Leaky(0.9, values(), reset_mechanism="zero").to(device)
    converted = snncore.convert(copy.deepcopy(plain))
    torch.testing.assert_close(gradient(converted), gradient(plain))


def test_an_update_inside_a_compiled_model(device):
    def adapting(n, x):
        spikes = n.lif(x)
        with torch.no_grad():
            n.lif.v_threshold += 0.3 * spikes.mean()
        return spikes

    model, x = Net(adapting, lif=lif()).to(device), uniform(6, 3, SIZE, high=2, device=device)
    snncore.compile(model)
    for _ in range(4):
        expected = torch.autograd.grad(copy.deepcopy(model.lif)(x).sum(), x)
        torch.testing.assert_close(torch.autograd.grad(model(x).sum(), x), expected)


@pytest.mark.parametrize("name", ["a neuron", "the op", "a recurrent layer"])
def test_a_second_derivative_by_a_parameter_still_raises(name, device):
    model, x = MODELS[name]().to(device), uniform(6, 3, SIZE, high=2, device=device)
    tau = next(p for name, p in model.named_parameters() if name.endswith("tau"))
    loss = model(x).sum()
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(snncore.SnnError, match="no second derivative"):
        torch.autograd.grad(loss + slope.square().sum(), tau)

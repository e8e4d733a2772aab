"""Stored layers, networks and exported programs open. Releases from 0.5.0 on have these files.

Run this file to add a release's. Use the oldest torch that is supported, since torch opens no
exported program of a later version.
"""

import copy
from pathlib import Path

import nir
import numpy as np
import pytest
import snntorch
import torch
from torch import nn

import nir_graphs
import snncore
from layer_zoo import Scanned, Window
from snncore.compat.spikingjelly import layer, neuron

STORED = Path(__file__).parents[1] / "stored"
SIZE = 6
X = (torch.arange(120.0).view(5, 4, SIZE) * 0.37).sin() + 1


def imported():
    nodes = {
        "fc": nir_graphs.affine(SIZE, SIZE),
        "cuba": nir_graphs.neuron("CubaLIF", SIZE),
        "back": nir_graphs.linear(SIZE, SIZE),
        "late": nir.Delay(np.full(SIZE, nir_graphs.DT)),
        "last": nir_graphs.neuron("IF", SIZE),
    }
    graph = nir_graphs.graph([SIZE], "input fc cuba late last output, cuba back cuba", **nodes)
    return snncore.from_nir(graph, dt=nir_graphs.DT)


def delayed():
    taps = nn.Parameter(torch.rand(3, SIZE))
    return nn.Sequential(
        snncore.DelayLinear(SIZE, SIZE, 3, width=0.5),
        snncore.Recurrent(snncore.LIF(v_threshold=0.1), SIZE, delay=snncore.Delay(SIZE, 2)),
        *(snncore.Delay(SIZE, 2), snncore.Filter(taps), snncore.IF(v_threshold=0.3)),
    )


def later_networks():
    """Those whose formats came after 0.5.0."""
    (running := nn.Sequential(snncore.Delay(SIZE, 2, stateful=True), snncore.IF(stateful=True)))(X)
    running[0].detach(), running[1].detach()
    cells = nn.Sequential(nn.Linear(SIZE, SIZE), neuron.IFNode(0.2, step_mode="m"))
    stateless = snncore.compile(cells, stateless=True)
    return {"delays": delayed(), "carried states": running, "stateless": stateless}


def networks(release=snncore.__version__):
    def small():
        return nn.Sequential(nn.Linear(SIZE, SIZE), snncore.PLIF(v_threshold=0.2))

    with snncore.monitor(watched := small()):
        copied = copy.deepcopy(watched)
    cell = snncore.AdaptiveLIF(nn.Parameter(torch.full((SIZE,), 0.3)))
    container = layer.LinearRecurrentContainer(neuron.IFNode(0.3), SIZE, SIZE, step_mode="m")
    # pickle cannot take snnTorch's own surrogates.
    leaky = snntorch.RLeaky(0.9, linear_features=SIZE, spike_grad=Window.apply)
    return nn.ModuleDict(
        {
            "recurrent": snncore.Recurrent(cell, SIZE, self_connections=False),
            "from NIR": imported(),
            "own Function": snncore.LIF(surrogate=Window.apply),
            "compatible": nn.Sequential(layer.Linear(SIZE, SIZE, step_mode="m"), container),
            "converted": Scanned(snncore.convert(leaky)),
            "copied in a monitor": copied,
            "compiled": snncore.compile(small()),
        }
        | (later_networks() if release != "0.5.0" else {})
    )


def results(function):
    spikes = function(x := X.clone().requires_grad_())
    return [spikes.detach(), *torch.autograd.grad(spikes, x, X)]


def write(folder):
    torch.manual_seed(1)  # The tests' is another, so only the file can give them these weights.
    stored = networks()
    torch.save(stored, folder / "networks.pt")
    torch.save(stored.state_dict(), folder / "networks_state_dict.pt")
    both = nn.Sequential(stored["recurrent"], snncore.PLIF(v_threshold=0.3), stored["delays"])
    program = torch.export.export(both, (X,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has the paths of whoever runs this.
    torch.export.save(program, folder / "exported.pt2")
    expected = {name: results(part) for name, part in stored.items()} | {"exported": results(both)}
    torch.save(expected, folder / "networks_expected.pt")


@pytest.fixture(params=sorted(STORED.glob("*/networks.pt")), ids=lambda file: file.parent.name)
def folder(request, quick_on_the_cpu):
    return request.param.parent


def assert_as_stored(name, function, folder):
    expected = torch.load(folder / "networks_expected.pt")[name]
    assert 0 < expected[0].mean() < 1
    torch.testing.assert_close(results(function), expected, msg=lambda text: f"{name}: {text}")


def test_pickles(folder):
    for name, part in torch.load(folder / "networks.pt", weights_only=False).items():
        assert_as_stored(name, part, folder)


def test_state_dicts(folder):
    (loaded := networks(folder.name)).load_state_dict(torch.load(folder / "networks_state_dict.pt"))
    for name, part in loaded.items():
        if name in ("compiled", "stateless"):
            snncore.revert(part)
        if name != "carried states":  # No state dict has those.
            assert_as_stored(name, part, folder)


def test_exported_programs(folder):
    program = torch.export.load(folder / "exported.pt2")
    ops = {str(node.target) for node in program.graph.nodes}
    assert {"snncore.scan_forward.default", "snncore.recurrent_forward.default"} <= ops
    assert_as_stored("exported", program.module(), folder)


if __name__ == "__main__":
    write(STORED / snncore.__version__)

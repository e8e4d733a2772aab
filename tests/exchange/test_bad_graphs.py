"""A file or graph that cannot be imported gets one error, which names the cause."""

import subprocess
import sys

import h5py
import nir
import numpy as np
import pytest
import torch

import snncore
from nir_graphs import DT, affine, chain, graph, linear, neuron, simulate, uniform


@pytest.fixture
def path(tmp_path):
    nir.write(saved := tmp_path / "net.nir", nir.NIRGraph.from_list(affine(3, 4), neuron("LIF", 3)))
    return saved


def refused(source, message, dt=DT):
    with pytest.raises(snncore.SnnError, match=message) as caught:
        snncore.from_nir(source, dt=dt)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.99])
def test_a_truncated_file(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    refused(path, r"net\.nir' is truncated")


def test_files_that_are_not_nir(path):
    torch.save({}, path)
    refused(path, "is not a NIR file")
    h5py.File(path, "w").close()
    refused(str(path), "is an HDF5 file, but not NIR")
    with pytest.raises(FileNotFoundError):
        snncore.from_nir(path.with_name("other.nir"), dt=DT)


def test_a_file_of_one_node(path):
    nir.write(path, nir.Scale(np.ones(3)))
    refused(path, "holds one Scale and no graph")


def edit(path, name, value=None):
    with h5py.File(path, "r+") as file:
        del file[name]
        if value is not None:
            file[name] = value


@pytest.mark.parametrize("kind", ["Hodgkin", "NIRNode", "EventData"])
def test_an_unknown_type_in_a_file(path, kind):
    edit(path, "node/nodes/lif/type", kind)
    refused(path, f"the node 'lif' of the unknown type '{kind}'")


def test_a_file_that_lacks_a_constant(path):
    edit(path, "node/nodes/lif/tau")
    refused(path, "holds no graph that nir .* can read.*tau")


def test_an_older_file_opens(path):
    for name in ("version", "node/nodes/lif/v_reset"):
        edit(path, name)
    edit(path, "node/nodes/input/shape", np.array([1, 4]))
    assert snncore.from_nir(path, dt=DT)(torch.ones(5, 2, 4)).shape == (5, 2, 3)


class Unknown(nir.NIRNode):
    def __init__(self):
        self.input_type = self.output_type = None


def changed(node, **fields):
    vars(node).update(fields)
    return node


def conv(**fields):
    return changed(nir.Conv2d((5, 5), uniform(0, 1, 3, 2, 3, 3), 1, 0, 1, 1, np.zeros(3)), **fields)


GRAPHS = {
    r"'n0' \(Unknown\) is of an unknown type": lambda: chain([4], Unknown()),
    r"'n1' \(LIF\) takes \[5\], but the node 'n0' \(Affine\) gives \[3\]": lambda: chain(
        [4], affine(3, 4), neuron("LIF", 5)
    ),
    r"'n0' \(Linear\) takes \[3\], but the node 'input'": lambda: chain([4], linear(3, 3)),
    r"'output' \(Output\) takes \[.\], but": lambda: graph(
        [4], "input a output, input output", a=linear(3, 4)
    ),
    r"'a' \(IF\) takes \[4\], but the node 'w'": lambda: graph(
        [4], "input a output, a w a", a=neuron("IF", 4), w=linear(3, 4)
    ),
    r"bias of \[2\]": lambda: chain([4], changed(affine(3, 4), bias=np.ones(2))),
    r"takes \[2, 5, 5\], but": lambda: chain([3, 5, 5], conv()),
    r"cannot take the \[2, 2, 2\]": lambda: chain([2, 2, 2], conv(input_shape=None)),
    r"has the stride \[1.5\]": lambda: chain([2, 5, 5], conv(stride=1.5)),
    "weight that is not all numbers": lambda: chain([1], nir.Linear(np.full((1, 1), np.nan))),
    "tau of 0": lambda: chain([4], changed(neuron("LI", 4), tau=np.zeros(4))),
    "delay of 1.5 steps at dt=0.001": lambda: chain([1], nir.Delay(np.array([1.5 * DT]))),
    "negative delay": lambda: chain([1], nir.Delay(np.array([-DT]))),
    "edge names 'lost'": lambda: graph([4], "input lost output"),
    "there twice": lambda: graph([4], "input output, input output"),
    "no input reaches the node '.'": lambda: graph(
        [4], "input output, a b a output", a=linear(4, 4), b=linear(4, 4)
    ),
    "no Input node": lambda: nir.NIRGraph({}, []),
    "needs a shape of whole numbers": lambda: chain([-1], linear(1, 1)),
}


@pytest.mark.parametrize("message", GRAPHS)
def test_a_faulty_graph(message):
    refused(GRAPHS[message](), message)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (lambda: nir.IF(np.ones(4), np.full(4, 0.2)), "r = 1.* Norse and sinabs .* pass dt=1"),
        (lambda: neuron("LI", 4), "tau of .*, below dt=0.25, so each step would overshoot"),
        (lambda: neuron("CubaLI", 4), "tau_syn of .*, below dt=0.25"),
    ],
)
def test_a_node_that_seems_written_for_another_dt(node, message):
    built, x = chain([4], node()), torch.rand(3, 2, 4)
    refused(built, rf"{message}.*metadata\['snncore_dt'\] = 0.25", dt=0.25)
    built.nodes["n0"].metadata["snncore_dt"] = 0.25
    expected = simulate(built, x, 0.25)
    assert expected.std() > 0
    torch.testing.assert_close(snncore.from_nir(built, dt=0.25)(x), expected)
    refused(built, "snncore_dt", dt=0.5)


def test_bad_arguments(path):
    for dt, error in [(0, ValueError), (float("nan"), ValueError), ("1e-4", TypeError)]:
        with pytest.raises(error, match="dt must be the seconds"):
            snncore.from_nir(path, dt=dt)
    with pytest.raises(TypeError, match="from_list"):
        snncore.from_nir(linear(2, 2), dt=DT)
    with pytest.raises(ValueError, match=r"shape \[T, batch, 4\], but got \[2, 4\]"):
        snncore.from_nir(path, dt=DT)(torch.ones(2, 4))


def test_without_the_extra_a_call_names_it_and_a_saved_network_opens(path):
    torch.save(snncore.from_nir(path, dt=DT), path)
    script = (
        "import sys; sys.modules['nir'] = None; import snncore, torch;"
        "print(torch.load(sys.argv[1], weights_only=False)); snncore.from_nir('a.nir', dt=1)"
    )
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert "Network(" in done.stdout
    assert done.stderr.strip().endswith('pip install "snncore[nir]"')

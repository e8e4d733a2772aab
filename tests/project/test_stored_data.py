"""Stored data opens: each folder in stored/ was written by that release, and is never rewritten.

Run this file to add a release's folder, and then test_stored_networks.py, test_docs.py and
test_released_plugins.py, which add theirs to it.
"""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

import snncore
from compiled_models import logged
from snncore.compat.spikingjelly import layer, neuron, surrogate
from snncore.nn.neuron import program_of
from snncore.testing.inputs import gated

STORED = Path(__file__).parents[1] / "stored"
X = (torch.arange(96.0).view(4, 4, 6) * 0.37).sin() + 1
SPIKES = X[0, :3, :5] > 1


def model(release=snncore.__version__):
    learned = {"tau": nn.Parameter(torch.linspace(1.5, 3, 6)), "v_threshold": torch.full((6,), 0.8)}
    parts = nn.ModuleDict(
        {
            "learned": snncore.LIF(**learned, initial={"v": torch.full((6,), 0.1)}),
            "plif": snncore.PLIF(1.7, surrogate=snncore.surrogate.ATan(3.0), v_reset=None),
            "narrow": snncore.IF(precision=snncore.Precision(storage=torch.bfloat16)),
            "normalized": snncore.NormNeuron(nn.BatchNorm1d(6), snncore.IF(stateful=True)),
            "compatible": snncore.optimize(
                nn.Sequential(
                    layer.SeqToANNContainer(nn.BatchNorm1d(6)),
                    neuron.MultiStepParametricLIFNode(1.2, surrogate_function=surrogate.Erf(1.5)),
                ),
                X,
            ),
        }
    )
    if release != "0.4.0":
        params = {
            "gain": nn.Parameter(torch.ones(6)),
            "surrogate": snncore.surrogate.ATan(strict=True),
        }
        parts["several"] = snncore.Neuron(gated, params, inputs=3)
    return parts


def results(function):
    x = X.clone().requires_grad_()
    later = (X[:, :1] / 2, X > 0.3) if getattr(function, "_input_count", 1) == 3 else ()
    spikes = function(x, *later)
    return [spikes.detach(), *torch.autograd.grad(spikes, x, X)]


def as_function(text):
    if "inputs 3" in text:
        given = ("nnn", [0.0, 0.9, 2.0], None, False, True, torch.tensor([4, 0, 2, 3]))
        return lambda x: torch.ops.snncore.scan_forward(text, [x, X[:, :1] / 2, X > 0.3], *given)[0]
    operands = ("nnnn", [0.0, 1.0, 0.0, 4.0])  # IF's start, threshold, reset and slope.
    return lambda x: torch.ops.snncore.scan_forward(text, [x], *operands, None, False, True)[0]


def write(folder):
    folder.mkdir()
    trained = model()
    with torch.no_grad():
        for tensor in (*trained.parameters(), *trained.buffers()):
            tensor += 0.05 if tensor.is_floating_point() else 1
    torch.save(trained.state_dict(), folder / "state_dict.pt")
    torch.save(trained, folder / "module.pt")
    torch.save(snncore.pack(SPIKES.half()), folder / "packed.pt")
    texts = [
        program_of(n, X.dtype).text for n in (snncore.IF(), trained["narrow"], trained["several"])
    ]
    (folder / "programs.txt").write_text("\n".join(texts) + "\n")
    expected = {name: results(part) for name, part in trained.items()}
    torch.save(
        expected | {"programs": [results(as_function(t)) for t in texts]}, folder / "expected.pt"
    )


@pytest.fixture(params=sorted(STORED.glob("*.*.*")), ids=lambda folder: folder.name)
def folder(request, quick_on_the_cpu):
    return request.param


def test_a_release_is_stored():
    assert (STORED / "0.4.0" / "module.pt").exists()


@pytest.mark.parametrize("file", ["module.pt", "state_dict.pt"])
def test_models(folder, file):
    loaded = torch.load(folder / file, weights_only=file != "module.pt")
    if file != "module.pt":
        state, loaded = loaded, model(folder.name)
        loaded.load_state_dict(state, strict=True)
    expected = torch.load(folder / "expected.pt")
    for name, part in loaded.items():
        assert 0 < expected[name][0].mean() < 1
        torch.testing.assert_close(results(part), expected[name])
    snncore.reset(loaded)
    with logged() as log:
        results(copy.deepcopy(loaded["compatible"]))
    assert log.fused


def test_torch_load_takes_the_classes_that_a_user_allows(folder):
    loaded = torch.load(folder / "module.pt", weights_only=False)["narrow"]
    torch.save(loaded, file := io.BytesIO())
    with torch.serialization.safe_globals(
        [snncore.IF, snncore.Precision, snncore.surrogate.Sigmoid]
    ):
        assert repr(torch.load(io.BytesIO(file.getvalue()))) == repr(loaded)
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(folder / "module.pt")
    assert not {"snncore.IF", "snncore.Precision"}.intersection(unknown)


def test_packed_spikes(folder):
    torch.testing.assert_close(snncore.unpack(torch.load(folder / "packed.pt")), SPIKES.half())


def test_program_texts(folder):
    texts = (folder / "programs.txt").read_text().splitlines()
    found = [results(as_function(text)) for text in texts]
    torch.testing.assert_close(found, torch.load(folder / "expected.pt")["programs"])


if __name__ == "__main__":
    write(STORED / snncore.__version__)

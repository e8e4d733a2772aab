import re
import shutil
import sys

import pytest
import torch
from matplotlib.image import imread

import spoken_digits
import streaming_digits
from compiled_models import slow

BACKENDS = ["triton", "cupy", "numba"] if torch.cuda.is_available() else ["numba"]


@pytest.mark.parametrize("name", BACKENDS)
@slow
def test_reaches_97_percent(tmp_path, capsys, monkeypatch, name):
    monkeypatch.setenv("SNN_BACKEND", name)
    assert spoken_digits.main(["--picture", str(tmp_path / "picture.png")]) >= 0.97
    printed = capsys.readouterr().out
    assert f"with the {name} backend" in printed
    assert re.search(r"^second\.neuron +0\.\d+ +\d+ of 128", printed, re.MULTILINE)
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


@slow
@pytest.mark.parametrize("name", BACKENDS[:2])
def test_recurrent_reaches_98_percent(tmp_path, monkeypatch, name):
    monkeypatch.setenv("SNN_BACKEND", name)
    assert spoken_digits.main(["--recurrent", "--picture", str(tmp_path / "picture.png")]) >= 0.98


@slow
@pytest.mark.filterwarnings("ignore:TensorFloat32")
def test_trains_under_torch_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("SNN_BACKEND", BACKENDS[0])
    torch.compiler.reset()
    arguments = ["--compile", "--epochs", "2", "--picture", str(tmp_path / "picture.png")]
    assert spoken_digits.main(arguments) >= 0.9


@pytest.mark.usefixtures("fast_auto")
def test_delays_move_while_their_width_falls_to_0(tmp_path, capsys, monkeypatch):
    network, widths = spoken_digits.Network(recurrent=False, delays=True), []
    network.second.linear.register_forward_pre_hook(lambda layer, _: widths.append(layer.width))
    before, load = network.copy_delays(), spoken_digits.load
    monkeypatch.setattr(spoken_digits, "Network", lambda *_: network)
    monkeypatch.setattr(
        spoken_digits,
        "load",
        lambda device: [data.take(torch.arange(240)) for data in load(device)],
    )
    spoken_digits.main(["--delays", "--epochs", "2", "--picture", str(tmp_path / "picture.png")])

    assert widths[0] == spoken_digits.MAX_DELAY / 2
    assert widths == sorted(widths, reverse=True)
    assert [layer.width for layer in network.delay_layers()] == [0, 0]
    for old, new in zip(before, network.copy_delays(), strict=True):
        assert (new - old).abs().mean() > 0.1
        assert 0 <= new.min() <= new.max() <= spoken_digits.MAX_DELAY
    assert re.search(r"Delays moved by 0\.[1-9]\d frames", capsys.readouterr().out)
    height, width, _ = imread(tmp_path / "picture.png").shape
    assert height > width / 2  # The delays take a second row of plots.


@slow
@pytest.mark.usefixtures("fast_auto")
@pytest.mark.parametrize("options", [[], ["--delays"]])
def test_a_stream_classifies_as_whole_recordings_do(options):
    streamed, whole = streaming_digits.main(["--epochs", "1", *options])
    assert whole > 0.8
    assert streamed == pytest.approx(whole, abs=0.01)


def test_it_says_so_when_torch_cannot_use_the_gpu(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(spoken_digits, "load", sys.exit)
    with pytest.raises(SystemExit):
        spoken_digits.main([])
    assert "cannot use this machine's GPU" in capsys.readouterr().out

"""On a stand-in for each kind of machine, the warning and `snncore info` lead somewhere."""

import logging
import sys
import tomllib
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import snn_numba
import snncore
from snn_cupy import compiler as cupy_compiler
from snn_triton import toolchain
from snncore import cli
from snncore.backends import advice, cuda_driver, discovery, selection
from snncore.backends.contract import Backend, Request

ROOT = Path(__file__).parents[2]
PLUGINS = ("triton", "cupy", "numba")
PIN = f"torch=={torch.__version__.partition('+')[0]}"


def forget():
    choices = (selection.choose, selection.first_accepting, selection.warn_once)
    for cached in (discovery.installed, snn_numba._cuda_problems, *choices):
        cached.cache_clear()


@pytest.fixture
def machine(monkeypatch, capsys):
    """Returns what a call on that machine's GPU warns of, and what `snncore info` prints."""

    def advice_on(platform="linux", plugins=PLUGINS, *, gpu="cuda", driver=13, **versions):
        has_cuda = gpu == "cuda"
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        forget()
        for name in {*PLUGINS} - {*plugins}:
            del discovery.installed()[name]
        assert all(entry.problems() for entry in discovery.installed().values())  # Imports them.
        snn_numba._cuda_problems.cache_clear()
        packages = {f"snn-{name}" for name in plugins} | {"triton"}
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            patch.setattr(sys, "platform", platform)
            patch.setattr(advice, "_is_installed", packages.__contains__)
            patch.setattr(cuda_driver, "major_version", lambda: driver)
            patch.setattr(torch.version, "cuda", versions.get("cuda"))
            patch.setattr(torch.version, "hip", versions.get("hip"))
            patch.setattr(torch.backends.mps, "is_available", lambda: gpu == "mps")
            patch.setattr(torch.cuda, "is_available", lambda: has_cuda)
            patch.setattr(torch.cuda, "device_count", lambda: 1)
            patch.setattr(torch.cuda, "get_device_name", lambda index: "a GPU")
            patch.setattr(torch.cuda, "get_device_capability", lambda _: versions.get("sm", (9, 0)))
            request = Request(torch.device(gpu or "cpu", 0), torch.float32, frozenset())
            selection.choose(selection.Preference("", "SNN_BACKEND"), request)
            cli.main(["info"])
        return "".join(str(each.message) for each in caught), capsys.readouterr().out

    yield advice_on
    forget()


@pytest.mark.parametrize("plugins", [(), ("triton",)])
def test_windows_is_sent_to_cupy(machine, monkeypatch, plugins):
    monkeypatch.setitem(sys.modules, "triton", None)
    for text in machine("win32", plugins, cuda="12.8"):
        assert f'pip install ".[cupy-cuda12]" ./plugins/snn_cupy {PIN}' in text
        assert "[triton]" not in text


def test_no_gpu_is_not_sent_to_cupy(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "pip install" not in machine(plugins=("triton", "numba"), gpu=None, driver=None)[1]


def test_a_backend_that_is_missing_names_its_own_plugin(monkeypatch):
    monkeypatch.delitem(discovery.installed(), "cupy")
    monkeypatch.setattr(advice, "_is_installed", lambda name: False)
    with pytest.raises(snncore.SnnError, match=r'"\.\[cupy-cuda1.\]" \./plugins/snn_cupy torch'):
        selection.find("CuPy")


def test_linux_is_sent_to_triton(machine):
    for text in machine(plugins=(), cuda="13.0"):
        assert f'pip install ".[triton]" ./plugins/snn_triton {PIN}' in text


@pytest.mark.parametrize("plugins", [("numba",), PLUGINS])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("ROCm", {"hip": "7.0"}), ("Apple's GPUs", {"platform": "darwin", "gpu": "mps"})],
)
def test_other_gpus_are_told_that_only_the_loop_runs(machine, plugins, name, settings):
    for text in machine(plugins=plugins, driver=None, **settings):
        assert f"no kernels for {name}, so only the loop runs there" in text
        assert "pip install" not in text


def test_a_cuda_12_driver_refuses_each_compiler_of_cuda_13(machine, monkeypatch):
    monkeypatch.setattr(toolchain, "ptxas", lambda architecture: SimpleNamespace(version="13.1"))
    monkeypatch.setattr(cupy_compiler, "compiler_version", lambda name: "(13, 0)")
    monkeypatch.setattr("snn_numba.gpu.compiler_versions", lambda: ("0.30", (2, 0), (13, 0)))
    for text in machine(cuda="12.8", driver=12):
        assert text.count("is of CUDA 13, and the driver of CUDA 12") == 3
        assert f'uninstall cupy-cuda13x, then pip install "snncore[cupy-cuda12]" {PIN}' in text
        assert f'pip install "snncore[numba-cuda12]" {PIN}' in text


def test_a_gpu_that_cuda_13_has_dropped(machine, monkeypatch):
    monkeypatch.setattr(cupy_compiler, "compiler_version", lambda name: "(13, 0)")
    for text in machine(plugins=("cupy",), cuda="12.6", sm=(7, 0)):
        assert "NVRTC 13 cannot compile for sm_70: run pip uninstall cupy-cuda13x" in text


@pytest.mark.parametrize(
    ("cuda", "cure"), [("13.0", 'pip install "torch<2.11"'), (None, "a build for CUDA 12")]
)
def test_a_torch_that_cannot_use_the_driver(machine, cuda, cure):
    assert cure in machine(plugins=(), gpu=None, cuda=cuda, driver=12)[1]


def test_a_compilers_failure_is_one_short_warning(add_backend, quick_kernels, caplog):
    class Verbose(Backend):
        name, api_version, priority = "verbose", 1, 99

        def build(self, job):
            raise RuntimeError(
                f"It failed.\n/tmp/{job.neurons}.cu(7): error: no way\n" + "ptx\n" * 999
            )

    layer = snncore.LIF(backend=f"{add_backend(Verbose())},reference")
    with caplog.at_level(logging.INFO, "snncore"), pytest.warns(RuntimeWarning) as caught:
        layer(torch.ones(2, 3)), layer(torch.ones(2, 4))
    (warning,) = caught
    assert "error: no way" in str(warning.message)
    assert len(str(warning.message)) < 300
    assert caplog.text.count("ptx") >= 999


def test_no_default_extra_names_what_torch_pins():
    def project(folder):
        return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]

    assert not any("triton" in each for each in project("plugins/snn_triton")["dependencies"])
    assert project(".")["optional-dependencies"]["numba"] == ["snn-numba[cuda]"]
    for each in project("plugins/snn_numba")["optional-dependencies"]["cuda"]:
        assert not any(pin in each.partition(";")[0] for pin in ("==", "[cu1"))

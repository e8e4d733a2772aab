"""Choosing a backend, with small plugins that the tests install."""

import os
import subprocess
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import snncore
from snncore import cli
from snncore.backends import discovery, selection
from snncore.plugin import Request
from snncore.testing.oracle import assert_matches, fatigue, fatigue_params, uniform

X = torch.ones(2, 3)
OURS = ["triton", *["cupy"] * torch.cuda.is_available(), "numba", "reference"]
PLUGIN = """
import torch
from snncore.backends.reference import ReferenceBackend
from snncore.plugin import OPERATIONS, Backend, hookimpl

class Mine(Backend):
    name, api_version, priority, built = "mine", 1, 100, []
    def build(self, job):
        self.built.append(job)
        return ReferenceBackend().build(job)

@hookimpl
def snncore_backends():
    return [Mine()]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def forget():
        sys.modules.pop("my_plugin", None)
        for cached in (discovery.installed, selection.choose, selection.warn_once):
            cached.cache_clear()

    def install(change=""):
        (tmp_path / "my_plugin.py").write_text(PLUGIN + textwrap.dedent(change))
        info = tmp_path / "my_plugin-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: my-plugin\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("[snncore]\nmine = my_plugin\n")
        monkeypatch.syspath_prepend(tmp_path)
        forget()

    yield install
    forget()


def chosen(**options):
    return snncore.explain(snncore.LIF(**options), X).backend


def test_plugin_runs_both_passes(install):
    install()
    assert snncore.available_backends() == ["mine", *OURS]
    assert_matches(fatigue, uniform(37, 3, 5), fatigue_params(5), {"v": uniform(3, 1)}, ["h"])
    assert [job.plan.backward for job in sys.modules["my_plugin"].Mine.built] == [False, True]


def test_order_of_authority(install, monkeypatch):
    install()
    assert chosen() == "mine"
    monkeypatch.setenv("SNN_BACKEND", " Reference ")
    assert chosen() == "reference"
    with snncore.use_backend("mine"):
        assert chosen() == "mine"
        assert chosen(backend="reference") == "reference"
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(chosen).result() == "reference"
    assert chosen() == "reference"
    assert chosen(backend="") == chosen(backend="AUTO") == "mine"


def test_unknown_name(monkeypatch):
    with (
        pytest.raises(snncore.BackendError, match="use_backend names 'x'"),
        snncore.use_backend("x"),
    ):
        pass
    monkeypatch.setenv("SNN_BACKEND", "cuda")
    with pytest.raises(snncore.BackendError, match=r"SNN_BACKEND names 'cuda'.*reference"):
        snncore.LIF()(X)


def test_refusal_lists_every_reason(install):
    install("Mine.devices, Mine.dtypes = ('mps',), (torch.half,); Mine.operations -= {'sigmoid'}")
    choice = snncore.explain(snncore.LIF(backend="mine, reference"), X)
    assert choice.backend == "reference"
    assert len(choice.refused["mine"]) == 3
    assert chosen(backend="mine") is None
    with pytest.raises(snncore.BackendError, match=r"(?s)on cpu.*float32.*sigmoid.*'auto'"):
        snncore.LIF(backend="mine")(X)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("import not_installed", "ModuleNotFoundError: No module named 'not_installed'"),
        ("Mine.api_version = 99", "plugin API 99"),
        ("snncore_backend = snncore_backends; del snncore_backends", "unknown hook"),
        ("del snncore_backends", "provides no backend"),
        ("import abc; del Mine.build; abc.update_abstractmethods(Mine)", "abstract"),
        ("Mine.name = 'reference'", "already has the name"),
        ("Mine.problems = lambda self, device_type: 1 / 0", "ZeroDivisionError"),
    ],
)
def test_broken_plugin_is_listed_and_harms_no_other(install, capsys, change, reason):
    install(change)
    assert snncore.available_backends() == OURS
    assert snncore.IF()(X).sum() == 6
    cli.main(["info"])
    listing = capsys.readouterr().out
    assert "(my-plugin 1.0): unusable" in listing
    assert reason in listing


def test_failed_compile_raises_if_named_and_else_warns_once(install):
    install("Mine.build = lambda self, job: 1 / 0")
    layer = snncore.Neuron(lambda x: x * 1.234, backend="mine")
    with pytest.raises(snncore.BackendError, match="failed to compile: ZeroDivisionError"):
        layer(X)
    layer.backend = None
    with pytest.warns(RuntimeWarning, match="(?s)fell back.*ZeroDivisionError") as caught:
        results = [layer(X), layer(X[:1])]
    assert len(caught) == 1
    assert torch.equal(results[0], X * 1.234)


def test_auto_warns_once_when_a_gpu_falls_to_the_reference(install):
    install()
    request = Request(torch.device("cuda", 0), torch.float32, frozenset())
    for name in ("mine", "triton", "cupy", "numba"):
        discovery.installed()[name].backend.dtypes = ()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for text in ("reference", "", ""):
            selection.choose(selection.Preference(text, "backend"), request)
    assert ["slow reference" in str(warning.message) for warning in caught] == [True]


def run_python(*arguments):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


def test_no_backend_library_is_imported_before_it_is_used():
    program = """
import sys, torch, snncore
snncore.LIF(backend="reference")(torch.ones(2, 3))
print([name for name in ("triton", "cupy", "numba", "torch._dynamo") if name in sys.modules])
"""
    assert run_python("-c", program) == "[]\n"


def test_info_without_a_gpu():
    listing = run_python("-m", "snncore", "info")
    assert f"torch {torch.__version__}" in listing
    assert "sees no GPU" in listing
    assert "On cpu, auto chooses " in listing
    assert "reference (built in): usable" in listing
    assert "float32, float16, bfloat16, float64" in listing

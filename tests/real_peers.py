"""The real SpikingJelly in three versions. They share a name, so one is importable at a time."""

import contextlib
import importlib.metadata
import importlib.util
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from snncore.nn.layer import companion_of

OLDEST, OLD, NEW = "0.0.0.0.12", "0.0.0.0.14", "2.0.0"
ACTIVATION_BASED = [(OLD, "activation_based"), (NEW, "activation_based")]
EVERY_API = [(OLDEST, "clock_driven"), (OLD, "clock_driven"), *ACTIVATION_BASED]
_imported = defaultdict(dict)
_entered = [NEW]  # A plain import gets that one. It registers ops, so it can be imported only once.


def _take_modules():
    if dynamo := sys.modules.get("torch._dynamo.symbolic_convert"):
        # It remembers modules by their names, also in the globals of what it has compiled.
        dynamo._import_module.cache_clear()
        for name in [name for name in sys.modules if name.startswith(("test", "snncore", "loop"))]:
            known = vars(sys.modules[name])
            for alias in [key for key in known if key.startswith("__import_spikingjelly")]:
                del known[alias]
    names = [name for name in sys.modules if name.partition(".")[0] == "spikingjelly"]
    return {name: sys.modules.pop(name) for name in names}


def _switch(old, new):
    if old != new:
        _imported[old] = _take_modules()
        sys.modules.update(_imported[new])


@contextlib.contextmanager
def spikingjelly(version, api):
    folder = Path(__file__).parents[1] / "build" / f"spikingjelly-{version}"
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        assert importlib.metadata.version("spikingjelly") == version, "`make test` installs it"
        _switch(_entered[-1], version)
        _entered.append(version)
        try:
            with warnings.catch_warnings(action="ignore"):
                names = ("neuron", "surrogate", "functional", "layer")
                modules = {n: importlib.import_module(f"spikingjelly.{api}.{n}") for n in names}
            yield SimpleNamespace(version=version, api=api, **modules)
        finally:
            current = _entered[-1]  # Fixtures may end in any order.
            del _entered[1 + _entered[1:].index(version)]
            _switch(current, _entered[-1])


def fixture(name, apis):
    def use(request):
        with spikingjelly(*request.param) as library:
            yield library

    return pytest.fixture(use, name=name, params=apis, ids=["-".join(api) for api in apis])


def import_model(module):
    return import_part(f"model.{module}")


def import_part(module):
    """SpikingJelly's models and monitors import libraries that they use only for data and logs."""
    unused = {
        "h5py": [],
        "tensorboard": [],
        "torchvision": ["models", "models.utils", "datasets", "datasets.utils", "transforms"],
    }
    absent = [name for name in unused if not importlib.util.find_spec(name)]
    names = [*absent, *(f"{name}.{inner}" for name in absent for inner in unused[name])]
    names += ["torch.utils.tensorboard"] * ("tensorboard" in absent)
    stand_ins = {name: mock.MagicMock(DatasetFolder=object) for name in names}
    importlib.import_module("torch._dynamo")  # It would look into them.
    sys.modules.update(stand_ins)
    try:
        return importlib.import_module(f"spikingjelly.activation_based.{module}")
    finally:
        for stand_in in stand_ins:
            del sys.modules[stand_in]


def is_converted(module):
    return companion_of(module) is not module


def currents(*shape, device="cpu", dtype=torch.float64):
    return (2.5 * torch.rand(*shape, dtype=dtype) - 0.4).to(device).requires_grad_()


def with_gradients(results, leaves):
    """The results, then the gradient of a fixed mix of them all."""
    generator = torch.Generator().manual_seed(1)
    loss = sum((r * torch.randn(r.shape, generator=generator).to(r)).sum() for r in results)
    return [*results, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_same(ours, theirs, tolerance=1e-9):
    """The first of each is the spikes, which must be equal and not all alike."""
    assert ours[0].float().std() > 0
    assert torch.equal(ours[0].double(), theirs[0].double())
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_dtype=False)

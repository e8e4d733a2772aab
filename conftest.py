import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports Triton.
os.environ.pop("SNN_BACKEND", None)
os.environ.setdefault("SNN_CACHE_DIR", os.path.join(os.path.dirname(__file__), "build", "kernels"))
torch.set_num_threads(1)  # pytest-xdist already fills the cores.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Named, not discovered, so that a missing backend fails its tests.
KERNEL_BACKENDS = ["triton", "cupy", "numba"] if HAS_GPU else ["triton", "numba"]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU: run `make test-gpu` on one"))


def _in_a_large_frame(run):
    run()


# CPython maps its frames in small blocks, and unmaps one whenever a call returns out of it. Numba's
# compiler does that all the time. This frame gets a large block, half of which is left for those.
_in_a_large_frame.__code__ = _in_a_large_frame.__code__.replace(co_stacksize=1 << 15)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    item.runtest = functools.partial(_in_a_large_frame, item.runtest)


@pytest.fixture(autouse=True, scope="session")
def _numba_remembers_its_typing():
    """Numba resolves each `+` of each kernel anew, which is a fifth of its time to compile."""
    from numba import types

    resolve, known = types.Function.get_call_type, {}
    scalars = (types.Number, types.Boolean, types.CPointer)

    def remembering(function, context, args, kws):
        if kws or not all(isinstance(arg, scalars) for arg in args):
            return resolve(function, context, args, kws)
        if (key := (id(function), context, *args)) not in known:
            known[key] = function, resolve(function, context, args, kws)
        return known[key][1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(types.Function, "get_call_type", remembering)
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


def _use(request):
    import snncore

    with snncore.use_backend(request.param):
        yield request.param


backend = pytest.fixture(_use, params=["reference", *KERNEL_BACKENDS], name="backend")
kernel_backend = pytest.fixture(_use, params=KERNEL_BACKENDS, name="kernel_backend")


@pytest.fixture
def fast_auto(monkeypatch):
    """With no GPU, `auto` would pick Triton's interpreter, which is too slow for a network."""
    monkeypatch.setenv("SNN_BACKEND", "auto" if HAS_GPU else "numba")


@pytest.fixture
def add_backend(monkeypatch):
    """Makes a backend object available under its name, for one test."""
    from snncore.backends import discovery

    def add(backend):
        entry = discovery.Installed(backend.name, "a test", backend)
        monkeypatch.setitem(discovery.installed(), backend.name, entry)
        return backend.name

    return add


@pytest.fixture
def quick_kernels(add_backend, monkeypatch):
    """For tests of many programs. With no GPU, it follows each kernel's plan with torch."""
    from snncore.backends.reference import ReferenceBackend

    class Planned(ReferenceBackend):
        name = "planned"

    monkeypatch.setenv("SNN_BACKEND", "auto" if HAS_GPU else add_backend(Planned()))

import collections
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest_plugins = ["overheads"]

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports Triton.
os.environ.pop("SNN_BACKEND", None)
os.environ.setdefault("SNN_CACHE_DIR", os.path.join(os.path.dirname(__file__), "build", "kernels"))
torch.set_num_threads(1)  # pytest-xdist already fills the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Likewise for the processes that tests start.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Named, not discovered, so that a missing backend fails its tests.
# Numba takes a second to compile a CPU kernel, and Triton's interpreter takes the same way through
# the core. So with no GPU, a test of the core meets Numba under `-m long`, or if it is `quick`.
_NUMBA_ON_A_CPU = pytest.param("numba", marks=pytest.mark.long)
KERNEL_BACKENDS = ["triton", "cupy", "numba"] if HAS_GPU else ["triton", _NUMBA_ON_A_CPU]


def _is_usual(item):
    return item.get_closest_marker("quick") or not item.get_closest_marker("long")


def pytest_collection_modifyitems(items):
    cases = collections.Counter()
    for item in items:
        if item.get_closest_marker("thinned") and not HAS_GPU and _is_usual(item):
            cases[item.function] += 1
            if cases[item.function] % 3 != 1:
                item.own_markers[:] = [each for each in item.own_markers if each.name != "quick"]
                item.add_marker(pytest.mark.long)
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU: run `make test-gpu` on one"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_hook_left():
    """In torch 2.11, an export that raises leaves a global hook, at which Dynamo breaks graphs."""
    yield
    torch.nn.modules.module._global_buffer_registration_hooks.clear()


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
def quick_on_the_cpu(add_backend, monkeypatch):
    """Follows each kernel's plan with torch. Stored data runs on the CPU even beside a GPU."""
    from snncore.backends.reference import ReferenceBackend

    class Planned(ReferenceBackend):
        name = "planned"

    monkeypatch.setenv("SNN_BACKEND", add_backend(Planned()))


@pytest.fixture
def quick_kernels(request, monkeypatch):
    """For tests of many programs, which would take long to compile or interpret with no GPU."""
    if HAS_GPU:
        monkeypatch.setenv("SNN_BACKEND", "auto")
    else:
        request.getfixturevalue("quick_on_the_cpu")

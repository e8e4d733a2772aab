"""Which path a recurrent layer takes, and what only a GPU can show."""

import copy
import warnings

import pytest
import torch

import snncore
from snncore.backends.cuda_driver import LaunchRefused
from snncore.backends.reference import ReferenceBackend
from snncore.codegen.recurrent import launcher, ptx_writer, tiling
from snncore.testing.oracle import assert_close, uniform
from snncore.testing.recurrence import on_grid

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
PERSISTENT = "triton" if torch.cuda.is_available() else "numba"


def make(size, device, backend=None, dtype=torch.float32):
    layer = snncore.Recurrent(snncore.LIF(backend=backend), size)
    layer.weight = torch.nn.Parameter(on_grid(size, size, device, dtype))
    return layer


def train(layer, x):
    x = x.detach().requires_grad_()
    spikes = layer(x)
    return spikes.detach(), *torch.autograd.grad(spikes, [x, layer.weight], x.detach())


def assert_same_as_the_loop(layer, x, found=None):
    plain = copy.deepcopy(layer)
    plain.backend = "reference"
    found, expected = found or train(layer, x), train(plain, x)
    assert torch.equal(found[0], expected[0])
    assert expected[0].any()
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


class Older(ReferenceBackend):
    name, priority = "older", 99

    def __init__(self):
        self.launches = 0

    def build(self, job):
        kernel = super().build(job)

        def run(*arguments):
            self.launches += 1
            kernel.run(*arguments)

        return kernel._replace(run=run)


def test_auto_looks_for_a_persistent_kernel_and_a_name_is_obeyed(add_backend, device, monkeypatch):
    older, x = Older(), uniform(7, 3, 24, high=3, device=device)
    installed = snncore.backends.selection.installed
    ranked = {add_backend(older): installed()["older"], **installed()}
    monkeypatch.setattr(snncore.backends.selection, "installed", lambda: ranked)
    for cached in (snncore.backends.selection.choose, snncore.backends.selection.first_accepting):
        monkeypatch.setattr(snncore.backends.selection, cached.__name__, cached.__wrapped__)
    for backend, path, launches in (
        ("auto,", "persistent", 0),
        (f"older,{PERSISTENT}", "general", 14),
    ):
        layer = make(24, device, backend)
        choice = snncore.explain(layer, x)
        assert (choice.backend, choice.path) == ("older" if launches else PERSISTENT, path)
        assert_same_as_the_loop(layer, x)
        assert older.launches == launches
    assert choice.reason == "older: it has no persistent kernel"


def test_large_weights_take_the_general_path(device):
    size = 3000 if device.type == "cuda" else 520
    layer = snncore.Recurrent(snncore.LIF(backend=PERSISTENT), 1)
    layer.size, layer.weight = size, torch.nn.Parameter(on_grid(size, size, device))
    x = uniform(4, 3, size, high=3, device=device)
    choice = snncore.explain(layer, x)
    assert (choice.backend, choice.path) == (PERSISTENT, "general")
    assert f"the weights of {size} neurons" in choice.reason
    assert_same_as_the_loop(layer, x)


def test_explain_of_a_loop_and_of_a_refusal():
    x = torch.zeros(2, 2, 4)
    assert snncore.explain(make(4, "cpu", "reference"), x).path == "loop"
    assert snncore.explain(make(4, "cpu", "cupy"), x)[::2] == (None, None)


def test_a_persistent_kernel_that_cannot_run_gives_way(add_backend, device):
    class Failing(Older):
        name = "failing"

        def recurrent_refusals(self, job):
            return []

        def build(self, job):
            if isinstance(job, snncore.plugin.RecurrentJob):
                raise RuntimeError("no room")
            return super().build(job)

    layer = make(8, device, add_backend(Failing()))
    with pytest.warns(RuntimeWarning, match="(?s)general path.*no room"):
        assert_same_as_the_loop(layer, uniform(4, 3, 8, high=3, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cupy", "numba"])
@pytest.mark.parametrize("shape", [(9, 130, 128), (9, 40, 360), (9, 70, 1024)], ids=str)
def test_a_cuda_graph_replays_on_new_data(device, backend, shape):
    layer, x = make(shape[2], device, backend), torch.zeros(shape, device=device)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(layer, x)
    with torch.cuda.graph(graph, stream=stream):
        found = train(layer, x)
    for _ in range(2):
        x.uniform_(0, 3)
        graph.replay()
        assert_same_as_the_loop(layer, x, found)


@pytest.mark.gpu
def test_kernels_that_fill_the_gpu_run_beside_each_other_and_beside_other_work(device):
    layers = [make(1024, device), make(1024, device), make(512, device)]
    inputs = [uniform(60, 128, layer.size, high=3, device=device) for layer in layers]
    expected = [train(*pair) for pair in zip(layers, inputs, strict=True)]
    streams, busy = (
        [torch.cuda.Stream(priority=-k) for k in range(3)],
        torch.rand(4096, 4096).cuda(),
    )
    torch.cuda.synchronize()
    found = []
    for _ in range(20):
        busy @ busy
        for stream, layer, x in zip(streams, layers, inputs, strict=True):
            with torch.cuda.stream(stream):
                found.append(train(layer, x))
    torch.cuda.synchronize()
    for results, wanted in zip(found, expected * 20, strict=True):
        assert all(map(torch.equal, results[:2], wanted))


@pytest.mark.gpu
def test_blocks_that_could_not_all_be_resident_are_never_launched(device, monkeypatch):
    limits = launcher.limits_of(device)

    def too_many(job):
        larger = limits._replace(processors=1 << 20, has_clusters=False)
        found = tiling.candidates(tiling.Problem.of(job), larger)
        return max(found, key=lambda each: each.blocks)

    monkeypatch.setattr(ptx_writer, "choose_tiling", too_many)
    with pytest.warns(RuntimeWarning, match="cannot hold all the blocks"):
        assert_same_as_the_loop(make(250, device), uniform(3, 999, 250, high=3, device=device))


@pytest.mark.gpu
def test_float32_follows_the_matmul_precision(device):
    layer = snncore.Recurrent(snncore.Neuron(lambda x: x), 64).to(device)
    x = torch.randn(2, 8, 64, device=device)
    exact, errors = x[1].double() + x[0].double() @ layer.weight.double().t(), {}
    for precision in ("high", "highest"):  # The last is torch's default.
        torch.set_float32_matmul_precision(precision)
        errors[precision] = (layer(x)[1] - exact).norm() / exact.norm()
    assert errors["highest"] < 3e-7 < errors["high"] < 3e-4


@pytest.mark.gpu
def test_offsets_past_32_bits(device):
    """The loop gets only the last sample, since samples do not depend on each other."""
    layer = make(128, device, dtype=torch.bfloat16)
    x = torch.empty(4200, 4096, 128, device=device, dtype=torch.bfloat16).uniform_(0, 3)
    with torch.no_grad():
        last, layer.backend = layer(x)[:, -1:], "reference"
        assert torch.equal(last, layer(x[:, -1:]))


def test_a_refused_launch_takes_the_general_path_for_that_call(device, add_backend):
    attempts = []

    def refuse(*arguments):
        attempts.append(arguments)
        raise LaunchRefused("too large")

    class Refused(ReferenceBackend):
        name = "refused"

        def recurrent_refusals(self, job):
            return []

        def build(self, job):
            is_persistent = isinstance(job, snncore.plugin.RecurrentJob)
            return snncore.plugin.Kernel(refuse) if is_persistent else super().build(job)

    layer = make(8, device, add_backend(Refused()))
    x = uniform(4, 3, 8, high=3, device=device)
    with pytest.warns(RuntimeWarning, match="(?s)general path.*too large"):
        found = [train(layer, x) for _ in range(2)]
    assert_same_as_the_loop(layer, x, found[1])
    assert len(attempts) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("size", [360, 1536])
def test_a_stream_that_has_a_part_of_the_gpu(size, device):
    from torch.cuda.green_contexts import GreenContext

    layer = make(size, device, dtype=torch.bfloat16)
    x = uniform(4, 64, size, high=3, device=device, dtype=torch.bfloat16)
    with torch.no_grad():
        torch.cuda.synchronize()
        context = GreenContext.create(num_sms=16, device_id=0)
        with torch.cuda.stream(context.Stream()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "snncore fell back to the general path")
            found = layer(x)
        torch.cuda.synchronize()
        assert torch.equal(found, layer(x))

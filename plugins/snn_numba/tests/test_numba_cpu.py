import collections
import mmap
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import snncore
from snn_numba import cpu, memory, threads
from snn_numba.writers import CpuWriter
from snncore.testing import training_jobs
from snncore.testing.oracle import assert_matches, fatigue, fatigue_params, uniform

LAYER = snncore.LIF(backend="numba")


@pytest.fixture
def torch_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 3])
def test_uses_as_many_threads_as_torch(torch_threads, count):
    torch_threads(count)
    together, tiles, seen = threading.Barrier(count, timeout=30), [], set()

    def run(first, last):
        together.wait()
        tiles.extend(range(first, last))
        seen.add(threading.current_thread())

    threads.run_tiles(run, 50, work=1 << 30)
    assert (sorted(tiles), len(seen)) == ([*range(50)], count)


def test_other_threads_take_over_from_a_slow_one(torch_threads):
    torch_threads(2)
    others_are_done = threading.Event()

    def run(first, last):
        if first == 0:
            assert others_are_done.wait(30)
        elif last == 8:
            others_are_done.set()
        assert last - first == 1

    threads.run_tiles(run, 8, work=1 << 30)


def test_it_waits_for_a_share_that_a_failed_submit_has_queued(torch_threads, monkeypatch):
    torch_threads(2)
    has_begun, finished = threading.Event(), []

    class Exhausted:
        def submit(self, work):
            threading.Thread(target=work).start()
            assert has_begun.wait(30)
            raise RuntimeError("can't start new thread")

    def run(first, last):
        if first == 0:
            has_begun.set()
            time.sleep(0.1)
        finished.append(first)

    monkeypatch.setattr(threads, "_pool", Exhausted)
    threads.run_tiles(run, 2, work=1 << 30)
    assert sorted(finished) == [0, 1]


def test_small_work_stays_on_the_calling_thread(torch_threads):
    torch_threads(4)
    seen = []
    threads.run_tiles(lambda *share: seen.append(threading.current_thread()), 12, work=1000)
    assert seen == [threading.current_thread()]


@pytest.mark.parametrize("batch_outermost", [False, True])
def test_many_tiles_on_several_threads(torch_threads, batch_outermost):
    torch_threads(3)
    x = uniform(19, 19, 7, 613)
    with snncore.use_backend("numba"):
        assert_matches(fatigue, x.transpose(0, 1) if batch_outermost else x, fatigue_params(7, 1))


def test_python_threads(torch_threads):
    torch_threads(2)
    inputs = list(2 * torch.rand(8, 4, 100_000))
    with ThreadPoolExecutor(4) as pool:
        for spikes, x in zip(pool.map(LAYER, inputs), inputs, strict=True):
            assert torch.equal(spikes, snncore.LIF(backend="reference")(x))


class Encoder(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs = 2 * torch.rand(2, 4, 100_000)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        torch.set_num_threads(2)  # Workers start with one, which would never reach the pool.
        spikes = LAYER(self.inputs[index])
        torch.set_num_threads(1)
        return spikes


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers(torch_threads):
    torch_threads(2)
    data = Encoder()
    expected = [LAYER(x) for x in data.inputs]  # Starts the pool, which the workers inherit dead.
    loader = torch.utils.data.DataLoader(
        data, None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert all(torch.equal(a, b) for a, b in zip(loader, expected, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_passes_are_simd(dtype):
    x = torch.empty(20, 4096, dtype=dtype, device="meta")
    for job in training_jobs(LAYER, x, torch.device("cpu")):
        code = str(cpu.optimized_ir(job, CpuWriter(job).write()))
        assert re.search(rf"{'fdiv' if job.plan.backward else 'fmul'} <\d+ x float>", code)


@pytest.mark.parametrize(("batch", "size"), [(1, 70), (5, 19)])
def test_a_recurrent_layer_that_ends_inside_a_panel(batch, size):
    x, found = 2 * uniform(9, batch, size, dtype=torch.float64), []
    for backend in ("numba", "reference"):
        torch.manual_seed(0)
        layer = snncore.Recurrent(snncore.LIF(backend=backend), size).double()
        found.append([y := layer(x), *torch.autograd.grad(y.square().sum(), layer.weight)])
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


def test_fast_exponential_over_its_whole_range():
    class Exponential(snncore.Surrogate):
        def derivative(self, u):
            return u.exp()

    ends = torch.tensor([-torch.inf, -1e30, -200, 89, 1e30, torch.inf, torch.nan])
    u = torch.cat([torch.linspace(-86, 88.7, 100_001), ends]).unsqueeze(0).requires_grad_()
    layer = snncore.Neuron(lambda x, *, f: f(x), {"f": Exponential()}, backend="numba")
    (slope,) = torch.autograd.grad(layer(u).sum(), u)
    torch.testing.assert_close(slope, u.detach().exp(), rtol=5e-7, atol=0, equal_nan=True)


def test_large_output_is_reused_only_after_its_last_view_is_gone():
    layer, x = snncore.IF(backend="numba"), torch.ones(2, 1 << 20)
    view = layer(x)[0]
    address, other = view.data_ptr(), layer(x - 1)
    assert (view.min(), other.max()) == (1, 0)
    del view
    assert layer(x).data_ptr() == address


def test_a_python_that_lacks_the_names_of_madvise_frees_outputs_in_silence(monkeypatch):
    for name in ("MADV_FREE", "MADV_HUGEPAGE"):
        monkeypatch.delattr(mmap, name, raising=False)
    monkeypatch.setattr(sys, "unraisablehook", (unraised := []).append)
    monkeypatch.setattr(memory, "_spare", collections.deque())
    assert memory.empty([1 << 21], [1], torch.float32).fill_(1).sum() == 1 << 21
    assert (len(memory._spare), unraised) == (1, [])

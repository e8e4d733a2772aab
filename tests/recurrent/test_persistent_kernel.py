"""The persistent GPU kernel in every kind of tiling: on a GPU, or else in a simulator."""

import random
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pairwise
import snncore
from ptx_simulator import SimulatedGpu
from snncore import testing
from snncore.codegen.recurrent import ptx_writer, tiling
from snncore.runtime.call_cache import CallCache
from snncore.testing.oracle import fatigue, fatigue_params, uniform
from snncore.testing.recurrence import assert_matches_loop, on_grid

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
HAS_GPU = torch.cuda.is_available()
BACKENDS = ["triton", "cupy"] if HAS_GPU else ["simulated"]
CASES = [
    case for case in testing.cases(inputs=True, noise=True) if case.name.startswith("recurrent")
]
CASES = [case for case in CASES if "float64" not in case.name]
CARDS = {
    "A100": tiling.Limits(80, 108, 163 << 10, False),
    "RTX 3060": tiling.Limits(86, 28, 99 << 10, False),
    "RTX 4090": tiling.Limits(89, 128, 99 << 10, False),
    "H100": tiling.Limits(90, 132, 227 << 10, True),
}


@pytest.fixture
def tile_with(add_backend, monkeypatch):
    """Makes each job take the tiling that a function picks from its candidates."""
    monkeypatch.setattr(CallCache, "of", lambda *_: CallCache())
    add_backend(SimulatedGpu())

    def install(pick, processors):
        limits = tiling.limits_of(torch.device("cuda", 0))._replace(processors=processors)

        def choose(job):
            chosen.append(pick(list(tiling.candidates(tiling.Problem.of(job), limits))))
            return chosen[-1]

        chosen = []
        monkeypatch.setattr(ptx_writer, "choose_tiling", choose)
        return chosen

    return install


@pytest.mark.parametrize(("name", "case"), pairwise.matrix(BACKENDS, CASES))
def test_conformance_in_any_tiling(tile_with, device, name, case):
    chosen = tile_with(random.Random(case.name).choice, processors=26)
    case.run(name, device)
    assert chosen


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("exchange", ["block", "cluster", "grid"])
def test_many_samples_in_a_thread_and_weights_in_shared_memory(
    tile_with, device, name, dtype, exchange
):
    if exchange == "cluster" and not tiling.limits_of(device).has_clusters:
        pytest.skip("this GPU has no clusters")

    def pick(tilings):
        return max(
            (each for each in tilings if each.exchange == exchange),
            key=lambda each: (each.spilled > 0, each.tiles > 1, each.elements, each.ranks),
        )

    size = 122 if exchange == "block" and dtype == torch.float32 else 202
    chosen, x = tile_with(pick, 3), uniform(3, 27, size, high=1.5, device=device, dtype=dtype)
    params = fatigue_params(size, device=device) | {"recurrent": on_grid(size, size, device, dtype)}
    with snncore.use_backend(name):
        assert_matches_loop(fatigue, x, params)
    assert all(each.spilled and each.elements > 1 for each in chosen)


def _divided(x, v, *, tau, surrogate):
    h = v + x / tau
    s = surrogate(h - 1)
    return s, h * (1 - s.detach())


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("size", [35, 42])
@pytest.mark.parametrize("exchange", ["block", "cluster", "grid"])
def test_padding_that_divides_by_zero_reaches_no_neuron(tile_with, device, name, size, exchange):
    if exchange == "cluster" and not tiling.limits_of(device).has_clusters:
        pytest.skip("this GPU has no clusters")
    tile_with(lambda tilings: next(each for each in tilings if each.exchange == exchange), 26)
    weight = on_grid(size, size, device, torch.float32)
    params = {"tau": torch.full((size,), 2.0, device=device), "recurrent": weight}
    params["surrogate"] = snncore.surrogate.ATan()
    with snncore.use_backend(name):
        assert_matches_loop(_divided, uniform(4, 3, size, high=3, device=device), params)


@settings(max_examples=200)
@given(
    card=st.sampled_from(list(CARDS.values())),
    sizes=st.tuples(
        st.integers(1, 3000), st.integers(1, 2100), st.integers(1, 3), st.integers(1, 3)
    ),
    planes=st.sampled_from([(1, 1), (3, 1), (3, 3), (2, 2)]),
)
def test_every_tiling_covers_its_job_within_the_limits(card, sizes, planes):
    for each in tiling.candidates(tiling.Problem(*sizes, *planes, 30, 5, 10), card):
        assert each.groups * each.samples >= sizes[0]
        assert each.ranks * each.neurons >= sizes[1]
        assert each.elements * each.abreast <= each.tiles * tiling.TILE
        assert each.shared_bytes <= card.shared_bytes
        assert each.exchange != "grid" or each.blocks <= card.processors
        assert each.exchange != "cluster" or (card.has_clusters and each.ranks <= 8)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("size", [36, 200, 360, 720])
def test_published_sizes_fit_on_common_cards(card, size, monkeypatch):
    monkeypatch.setattr(tiling, "limits_of", lambda device: CARDS[card])
    layer, x = (
        snncore.Recurrent(snncore.AdaptiveLIF(), size),
        torch.empty(9, 32, size, device="meta"),
    )
    for job in testing.training_jobs(layer, x, torch.device("cuda")):
        assert tiling.persistent_refusals(job) == []


@pytest.mark.parametrize(
    ("card", "x", "reason"),
    [
        (tiling.Limits(75, 40, 64 << 10, False), torch.empty(2, 2, 8), "needs sm_80"),
        (CARDS["H100"], torch.empty(2, 2, 8).double(), "no float64"),
        (CARDS["RTX 3060"], torch.empty(2, 2, 1024), "1024 neurons.*do not fit"),
    ],
)
def test_refusals_say_why(card, x, reason, monkeypatch):
    monkeypatch.setattr(tiling, "limits_of", lambda device: card)
    layer = snncore.Recurrent(snncore.LIF(), x.shape[2])
    job, _ = testing.training_jobs(layer, x.to("meta"), torch.device("cuda"))
    assert re.search(reason, *tiling.persistent_refusals(job))

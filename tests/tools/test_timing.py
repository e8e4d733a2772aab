"""`time_ms` and `snncore bench`. No test here depends on how fast the machine is."""

import itertools
import json

import pytest
import torch

import snncore
from snncore import cli
from snncore.tools import measuring, timing


def test_median_after_warm_up(monkeypatch):
    now, costs = [0.0], itertools.chain([30, 5], [0.003] * 15, [9], itertools.repeat(0.003))
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def call():
        now[0] += next(costs)

    assert snncore.time_ms(call, "cpu") == pytest.approx(3)


@pytest.mark.gpu
def test_waits_for_the_gpu(device):
    cycles = 20_000_000  # At least 5 ms at any clock rate, where the launch alone takes 0.01.
    assert snncore.time_ms(lambda: torch.cuda._sleep(cycles), device) > 5


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(1), "cpu"), TypeError, "lambda"),
        ((int, "gpu"), ValueError, "no torch device"),
        ((int, "cuda:99"), ValueError, "sees no device cuda:99"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        snncore.time_ms(*arguments)


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.setattr(timing, "_BATCHES", 1)
    monkeypatch.setattr(measuring, "_COPIED_BYTES", {"cpu": 1 << 20})

    def run(arguments, status=0):
        assert cli.main(["bench", *arguments.split()]) == status
        return capsys.readouterr().out

    return run


def test_bench_json(bench):
    report = json.loads(bench("PLIF --shape 3 2 5 --dtype float16 --device cpu --json"))
    rows = {row["name"]: row for row in report["results"]}
    assert list(rows) == ["torch.relu", "triton", "cupy", "numba", "reference"]
    assert report["floor_ms"] == pytest.approx(5 * 30 * 2 / report["copy_gb_per_s"] / 1e6)
    assert rows["numba"]["over_floor"] == rows["numba"]["ms"] / report["floor_ms"]
    assert rows["cupy"]["ms"] is None
    assert "runs on cuda" in rows["cupy"]["not_run"][0]


def test_bench_table(bench):
    options = "--shape 2 8 --set stateful=True --backend numba,reference"
    assert "Training on [2, 8]" in bench(options)
    table = bench(f"{options} --inference --precision spikes=bool")
    assert "Inference" in table
    assert "not run: it lacks" in table
    assert "\nreference" in table
    assert "\ntriton" not in table


def test_bench_fails_when_nothing_ran(bench):
    assert "not run" in bench("--backend cupy --device cpu --shape 2 8", status=1)


@pytest.mark.gpu
def test_bench_on_a_gpu(bench):
    report = json.loads(bench("--shape 4 1024 --json"))
    assert [row["peak_bytes"] for row in report["results"][:4]] == [2 * 4 * 4096] * 4


def test_bench_of_a_user_layer(bench, tmp_path, monkeypatch):
    (tmp_path / "users.py").write_text("""
import snncore, torch
hard = snncore.Neuron(lambda x: (x > 1).to(x))
stored = snncore.LIF(precision=snncore.Precision(torch.bfloat16))
""")
    monkeypatch.syspath_prepend(tmp_path)
    options = "--shape 2 8 --device cpu --backend"
    assert "not run: RuntimeError" in bench(f"users:hard {options} numba,reference")
    table = bench(f"users:stored {options} reference --precision spikes=float16")
    assert "storage=torch.bfloat16, spikes=torch.float16" in table

"""The benchmark's checks and report, on a small input. Its figures need a GPU."""

import json

import compiled_networks
import contenders
import network_worker
import pytest
import report
import torch
import worker
import workloads

from snncore.tools import timing

CASE = workloads.Case("LIF", (3, 500))


@pytest.mark.parametrize("name", [contenders.AUTO, "loop", "loop, TorchScript"])
def test_results_are_checked_before_timing(monkeypatch, name):
    monkeypatch.setattr(timing, "_BATCHES", 1)
    x, _ = workloads.draw(CASE, worker.DEVICE)
    layer = contenders.CONTENDERS[name].make(CASE, x)
    assert worker.measure(CASE, {name: layer})[name]["flipped"] == 0
    for wrong in (lambda x: layer(1.01 * x), lambda x: layer(x) + 0.1 * (x - x.detach())):
        with pytest.raises(AssertionError, match="results differ"):
            worker.measure(CASE, {name: wrong})


@pytest.mark.parametrize("case", workloads.LEARNED, ids=str)
def test_learned_cases_have_constants_for_each_feature(case):
    shapes = {p.shape for p in workloads.our_layer(case, None, torch.device("cpu")).parameters()}
    assert shapes == {case.shape[-1:]}


@pytest.mark.parametrize("case", workloads.INPUTS, ids=str)
def test_cases_with_more_arguments_are_checked_too(monkeypatch, quick_kernels, case):
    monkeypatch.setattr(timing, "_BATCHES", 1)
    case = case._replace(shape=(3, 4, 50))
    layer = workloads.our_layer(case, None, worker.DEVICE)
    assert worker.measure(case, {contenders.AUTO: layer})[contenders.AUTO]["flipped"] == 0


def test_report_names_what_is_slow_or_unmeasured(tmp_path, capsys):
    fast, slow, absent = workloads.TRAINING[:3]
    rows = [{"name": "snncore", "case": c, "us": us} for c, us in [(fast, 460), (slow, 900)]]
    run = {"gpu": "a GPU", "versions": "", "auto": "triton", "copy_bytes_per_us": 3e6}
    path = tmp_path / "gpu.json"
    path.write_text(json.dumps(run | {"rows": rows, "first_calls": [], "tilings": []}))
    with pytest.raises(SystemExit) as missed:
        report.publish(path)
    assert f"{slow}, snncore over the floor: 2.01" in str(missed.value)
    assert f"{absent}, snncore over the floor: nan" in str(missed.value)
    assert f"{fast}, snncore over the floor" not in str(missed.value)
    assert "| 447 | 460 | 1.03 |" in capsys.readouterr().out
    assert (tmp_path / "sweep-time.png").exists()


def test_a_network_misses_its_target_if_it_is_slow_or_a_peer_fails():
    def missed(*times):
        setups = (compiled_networks.OURS, network_worker.CONVERTED, *compiled_networks.PEERS)
        common = {"network": "Spikformer", "reserved_bytes": 1, "start_s": 9, "log": []}
        rows = [
            common | {"name": setup.name, "ms": ms, "kernel_ms": {"all": ms}}
            for setup, ms in zip(setups, times, strict=False)
        ]
        found = compiled_networks.targets({"asked": ["Spikformer"], "networks": rows})
        return [target.what for target in found if not target.is_met]

    assert missed(10, 20, 16, 30) == []
    assert missed(10, 20, 30, 15) == missed(10, 20, 30) == ["Spikformer, speed-up"]
    assert len(missed()) == 5

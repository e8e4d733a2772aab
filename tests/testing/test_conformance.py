import pytest
import torch

import pairwise
from snncore import testing
from snncore.backends import task_launch

BACKENDS = ["reference", "triton", *["cupy"] * torch.cuda.is_available(), "numba"]
CASES = testing.cases(tasks=True, inputs=True, noise=True)
FORMAT_CASES = testing.cases(precision=True)[len(testing.cases()) :]


@pytest.mark.parametrize(("name", "case"), pairwise.matrix(BACKENDS, CASES))
def test_case(device, name, case):
    case.run(name, device)


@pytest.mark.parametrize(("name", "case"), pairwise.matrix(["reference", "triton"], FORMAT_CASES))
def test_format(device, name, case):
    case.run(name, device)


@pytest.mark.parametrize(
    ("prefix", "normalized"),
    [("pooling[", False), ("pooling_after_norm[channels first", True)],
)
def test_pooling_cases_reach_the_tasks(device, prefix, normalized, monkeypatch):
    """A case that left its pool to torch would compare torch with itself."""
    built = []

    def build(task, preference):
        built.append((task.operation, getattr(task, "normalized", None)))
        return task_launch.torch_kernel(task)

    monkeypatch.setattr(task_launch, "_build", build)
    task_launch.task_kernel.cache_clear()
    for case in (case for case in CASES if case.name.startswith(prefix)):
        built.clear()
        try:
            case.run("triton", device)
        finally:
            task_launch.task_kernel.cache_clear()
        assert {("max_pool", normalized), ("max_unpool", normalized)} <= {*built}, case.name
    assert built


def test_names_are_unique():
    cases = CASES + FORMAT_CASES
    assert len({case.name for case in cases}) == len(cases)


def test_every_run_has_each_pair_of_settings():
    rows = pairwise.matrix(BACKENDS, CASES)
    quick = [row.values for row in rows if "quick" in [mark.name for mark in row.marks]]
    built_in = [(name, case.name) for name, case in quick if case.name.startswith("built_in[")]
    for neuron in ("IF", "LIF", "Izhikevich", "IntegerLIF"):
        chosen = [(name, label) for name, label in built_in if f"[{neuron}," in label]
        assert {name for name, _ in chosen} >= {*BACKENDS} - {"numba"}
        assert len({label.rpartition(" ")[2] for _, label in chosen}) == 4
    on_numba = [label for name, label in built_in if name == "numba"]
    assert len({label.rpartition(" ")[2] for label in on_numba}) == 4
    assert len(rows) == len(BACKENDS) * len(CASES)

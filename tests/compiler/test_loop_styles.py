"""Loops in the styles of public code equal the plain model, and are lifted."""

import pytest
import snntorch
import torch

import pairwise
import snncore
from compiled_models import assert_equal, logged, slow
from loop_styles import FIXED_STEPS, STYLES
from looping import LIFTED, outcome

NOT_LIFTED = {"while_loop"}
# Python needs the step's number in these, so each of their steps is traced.
TRACED_IN_FULL = {"bntt", "glif", "tdbn", "time_in_batch", *NOT_LIFTED}
STEPWISE = {"feedback", "recurrent_conv"}
# Each takes seconds to capture, and a quicker style uses the same library or pattern.
SLOW = {
    *("snntorch_sequential", "snntorch_second_order", "snntorch_hidden", "norse_sequential"),
    *("spikingjelly_first_step", "spikingjelly_helper", "norse_layers", "tdbn", "glif", "sparch"),
    *("adaptive_srnn", "layers_in_lists"),
}


@pytest.fixture(autouse=True)
def _own_cells(monkeypatch):
    monkeypatch.setattr(snntorch.SpikingNeuron, "instances", [])


def models_of(name, replays, dtype=torch.float64):
    """Each is built anew, since a copy would lose the hooks on Norse's weights."""
    compiled, plain = (STYLES[name]().to(replays.device, dtype) for _ in range(2))
    replays.models.append(compiled)
    return snncore.compile(compiled), plain


@pytest.mark.filterwarnings("ignore:no neuron of this WhileLoop")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pairwise.marks(x not in SLOW)) for x in STYLES]
)
@pytest.mark.thinned
def test_a_style_equals_the_plain_model(name, replays):
    compiled, plain = models_of(name, replays)

    def compare(steps):
        found = outcome(compiled, *compiled.example(steps))
        assert_equal(found, outcome(plain, *plain.example(steps)))
        assert any(each is not None and each.any() for each in found["gradients"])

    with logged() as log:
        compare(FIXED_STEPS)
    assert bool(log.count(LIFTED)) == (name not in NOT_LIFTED)
    assert bool(log.count("runs a step at a time")) == (name in STEPWISE)
    assert not log.count("Graph break")
    for _ in range(4):  # The second call may find other states than the first.
        compare(FIXED_STEPS)
    if name not in TRACED_IN_FULL:
        with logged() as log:
            compare(FIXED_STEPS + 4)
        assert not log.graphs


@slow
@pytest.mark.filterwarnings("ignore:no neuron of this WhileLoop")
@pytest.mark.parametrize("name", STYLES)
def test_a_style_under_autocast_is_replayed_with_the_plain_dtypes(name, replays):
    compiled, plain = models_of(name, replays, torch.float32)

    def run(model):
        inputs = [
            x.float() if torch.is_tensor(x) and x.is_floating_point() else x
            for x in model.example(FIXED_STEPS)
        ]
        return outcome(
            model, *inputs, call=torch.autocast(replays.device.type, torch.bfloat16)(model)
        )

    for _ in range(5):
        found, expected = run(compiled), run(plain)
    forms = [[(y.shape, y.dtype) for y in x["outputs"] if y is not None] for x in (found, expected)]
    assert forms[0] == forms[1]
    assert all(each is None or each.isfinite().all() for each in found["gradients"])
    # sinabs's reset changes a history in place. Norse's layers fill a state from a CPU tensor.
    refused = {"sinabs", *["norse_layers"] * (replays.device.type == "cuda")}
    assert bool(replays.count) == (name not in refused)

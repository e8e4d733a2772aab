"""Small random models, optimized, against the same models as they are, in float64."""

import collections
import copy
import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import snncore
from random_models import LINES, SHAPE, Model, Output, is_valid, observe
from snncore.ops import layouts

pytestmark = pytest.mark.usefixtures("quick_kernels")


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def outcome(optimized, plain, x, takes_all):
    """Whether the step is equal. Where it is not, snncore must have said so."""
    optimized.load_state_dict(plain.state_dict())
    expected = observe(plain, x, takes_all)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = observe(optimized, x, takes_all)
        except snncore.SnnError:
            return "refused"
        except RuntimeError:  # torch may notice a change that the layout has let through.
            if not caught:
                raise
    said = " ".join(str(warning.message) for warning in caught)
    if "channels-last may change" in said:
        return "warned of the layout"
    assert_equal(found[0], expected[0])
    if "own gradient is incomplete" in said:
        return "warned of a gradient"
    assert_equal(found[1], expected[1])
    assert all(ours or not theirs for ours, theirs in zip(found[2], expected[2], strict=True))
    return "equal"


@pytest.mark.parametrize("count", [60, pytest.param(2000, marks=pytest.mark.long)])
def test_optimize_equals_the_plain_model(count, device, monkeypatch):
    outcomes = collections.Counter()

    @settings(max_examples=count)
    @given(
        pieces=st.tuples(*[LINES] * 4),
        returned=st.lists(st.integers(1, 6), max_size=2),
        container=st.sampled_from([None, tuple, Output]),
        hooked=st.sampled_from([None, None, "norms.0", "neurons.0", "convs.1"]),
        hooks_later=st.booleans(),
        channels_last=st.booleans(),
        is_training=st.booleans(),
    )
    def check(pieces, returned, container, hooked, hooks_later, channels_last, is_training):
        monkeypatch.setattr(layouts, "channels_last_pays", lambda x: channels_last)
        torch.manual_seed(0)
        plain = Model(pieces, returned, container).to(device, torch.float64).train(is_training)
        optimized = copy.deepcopy(plain)
        x = torch.randn(SHAPE, device=device, dtype=torch.float64, requires_grad=True)
        if hooks_later:
            assume(is_valid(plain, x))
            snncore.optimize(optimized, x, False)
        for model in (plain, optimized) if hooked else ():
            model.get_submodule(hooked).register_forward_hook(lambda _, args, y: y * 1.25)
        assume(is_valid(plain, x))
        if not hooks_later:
            snncore.optimize(optimized, x, False)
            assert outcome(optimized, plain, x, False) == "equal"
        outcomes[missed := outcome(optimized, plain, x, True)] += 1
        if missed != "equal":  # The cure that each message names must work.
            snncore.optimize(optimized, x, True)
            assert outcome(optimized, plain, x, True) == "equal"

    check()
    print(dict(outcomes))
    assert outcomes["equal"] > count / 2

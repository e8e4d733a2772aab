"""Small random models, compiled, against the same models as they are, in float64."""

import copy

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import snncore
from compiled_models import assert_equal, logged
from random_models import LINES, SHAPE, Model, Output, is_valid, observe
from snncore.ops import layouts


@pytest.mark.parametrize("count", [6, pytest.param(400, marks=pytest.mark.long)])
def test_compile_equals_the_plain_model(count, device, replays, monkeypatch):
    @settings(max_examples=count, phases=[Phase.generate])  # Shrinking would take minutes.
    @given(
        pieces=st.tuples(*[LINES] * 4),
        returned=st.lists(st.integers(1, 6), max_size=2),
        container=st.sampled_from([None, tuple, Output]),
        hooked=st.sampled_from([None, None, "norms.0", "neurons.0", "convs.1"]),
        channels_last=st.booleans(),
        is_training=st.booleans(),
    )
    def check(pieces, returned, container, hooked, channels_last, is_training):
        monkeypatch.setattr(layouts, "channels_last_pays", lambda x: channels_last)
        torch.compiler.reset()
        torch.manual_seed(0)
        plain = Model(pieces, returned, container).to(device, torch.float64).train(is_training)
        if hooked:
            plain.get_submodule(hooked).register_forward_hook(lambda _, args, y: y * 1.25)
        x = torch.randn(SHAPE, device=device, dtype=torch.float64, requires_grad=True)
        compiled = snncore.compile(copy.deepcopy(plain))
        replays.models[:] = [compiled]
        assume(is_valid(copy.deepcopy(plain), x))
        for _ in range(4):
            assert_equal(observe(compiled, x, True), observe(plain, x, True))
            for model in (compiled, plain):
                moved = torch.Generator().manual_seed(2)
                for parameter in model.parameters():
                    parameter.data += 0.02 * torch.rand(parameter.shape, generator=moved).to(x)

    with logged() as log:
        check()
    print(f"{len(log.fused)} fused, in {log.graphs} graphs, with {replays.count} replays")
    assert log.fused

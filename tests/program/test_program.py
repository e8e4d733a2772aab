"""The text form, and the work that a plan leaves out."""

import contextlib
import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snncore
from snncore.backends.discovery import installed
from snncore.frontend import binding
from snncore.program import text
from snncore.program.lower import Target
from snncore.program.program import Program
from snncore.testing import training_jobs

CPU = Target("cpu", double=False)
DECAY = """snncore-program 1
states 1 params 1
n0 = input x
n1 = input s0
n2 = input p0
n3 = mul n2 n1
n4 = add n3 n0
output n4
next n4
traces""".replace("\n", "; ")


def program_of(layer):
    return binding.bind(layer._step, layer._input_count, layer.params, ())[0].program


def ops(block):
    return [statement.op for statement in block if statement.op != "copy"]


def test_text_depends_on_neither_names_nor_values_nor_dead_code():
    def first(x, v, *, decay):
        return (decay * v + x,) * 2

    def second(current, u, *, beta):
        current.exp()
        return (beta * u + current,) * 2

    program = program_of(snncore.Neuron(first, {"decay": 0.5}))
    assert program.text == DECAY
    assert program_of(snncore.Neuron(second, {"beta": 0.9})) is program


@pytest.mark.parametrize("cls", [snncore.EIF, snncore.AdaptiveLIF, snncore.IntegerLIF])
def test_text_round_trip(cls):
    written = program_of(cls()).text
    assert text.dump(text.parse(written)) == written


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("program 1", "program 6", "version 6.*Upgrade"),
        ("states 1", "inputs 2 states 1", "from version 3 on"),
        ("input x", "input x1", "does not define n0"),
        ("program 1", "program 2", "does not name four formats"),
        ("snncore-", "", "does not start"),
        ("input p0", "input p1", "does not define n2"),
        ("input p0", "const __import__('os')", "does not define n2"),
        ("input p0", "const nan", "does not define n2"),
        ("mul n2 n1", "eval n2 n1", "does not define n3"),
        ("mul n2 n1", "mul n2 n4", "not defined before"),
        ("mul n2 n1", "mul n2", "wrong number or types"),
        ("mul n2 n1", "lt n2 n1", "wrong number or types"),
        ("next n4", "next", "1 next states"),
        ("params 1", "params 999999", "more than"),
        pytest.param("traces", "traces" + " n4" * 400_000, "the limit", id="too long"),
    ],
)
def test_malformed_text(old, new, message):
    with pytest.raises(ValueError, match=message):
        text.parse(DECAY.replace(old, new))


@given(st.integers(0, len(DECAY)), st.integers(0, 5), st.text("nspx012 =;-", max_size=3))
def test_damaged_text_is_refused_or_plans(start, length, inserted):
    program = None
    with contextlib.suppress(ValueError):
        program = Program(DECAY[:start] + inserted + DECAY[start + length :])
    assert program is None or program.operations <= {"add", "mul"}


def test_parameter_arithmetic_is_hoisted():
    program = program_of(snncore.PLIF(surrogate=snncore.surrogate.Rect()))
    for plan in (
        program.forward_plan(CPU, False, False),
        program.backward_plan(CPU, ("dy",), ("dp0",)),
    ):
        assert "sigmoid" in ops(plan.setup)
        assert "sigmoid" not in ops(plan.step + plan.replay)


def test_forward_leaves_out_the_surrogate():
    assert "sigmoid" not in ops(program_of(snncore.LIF()).forward_plan(CPU, True, False).step)


def test_backward_computes_only_what_is_asked():
    program = Program.load(DECAY)
    for_input = program.backward_plan(CPU, ("dy",), ("dx",))
    assert (for_input.inputs, for_input.states, for_input.finish) == ({"dy", "p0"}, (), ())
    for_decay = program.backward_plan(CPU, ("df0",), ("dp0",))
    assert for_decay.inputs == {"x", "i0", "p0", "df0"}
    assert "dx" not in [statement.target for statement in for_decay.step]


def test_only_the_surrogate_may_be_approximated():
    plan = program_of(snncore.EIF()).backward_plan(CPU, ("dy",), ("dx",))
    assert all(statement.exact for statement in plan.setup + plan.replay)
    exact = {statement.op: statement.exact for statement in plan.step}
    assert (exact["exp"], exact["sigmoid"]) == (True, False)


def test_ownerless_programs_are_kept_for_a_while_and_no_longer():
    programs = [
        weakref.ref(Program.load(DECAY.replace("input p0", f"const {i}.5"))) for i in range(200)
    ]
    gc.collect()
    assert programs[0]() is None
    assert programs[-1]() is not None


@pytest.mark.parametrize("name", ["triton", "cupy", "numba"])
def test_a_sweep_needs_few_kernels(name):
    backend, layer, sources = installed()[name].backend, snncore.LIF(), set()
    for steps in range(1, 201):
        layer.tau = layer.surrogate.alpha = 1 + steps / 7
        x = torch.empty(steps, 8 + steps, device="meta")
        sources.add(tuple(map(backend.source, training_jobs(layer, x, torch.device("cuda")))))
    assert len(sources) == 10

"""Each derived program has a text of its own, from which it loads again."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import snncore
from snncore.cli.layers import BUILT_INS
from snncore.nn.neuron import program_of
from snncore.program import recurrent, shortcuts, text
from snncore.program.counting import with_count
from snncore.program.graph import Formats
from snncore.program.normalized import after_batch_norm
from snncore.program.program import Program

LAYERS = [cls() for cls in BUILT_INS.values()]
LAYERS.append(snncore.Neuron(lambda a, b, v: (a * b, v + b), inputs=2))
LAYERS.append(snncore.LIF(precision=snncore.Precision(torch.float16, torch.bfloat16)))
LAYERS.append(snncore.LIF(precision=snncore.Precision(spikes=torch.bool)))
PROGRAMS = [program_of(layer, torch.float32) for layer in LAYERS]
LIF = program_of(snncore.LIF(), torch.float32)


def change(function, *arguments, **named):
    return st.tuples(st.just(function), st.tuples(*arguments), st.fixed_dictionaries(named))


ROUNDING = st.sampled_from([None, "float16", "bfloat16"])
CHANGES = st.one_of(
    change(shortcuts.recording_input, ROUNDING),
    change(shortcuts.after_sum, ROUNDING, normalized=st.booleans()),
    change(shortcuts.with_factor, as_trace=st.booleans()),
    change(shortcuts.with_shortcut),
    change(with_count),
    change(after_batch_norm, ROUNDING, corrected=st.booleans()),
    change(dataclasses.replace, has_lengths=st.just(True)),
)


def meaning(step):
    """All of a step's fields, with each node as the expression that it stands for."""
    trees = []
    for op, args, label in step.graph.nodes:
        trees.append(hash((op, label, *(trees[arg] for arg in args))))
    return vars(dataclasses.replace(step.renumbered(step.graph, trees), graph=None))


def assert_loads_as(program, step):
    assert Program.load(program.text) is program
    assert meaning(Program(program.text).step) == meaning(step)


@settings(max_examples=150)
@given(st.sampled_from(PROGRAMS), st.lists(CHANGES, min_size=1, max_size=5))
def test_any_chain_of_changes_loads_again(program, changes):
    step = program.step
    for function, arguments, named in changes:
        program = program.derived(function, *arguments, **named)
        assert_loads_as(program, step := function(step, *arguments, **named))


@pytest.mark.parametrize("into", [(0,), (1, 0)], ids=str)
def test_feedback_loads_again(into):
    plain = PROGRAMS[len(BUILT_INS)]
    step = dataclasses.replace(recurrent.with_feedback(plain.step, into), has_lengths=True)
    assert_loads_as(plain.with_feedback(into).with_lengths(), step)


def test_formats_round_a_derived_program_once():
    formats = Formats("float16", "bfloat16")
    first, last = LIF.with_formats(formats).with_lengths(), LIF.with_lengths().with_formats(formats)
    assert meaning(first.step) == meaning(last.step)


def test_only_what_the_older_versions_cannot_hold_is_version_4():
    def version(program):
        return int(program.text.split(";")[0].split()[1])

    assert version(LIF.derived(shortcuts.with_factor, as_trace=True)) == 1
    assert version(LIF.with_formats(Formats("float16"))) == 2
    assert version(LIF.derived(shortcuts.with_shortcut)) == 3
    assert version(LIF.derived(shortcuts.after_sum, "float16", normalized=False)) == 4
    assert version(LIF.with_lengths()) == 4


STEP = (
    "snncore-program 4; inputs 1 states 1 params 1; n0 = input x; n1 = to_float16 n0; "
    "n2 = lt n0 n1; output n1; next n1; traces; formats - - - -; extras"
)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("; extras", "", "does not name four formats"),
        ("extras", "extras count lengths", "'extras' line"),
        ("extras", "extras into", "'extras' line"),
        ("extras", "extras gradient n3", "not defined"),
        ("extras", "extras gradient n2", "wrong number or types"),
        ("extras", "extras rounded", "do not fit its formats"),
        ("- - - -; extras", "float16 - - -; extras gradient n0", "do not fit its formats"),
        ("extras", "extras into 1", "feedback does not fit"),
        ("extras", "extras into 0 0", "feedback does not fit"),
        ("extras", "extras count into 0", "feedback does not fit"),
        ("- - - -; extras", "- - - bool; extras into 0", "feedback does not fit"),
        (STEP, STEP.replace("next n1", "next n0") + " into 0", "feedback does not fit"),
        (STEP, STEP.replace("params 1", "params 0") + " into 0", "feedback does not fit"),
        (STEP, STEP.replace("states 1", "states 0").replace("next n1", "next") + " count", "count"),
        (STEP, STEP.replace("program 4", "program 3").removesuffix("; extras"), "define n1"),
        ("to_float16", "to_bool", "does not define n1"),
    ],
    ids=range(16),
)
def test_malformed_extras(old, new, message):
    assert text.parse(f"{STEP} lengths into 0").into == (0,)
    with pytest.raises(ValueError, match=message):
        text.parse(STEP.replace(old, new))

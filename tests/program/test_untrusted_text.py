"""Program text may come from a file, and names from anyone. Neither may become code."""

import inspect
import keyword
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import snncore
from snncore.backends.discovery import installed
from snncore.cli.layers import BUILT_INS
from snncore.nn.neuron import program_of
from snncore.plugin import CONVERSIONS, INPUTS, OPERATIONS
from snncore.program import text
from snncore.program.counting import with_count
from snncore.program.graph import OPS
from snncore.program.lower import Target
from snncore.program.normalized import after_batch_norm
from snncore.program.program import Program
from snncore.testing import training_jobs
from snncore.testing.oracle import assert_matches, uniform

scan_forward = torch.ops.snncore.scan_forward
HALF = snncore.Precision(storage=torch.float16)
TEXTS = [program_of(cls(), torch.float32).text for cls in BUILT_INS.values()]
TEXTS.append(program_of(snncore.LIF(precision=HALF), torch.float32).text)
TEXTS.append(
    program_of(snncore.Neuron(lambda a, b, v: (a * b, v + b), inputs=2), torch.float32).text
)
_PLAIN = program_of(snncore.AdaptiveLIF(), torch.float32)
TEXTS.append(_PLAIN.with_feedback((0,)).with_lengths().text)
TEXTS.append(_PLAIN.derived(with_count).derived(after_batch_norm, "float16", corrected=True).text)
WORDS = st.one_of(
    st.sampled_from([*OPS, "input", "const", "output", "next", "traces", "formats", "=", ";", "-"]),
    st.sampled_from(
        ["x", "x1", "inputs", "s0", "s9", "p0", "n0", "n3", "n999", "float16", "bool", "9" * 5000]
    ),
    st.sampled_from(["extras", "rounded", "lengths", "count", "gradient", "into", "0", "to_bool"]),
    st.sampled_from(["1e999", "-0.0", "nan", "0x10", "1_0", "\n1", "\u0661", "exit()", "*/", "\0"]),
    st.text(max_size=4),
)
EDITS = st.lists(
    st.tuples(st.integers(-12, 400), st.integers(0, 2), st.lists(WORDS, max_size=2)), max_size=3
)
GENERATED = re.compile(r"(old_)?d?([xyk]|[xsifprtalcu][0-9]+)")


def load_or_refuse(candidate):
    try:
        return Program(candidate)
    except ValueError as error:
        refusal = str(error)
    assert refusal.startswith("the program text")
    assert len(refusal) < 300
    return None


def assert_harmless(program):
    assert text.dump(text.parse(canonical := text.dump(text.parse(program.text)))) == canonical
    assert program.operations <= OPERATIONS.union(CONVERSIONS, [INPUTS])
    for line in program.backward_plan(Target("cpu", False), ("dy",), ("dx",)).statements:
        assert all(map(GENERATED.fullmatch, (line.target, *line.args)))
        assert type(line.value) is float


@pytest.mark.parametrize("examples", [300, pytest.param(50_000, marks=pytest.mark.long)])
def test_edited_text_is_refused_or_harmless(examples):
    @settings(max_examples=examples)
    @given(st.sampled_from(TEXTS), EDITS)
    def holds(original, edits):
        words = original.split(" ")
        for start, length, inserted in edits:
            at = start % max(len(words), 1)
            words[at : at + length] = inserted
        if program := load_or_refuse(" ".join(words)):
            assert_harmless(program)

    holds()


@given(st.one_of(st.text(), st.text().map("snncore-program 1; states 0 params 0; ".__add__)))
def test_any_other_text_is_refused(candidate):
    assert load_or_refuse(candidate) is None


@pytest.mark.parametrize("whole", TEXTS[-4:-2], ids=["version 2", "version 3"])
def test_text_is_cut_short_anywhere(whole):
    assert not any(load_or_refuse(whole[:length]) for length in range(len(whole)))


def test_a_deep_program_at_the_limit_loads_and_a_longer_one_is_never_read(monkeypatch):
    def chain(length):
        lines = ["n0 = input x", *(f"n{i + 1} = neg n{i}" for i in range(length))]
        return "; ".join(
            [
                "snncore-program 1",
                "states 0 params 0",
                *lines,
                f"output n{length}",
                "next",
                "traces",
            ]
        )

    assert 0.9 < len(deep := chain(47_000)) / text.MAX_CHARACTERS <= 1
    assert len(Program(deep).step.graph.nodes) == 47_001
    assert 500 * max(map(len, TEXTS)) < text.MAX_CHARACTERS
    monkeypatch.delattr(text, "_Reader")
    with pytest.raises(ValueError, match="the limit is 1000000"):
        Program(chain(60_000))


@pytest.mark.parametrize(
    ("kinds", "tensors", "numbers"),
    [("n", 0, 1), ("nnnx", 0, 3), ("nnnn", 0, 3), ("nnnn", 1, 4), ("tnnn", 0, 3), ("nnnnn", 0, 5)],
)
def test_an_ops_arguments_must_fit_its_text(backend, device, kinds, tensors, numbers):
    x, fires = torch.ones(2, 3, device=device), program_of(snncore.IF(), torch.float32).text
    assert scan_forward(fires, [x], "nnnn", [0, 1, 0, 4], None, False, False)[0].all()
    with pytest.raises(ValueError, match="does not fit its program text"):
        scan_forward(fires, [x, *[x[0]] * tensors], kinds, [1.0] * numbers, None, False, False)


@pytest.mark.parametrize("derived", TEXTS[-2:], ids=["feedback and lengths", "count"])
def test_an_op_refuses_a_text_that_would_change_its_arguments_or_results(derived):
    x, count = torch.ones(2, 3, 4), len(Program(derived).step.operands.flat()) - 1
    given = ("n" * count, [0.0] * count)
    with pytest.raises(ValueError, match="does not fit its program text"):
        scan_forward(derived, [x], *given, None, False, False)
    with pytest.raises(ValueError, match="does not fit its program text"):
        torch.ops.snncore.recurrent_forward(
            [x], torch.eye(4), None, derived, *given, [0], None, False, False, False
        )


NAMES = ["n", "i", "tl", "float", "int", "chunk", "t0", "s0", "dx", "__syncthreads", "script", "é"]
HOSTILE = ["class", "*/ oops(); /*", "'); exit(); ('", "a\nb", "{0}"]


def named_step(states, params, extras):
    def step(x, *values, **given):
        first, second, mode = given.values()
        h = x + sum(values) * first if mode else x
        return h * second, *(0.5 * value + x for value in values), dict.fromkeys(extras, h)

    named = inspect.Parameter
    arguments = [named(name, named.POSITIONAL_OR_KEYWORD) for name in ("x", *states)]
    step.__signature__ = inspect.Signature(
        arguments + [named(n, named.KEYWORD_ONLY) for n in params]
    )
    step.__name__ = extras[-1]
    return step


def test_any_name_works(backend, device):
    assert any(map(keyword.iskeyword, HOSTILE))
    states, params = NAMES[:4], NAMES[4:7]
    values = dict(zip(params, (uniform(3, device=device), 0.7, HOSTILE[1]), strict=True))
    step, x = named_step(states, params, HOSTILE), uniform(3, 3, device=device)
    layer = snncore.Neuron(step, values)
    for _ in range(2):  # The second reuses the launch, which is generated too.
        run = lambda step, x, params, state, record: layer.scan(x, state, record)  # noqa: E731
        assert_matches(step, x, values, {"n": x[0].detach()}, [*states[:2], *HOSTILE[:2]], run=run)


@pytest.mark.parametrize("name", ["triton", "cupy", "numba"])
def test_no_name_reaches_the_source(name):
    def sources(states, params, extras, mode):
        layer = snncore.Neuron(
            named_step(states, params, extras), dict(zip(params, (0.5, 0.7, mode), strict=True))
        )
        jobs = training_jobs(layer, torch.empty(3, 8, device="meta"), torch.device("cuda"))
        return [installed()[name].backend.source(job) for job in jobs]

    plain = sources([f"v{i}" for i in range(9)], ["a", "b", "c"], ["h"], "on")
    assert sources(NAMES[:9], NAMES[9:], HOSTILE, HOSTILE[2]) == plain

"""Each error names the argument, what was given, and what is accepted."""

import inspect
import math
import random

import pytest
import torch
from torch import nn

import snncore
from snncore import LIF, Neuron, scan, surrogate
from snncore.testing.oracle import fatigue, fatigue_params

X = torch.ones(2, 3, 4)
NAN = math.nan
LEARNED = nn.Parameter(torch.ones(1))

BAD_VALUES = {
    r"\[T, \.\.\.\].*got \[\]": lambda: LIF()(torch.tensor(1.0)),
    r"at least one time step.*\[0, 3, 4\]": lambda: LIF()(X[:0]),
    r"\[batch, T, \.\.\.\].*\[2, 0, 4\]": lambda: LIF(batch_first=True)(X[:, :0]),
    r"state names 'u'.*\['v'\]": lambda: LIF().scan(X, {"u": 0}),
    r"initial names 'u'.*\['v'\]": lambda: LIF(initial={"u": 0}),
    r"initial\['v'\] names 'rest'.*'tau'": lambda: LIF(initial={"v": "rest"}),
    r"record names 'u'.*\['v', 'h'\]": lambda: LIF().scan(X, record=["u"]),
    r"params names 'dekay'.*'decay'": lambda: scan(fatigue, X, {"dekay": 1}),
    r"params names 'taus'.*'tau'": lambda: LIF().params.__setitem__("taus", 2),
    r"params lacks 'cost'": lambda: Neuron(fatigue, {"decay": 1}),
    r"tau has the shape \[3\].*\[3, 4\]": lambda: LIF(torch.ones(3))(X),
    r"tau has the shape \[2, 3, 4\].*\[3, 4\]": lambda: LIF(X)(X),
    r"state 'v' has the shape \[5\].*\[3, 4\]": lambda: LIF().scan(X, {"v": torch.ones(5)}),
    r"surrogate.alpha has the shape \[3\]": lambda: LIF(surrogate=surrogate.ATan(X[0, :, 0]))(X),
    r"w is on meta.*cpu": lambda: snncore.PLIF().to("meta")(X),
    r"state 'v' is on meta.*cpu": lambda: LIF().scan(X, {"v": X[0].to("meta")}),
    r"tau must be at least 1, but got 0.5": lambda: LIF(0.5),
    r"an element of tau must be at least 1, but got 0.25": lambda: LIF(torch.tensor([2, 0.25])),
    r"init_tau must be above 1, but got 1": lambda: snncore.PLIF(1),
    r"delta_T must be above 0": lambda: snncore.EIF(delta_T=0),
    r"levels must be a whole number.*2.5": lambda: snncore.IntegerLIF(levels=2.5),
    r"levels has no gradient": lambda: snncore.IntegerLIF(levels=LEARNED),
    r"v_threshold is NaN": lambda: LIF(v_threshold=NAN),
    r"an element of decay is NaN": lambda: Neuron(fatigue, fatigue_params() | {"decay": X * NAN}),
    r"cost is NaN": lambda: scan(fatigue, X, fatigue_params() | {"cost": NAN}),
    r"state 'v' is NaN": lambda: LIF().scan(X, {"v": NAN}),
    r"ATan's alpha is NaN": lambda: surrogate.ATan(NAN),
    r"ATan's alpha has no gradient": lambda: surrogate.ATan(LEARNED),
    r"QPseudoSpike's alpha must be above 1": lambda: surrogate.QPseudoSpike(1),
    r"backend names 'tritn'.*triton, cupy, numba, reference": lambda: LIF(backend="tritn"),
}
BAD_TYPES = {
    r"x must be float32.*torch.int64.*x.float\(\)": lambda: LIF()(X.long()),
    r"x must be float32.*torch.bool": lambda: scan(fatigue, X.bool(), fatigue_params()),
    r"x must be a tensor.*ndarray": lambda: LIF()(X.numpy()),
    r"x must be a dense tensor": lambda: LIF()(X.to_sparse()),
    r"tau must be a number or a tensor, but got '2'": lambda: LIF("2"),
    r"cost must be a number.*\[1, 2\]": lambda: scan(
        fatigue, X, fatigue_params() | {"cost": [1, 2]}
    ),
    r"surrogate must be a Surrogate instance.*class": lambda: LIF(surrogate=surrogate.ATan),
    r"detach_reset must be True or False": lambda: LIF(detach_reset="no"),
    r"AdaptiveLIF has no argument 'v_reset'.*alpha": lambda: snncore.AdaptiveLIF(v_reset=0),
    r"positional": lambda: LIF(2.0, True),
    r"state must map names to values.*Tensor": lambda: LIF().scan(X, X[0]),
    r"record must be a list.*True": lambda: LIF().scan(X, record=True),
    r"batch_first must be True or False.*None": lambda: LIF(batch_first=None),
    r"step must be a function": lambda: Neuron(3),
    r"backend takes a backend's name": lambda: LIF(backend=3),
}


@pytest.mark.parametrize("message", BAD_VALUES | BAD_TYPES)
def test_error(message):
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError, match=message):
        (BAD_VALUES | BAD_TYPES)[message]()


def test_a_refused_assignment_changes_nothing():
    layer = LIF(LEARNED)
    with pytest.raises(ValueError, match="tau"):
        layer.tau = 0.5
    assert layer.tau is LEARNED


def in_place(x, v):
    v += x
    return v, v


class HalfGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        return u

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


UNTRACEABLE = {
    r"subclass snncore.Surrogate": lambda x, v: (HalfGradient.apply(x), v),
    r"torch.no_grad.*\.detach\(\)": lambda x, v: (torch.no_grad()(torch.exp)(x), v),
    r"test a value's type": lambda x, v: (x + 1 if torch.is_tensor(x) else x, v),
    r"draw random numbers": lambda x, v: (x + random.random(), v),
    r"\.clamp\(min=0\)\.clamp\(max=top\)": lambda x, v: (x.clamp(0, v), v),
    r"torch.where\(condition": lambda x, v: (x if v > 1 else v, v),
    r"torch.maximum or .clamp": lambda x, v: (max(0, v), v),
    r"keyword-only parameter": lambda x, v: (x * X, v),
    r"a tensor that is not one of its arguments": lambda x, v: (X * x, v),
    r"`sum`.*one neuron at a time": lambda x, v: (x.sum(), v),
    r"`mean`.*one neuron at a time": lambda x, v: (torch.mean(x), v),
    r"`float`.*\.to\(x\)": lambda x, v: ((x > 1).float(), v),
    r"`tan` is not supported.*sigmoid": lambda x, v: (torch.tan(x), v),
    r"torch.exp, not math.exp": lambda x, v: (math.exp(x), v),
    r"cannot index": lambda x, v: (x[0], v),
    r"NaN": lambda x, v: (x + NAN, v),
    r"cannot subtract a comparison": lambda x, v: (1 - (x > 0), v),
    r"need a comparison": lambda x, v: (torch.where(x, x, v), v),
    r"unsupported operand": lambda x, v: (x % 2, v),
    r"returns 1 value\(s\), but must return 2": lambda x, v: x + v,
    r"repeats the state 'v'": lambda x, v: (x, v, {"v": x}),
    r"a NoneType where a number belongs": lambda x, v: (x, None),
    r"v = v \+ x": in_place,
}


@pytest.mark.parametrize("message", UNTRACEABLE)
def test_untraceable_step(message):
    step = UNTRACEABLE[message]
    line = inspect.getsourcelines(step)[1] + (step is in_place)
    for call in (lambda: Neuron(step), lambda: scan(step, X, backend="reference")):
        with pytest.raises(snncore.TraceError, match=message) as raised:
            call()
        assert f'"{__file__}", line {line}' in str(raised.value)


@pytest.mark.parametrize("step", [lambda x, *states: x, lambda x, v=5.0: (x, v)])
def test_step_with_unnamed_arguments_or_a_default_state(step):
    with pytest.raises(snncore.TraceError, match=r"name each argument.*defaults"):
        Neuron(step)


def test_surrogate_without_a_derivative():
    with pytest.raises(snncore.TraceError, match="must define derivative"):
        LIF(surrogate=snncore.Surrogate())

"""Each error names the argument, what was given, and what is accepted."""

import inspect
import math

import pytest
import torch
from torch import nn

import snncore
from snncore import LIF, Neuron, scan, surrogate
from snncore.testing.oracle import fatigue, fatigue_params

X = torch.ones(2, 3, 4)
NAN = math.nan
LEARNED = nn.Parameter(torch.ones(1))
LENGTHS = torch.tensor([1, 2, 2])


def two_inputs(exc, inh, v):
    return exc - inh, v


def pair(**options):
    return Neuron(two_inputs, inputs=2, **options)


def running():
    layer = LIF(stateful=True, backend="reference")
    layer(X)
    return layer


BAD_VALUES = {
    r"input 'inh' has the shape \[2, 2, 4\].*\[2, 3, 4\].*size of 1": lambda: pair()(X, X[:, :2]),
    r"input 'inh' has the shape \[3, 4\].*\[2, 3, 4\].*unsqueeze": lambda: pair()(X, X[0]),
    r"\[2, 3, 4\].*first input's, \[2, 1, 4\].*largest input first": lambda: pair()(X[:, :1], X),
    r"'inh' has the shape \[4\].*\[3, 4\]": lambda: pair(stateful=True).forward_step(X[0], X[0, 0]),
    r"input 'inh' is on meta.*cpu": lambda: scan(two_inputs, (X, X.to("meta"))),
    r"from 1 to 3 input\(s\), but is given 4": lambda: scan(two_inputs, (X,) * 4),
    r"from 1 to 3 input\(s\), but is given 0": lambda: Neuron(two_inputs, inputs=0),
    r"lengths\[2\] is 3.*0 to 2.*\[3\].*\[2, 3, 4\].*Pad x": lambda: LIF()(
        X, lengths=torch.tensor([1, 2, 3])
    ),
    r"lengths\[0\] is -1": lambda: scan(fatigue, X, fatigue_params(), lengths=LENGTHS - 2),
    r"lengths has the shape \[3, 1\].*\[3\].*\[2, 3, 4\]": lambda: LIF()(
        X, lengths=LENGTHS[:, None]
    ),
    r"lengths has the shape \[3\].*\[2\].*\[batch, T": lambda: LIF(batch_first=True).scan(
        X, lengths=LENGTHS
    ),
    r"lengths has the shape \[3\].*\[4\], with no batch": lambda: LIF()(X[0, 0], lengths=LENGTHS),
    r"mask must have the shape \[batch\].*\[2\].*\[3, 4\].*one flag": lambda: running().reset(
        X[:, 0, 0] > 0
    ),
    r"mask must have the shape \[batch\], but has \[3, 4\]": lambda: snncore.reset(
        running(), X[0] > 0
    ),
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
    r"takes 2 input\(s\), exc, inh, but got 1: \[2, 3, 4\].*layer\(exc, inh\)": lambda: pair()(X),
    r"takes 2 input\(s\).*got 3.*tuple": lambda: pair().scan((X, X, X)),
    r"takes 2 input\(s\).*got 0": lambda: pair(stateful=True).forward_step(),
    r"takes 1 input\(s\).*got 2: \[2, 3, 4\], \[3\].*lengths by name": lambda: LIF()(X, LENGTHS),
    r"x must be a tensor, but got a list.*torch.stack.*tuple": lambda: scan(two_inputs, [X, X]),
    r"input 'inh' must be a tensor, but got a float": lambda: pair()(X, 0.5),
    r"input 'inh' must be float32.* or bool, but got torch.int64": lambda: pair()(X, X.long()),
    r"inputs must be the number": lambda: Neuron(two_inputs, inputs=("exc", "inh")),
    r"lengths must be a tensor.*list.*torch.tensor": lambda: LIF()(X, lengths=[1, 2, 2]),
    r"lengths must be a dense tensor of integers.*float32": lambda: LIF()(X, lengths=X[0, :, 0]),
    r"lengths must be a dense.*torch.bool.*sum over time": lambda: LIF()(X, lengths=LENGTHS > 1),
    r"mask must be a bool tensor.*int64": lambda: running().reset(LENGTHS),
    r"mask must be a bool tensor.*list": lambda: snncore.reset(nn.ReLU(), [True]),
    r"strict must be True or False": lambda: surrogate.ATan(strict="yes"),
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


def test_a_step_needs_a_stateful_neuron():
    with pytest.raises(snncore.SnnError, match="stateful=True"):
        LIF().forward_step(X[0])


def unpacking(x, v):
    exc, inh = x
    return exc - inh, v


def changing_its_input(x, v):
    x += v
    return x, v


UNTRACEABLE = {
    r"torch.no_grad.*\.detach\(\)": lambda x, v: (torch.no_grad()(torch.exp)(x), v),
    r"test a value's type": lambda x, v: (x + 1 if torch.is_tensor(x) else x, v),
    "other results": lambda x, v: (x * 0 + 1e-7 * torch.is_tensor(x), v),
    r"`poisson`.*one more input": lambda x, v: (x + torch.poisson(x), v),
    r"\.clamp\(min=0\)\.clamp\(max=top\)": lambda x, v: (x.clamp(0, v), v),
    r"torch.where\(condition": lambda x, v: (x if v > 1 else v, v),
    r"torch.maximum or .clamp": lambda x, v: (max(0, v), v),
    r"keyword-only parameter": lambda x, v: (x * X, v),
    r"a tensor that is not one of its arguments": lambda x, v: (X * x, v),
    r"`sum`.*one neuron at a time": lambda x, v: (x.sum(), v),
    r"`mean`.*one neuron at a time": lambda x, v: (torch.mean(x), v),
    r"`half`.*\.to\(x\)": lambda x, v: ((x > 1).half(), v),
    r"converts a value to torch.float16": lambda x, v: (x.to(torch.float16), v),
    r"which device or dtype": lambda x, v: (x if x.dtype is torch.float32 else v, v),
    r"`div` is not supported.*rounding_mode": lambda x, v: (x.div(2, rounding_mode="floor"), v),
    r"which device": lambda x, v: (x if x.device.type == "cuda" else v, v),
    r"changed in place through another.*clone": lambda x, v: (v.data.clamp_(0, 1) + v + x, v),
    r"changes a constant in place": lambda x, v: (torch.zeros(()).add_(x), v),
    r"two different masks": lambda x, v: (x[x > 0] + v[v > 0], v),
    r"cannot hold the result": lambda x, v: ((x > 0).mul_(v), v),
    r"a maximum takes two tensors": lambda x, v: (x - x.max(), v),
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
    r"an input or a parameter in place.*x = x \+ y": changing_its_input,
    r"unpacks a value.*inputs=2": unpacking,
    r"`unbind`.*inputs=2": lambda x, v: (x.unbind()[0], v),
    r"`@`.*recurrent layer.*forward_step": lambda x, v: (x + v @ X, v),
    r"matmul.*recurrent layer": lambda x, v: (x + X @ v, v),
    r"`linear`.*recurrent layer": lambda x, v: (x + nn.functional.linear(v, X), v),
    r"`T`.*recurrent layer": lambda x, v: (x @ v.T, v),
    r"must return 2.*inputs=": lambda exc, inh: exc - inh,
}


@pytest.mark.parametrize("message", UNTRACEABLE)
def test_untraceable_step(message):
    step = UNTRACEABLE[message]
    line = inspect.getsourcelines(step)[1] + (step is unpacking)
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

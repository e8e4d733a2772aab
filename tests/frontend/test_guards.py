"""Whatever a step reads from outside may change, and its kernel then follows."""

import argparse
import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import itertools
import math
import os
import random
import secrets
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snncore
from snncore.compat.methods import tracing
from snncore.compat.spikingjelly import neuron
from snncore.frontend import traces

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
X = torch.linspace(0, 1, 40, dtype=torch.float64).view(8, 5)
FIRE = snncore.surrogate.ATan()


def in_a_notebook(source, **names):
    exec(source, names)
    return names


# Each holder gives a function that reads a setting of 0.9, and one that makes it 0.1.


def attribute_of(make):
    def holder():
        config = make()
        config.decay = 0.9
        return lambda: config.decay, lambda: setattr(config, "decay", 0.1)

    return holder


def item_of(make, key):
    def holder():
        table = make()
        table[key] = 0.9
        return lambda: float(table[key]), lambda: table.__setitem__(key, 0.1)

    return holder


def written(before, after):
    def holder():
        names = in_a_notebook(before, **{m.__name__: m for m in LIBRARIES})
        return names["read"], lambda: exec(after, names)

    return holder


LIBRARIES = (collections, contextvars, dataclasses, enum, functools, math, os, threading, types)
CONFIG = "c = types.SimpleNamespace(decay=0.9, inner=types.SimpleNamespace(all=[{'k': (0.9,)}]))\n"
CLASS = "G = 0.9\nclass Base:\n    def get(self): return G\nclass C(Base): pass\nc = C()\n"
WATCHED = {
    "namespace": attribute_of(argparse.Namespace),
    "slots": attribute_of(lambda: dataclasses.make_dataclass("C", ["decay"], slots=True)(0)),
    "class": attribute_of(lambda: type("C", (), {})),
    "module": attribute_of(lambda: types.ModuleType("settings")),
    "nn.Module": attribute_of(lambda: nn.Linear(2, 2)),
    "function attribute": attribute_of(lambda: lambda: None),
    "dict": item_of(dict, "decay"),
    "list": item_of(lambda: [0, 0], 1),
    "deque": item_of(lambda: collections.deque([0]), 0),
    "array": item_of(lambda: np.zeros(3), 1),
    "global": written("G = 0.9\ndef read(): return G", "G = 0.1"),
    "new object": written(CONFIG + "def read(): return c.decay", "c = type(c)(decay=0.1)"),
    "deep": written(CONFIG + "read = lambda: c.inner.all[0]['k'][0]", "c.inner.all[0]['k'] = [.1]"),
    "alias": written(CONFIG + "def read():\n    a = c\n    return a.decay", "c.decay = 0.1"),
    "getattr": written(CONFIG + "read = lambda: getattr(c, 'dec' + str('ay'))", "c.decay = 0.1"),
    "absent": written(CONFIG + "read = lambda: getattr(c, 'late', 0.9)", "c.late = 0.1"),
    "vars": written(CONFIG + "read = lambda: vars(c)['decay']", "c.decay = 0.1"),
    "dict.get": written("d = {}\nread = lambda: d.get('decay', 0.9)", "d['decay'] = 0.1"),
    "set": written("s = set()\nread = lambda: 0.1 if 'fast' in s else 0.9", "s.add('fast')"),
    "comprehension": written("G = [0.9]\nread = lambda: sum(g * 1 for g in G)", "G[0] = 0.1"),
    "redefined helper": written("h = lambda: 0.9\nread = lambda: h()", "h = lambda: 0.1"),
    "edited": written("read = lambda: 0.9", "read.__code__ = (lambda: 0.1).__code__"),
    "default": written("def read(k=0.9): return k", "read.__defaults__ = (0.1,)"),
    "shadowed built-in": written("read = lambda: abs(0.9)", "abs = lambda _: 0.1"),
    "partial": written(
        "read = functools.partial(round, number=0.9, ndigits=1)", "read.keywords['number'] = 0.1"
    ),
    "partial's global": written("G = 0.9\nread = functools.partial(lambda k: k * G, 1)", "G = 0.1"),
    "method's global": written(CLASS + "read = c.get", "G = 0.1"),
    "patched class": written(CLASS + "read = lambda: c.get()", "C.get = lambda self: 0.1"),
    "patched base": written(CLASS + "read = lambda: [c][0].get()", "Base.get = lambda self: 0.1"),
    "super": written(
        CLASS + "class D(C):\n    def get(self): return super().get()\nread = D().get",
        "C.get = lambda self: 0.1",
    ),
    "old super": written(
        CLASS + "class D(C):\n    def get(self): return super(D, self).get()\nread = D().get",
        "G = 0.1",
    ),
    "property": written(CLASS + "C.decay = property(C.get)\nread = lambda: c.decay", "G = 0.1"),
    "__getattr__": written(
        CLASS + "C.__getattr__ = lambda s, n: G if n == 'k' else object.__getattribute__(s, n)\n"
        "read = lambda: c.k",
        "G = 0.1",
    ),
    "__call__": written(CLASS + "C.__call__ = C.get\nread = c", "G = 0.1"),
    "made inside": written(CLASS + "read = lambda: C().get()", "G = 0.1"),
    "decorated": written(
        "G = 0.9\ndef f(): return G\nread = functools.wraps(math.exp)(lambda: f())", "G = 0.1"
    ),
    "enum": written(
        "M = enum.Enum('M', {'A': 0.9, 'B': 0.1})\nm = M.A\nread = lambda: m.value", "m = M.B"
    ),
    "identity": written(
        "A, B = object(), object()\nm = A\nread = lambda: 0.9 if m is A else 0.1", "m = B"
    ),
    "named tuple": written(
        "c = collections.namedtuple('C', 'k')([0.9])\nread = lambda: c.k[0]", "c.k[0] = 0.1"
    ),
    "cached property": written(
        CLASS + "class D(C):\n    k = functools.cached_property(C.get)\nc = D()\n"
        "read = lambda: c.k",
        "G = 0.1\ndel c.k",
    ),
}
TRACED_AGAIN = {
    "tensor": item_of(lambda: torch.zeros(1, dtype=torch.float64), 0),
    "large array": item_of(lambda: np.zeros(1000), 7),
    "large dict": item_of(lambda: dict.fromkeys(range(1000)), 7),
    "object as a key": item_of(dict, types.SimpleNamespace),
    "environment": written(
        "read = lambda: float(os.environ.get('SNN_TEST_DECAY', 0.9))",
        "os.environ['SNN_TEST_DECAY'] = '0.1'",
    ),
    "globals()": written("G = 0.9\nread = lambda: globals()['G']", "G = 0.1"),
    "lru_cache": written(
        "G = 0.9\nread = functools.cache(lambda: G)", "G = 0.1\nread.cache_clear()"
    ),
    "context variable": written(
        "v = contextvars.ContextVar('v', default=0.9)\nread = lambda: v.get()", "v.set(0.1)"
    ),
}


def as_layer(read):
    def step(x, v):
        v = read() * v + x
        return v, v

    return snncore.Neuron(step)


def as_scan(read):
    step = as_layer(read)._step
    return lambda x: snncore.scan(step, x).spikes


def as_method(read):
    class Cell(nn.Module):
        def step(self, x, v):
            return (self.read() * v + x,) * 2

    cell = Cell()
    cell.read = read
    return snncore.Neuron(cell.step)


def as_partial(read):
    return snncore.Neuron(functools.partial(lambda get, x, v: (get() * v + x,) * 2, read))


def as_node(read):
    class Node(neuron.IFNode):
        def neuronal_charge(self, x):
            self.v = read() * self.v + x

    node = Node(v_threshold=1e9, step_mode="m", store_v_seq=True)

    def run(x):
        node.reset()
        node(x)
        return node.v_seq

    return run


FORMS = [as_layer, as_scan, as_method, as_partial, as_node]


def leaky_sum(decays, x=X):
    sums = itertools.accumulate(
        zip(decays, x, strict=False), lambda v, k: k[0] * v + k[1], initial=0
    )
    return torch.stack([*sums][1:])


def assert_decays_by(decay, found):
    assert_close(found, leaky_sum(itertools.repeat(decay)))


@pytest.fixture
def hints():
    warnings.filterwarnings("ignore", ".*(traced again|Python loop)")


@pytest.fixture
def traced(monkeypatch):
    """Gains an entry for each trace."""
    calls = []
    for module, name in ((traces, "trace"), (tracing, "fill")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real: calls.append(1) or real(*a))
    return calls


@pytest.mark.parametrize("holder", WATCHED)
def test_a_watched_setting_is_followed_and_costs_no_trace(holder, traced):
    for form in FORMS:
        read, change = WATCHED[holder]()
        run = form(read)
        assert_decays_by(0.9, run(X))
        run(X)
        change()
        assert_decays_by(0.1, run(X))
        run(X)
        traced.clear()
        assert_decays_by(0.1, run(X))
        assert not traced, form.__name__


@pytest.mark.parametrize("holder", TRACED_AGAIN)
def test_any_other_setting_is_traced_again_with_one_hint(holder, monkeypatch):
    for form in FORMS:
        monkeypatch.setenv("SNN_TEST_DECAY", "0.9")
        read, change = TRACED_AGAIN[holder]()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run = form(read)
            assert_decays_by(0.9, run(X))
            change()
            for _ in range(2):
                assert_decays_by(0.1, run(X))
        assert ["traced again at each call" in str(w.message) for w in caught] == [True]


def test_a_new_layer_follows_too(kernel_backend, device):
    read, change = WATCHED["namespace"]()
    step = as_layer(read)._step
    change()
    assert_decays_by(0.1, snncore.Neuron(step)(X.to(device)).cpu())


def test_an_edited_step_and_its_defaults():
    def step(x, v, *, k=0.9):
        return (k * v + x,) * 2

    layer, partial = snncore.Neuron(step), functools.partial(step, k=0.9)
    assert_decays_by(0.9, snncore.scan(partial, X).spikes)
    partial.keywords["k"] = 0.3
    assert_decays_by(0.3, snncore.scan(partial, X).spikes)
    assert_decays_by(0.9, layer(X))
    step.__code__ = (lambda x, v, *, k: ((1 - k) * v + x,) * 2).__code__
    assert_decays_by(1 - 0.9, layer(X))
    step.__code__ = (lambda x, v, *, other: (other * v + x,) * 2).__code__
    assert_decays_by(0.2, snncore.scan(step, X, {"other": 0.2}).spikes)


@pytest.mark.parametrize("form", [as_layer, as_node])
def test_grad_mode_is_watched(form, traced):
    run = form(lambda: 0.9 if torch.is_grad_enabled() else 0.1)
    for mode, decay in [
        (torch.no_grad, 0.1),
        (torch.enable_grad, 0.9),
        (torch.inference_mode, 0.1),
    ]:
        with mode():
            assert_decays_by(decay, run(X))
            traced.clear()
            run(X)
            assert not traced


@pytest.mark.usefixtures("hints")
@pytest.mark.parametrize("form", [as_layer, as_node])
def test_torchs_other_settings_are_followed(form):
    run = form(lambda: 0.1 if torch.is_autocast_enabled("cpu") else 0.9)
    for is_on in (False, True, False):
        with torch.autocast("cpu", enabled=is_on):
            assert_decays_by(0.1 if is_on else 0.9, run(X))


def test_no_grad_inside_a_step_is_refused_after_a_first_call_without_gradients():
    def step(x):
        with torch.no_grad():
            return 2 * x

    with torch.no_grad():
        layer = snncore.Neuron(step)
    with pytest.raises(snncore.TraceError, match="no_grad"):
        layer(X)


@pytest.mark.parametrize("make", [snncore.IF, lambda **s: neuron.IFNode(1.0, 0.0, *s.values())])
def test_a_surrogate_follows_its_class_its_config_and_its_globals(make):
    outside = types.SimpleNamespace(gain=1.0)

    class Config:
        gain = 1.0

    class Flat(snncore.Surrogate):
        gain = 1.0

        def __init__(self):
            self.config = Config()

        def derivative(self, u):
            return 0 * u + self.gain * self.config.gain * outside.gain

    layer, x = make(surrogate=(flat := Flat())), torch.zeros(1, 1, requires_grad=True)
    for owner, slope in ((Flat, 2), (flat.config, 4), (outside, 8)):
        owner.gain = 2.0
        snncore.reset(layer)
        assert torch.autograd.grad(layer(x), x)[0] == slope


@pytest.mark.parametrize("make", [snncore.IF, lambda **s: neuron.IFNode(1.0, 0.0, *s.values())])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_surrogate_follows_what_gets_past_setattr(make, is_compiled):
    class Flat(snncore.Surrogate):
        gain = scale = 1.0

        def __init__(self, **options):
            self.__dict__.update(options)

        def derivative(self, u):
            return 0 * u + self.gain * self.scale

    def slope():
        snncore.reset(layer)
        return torch.autograd.grad(run(x), x)[0].item()

    torch.compiler.reset()
    layer, x = make(surrogate=(flat := Flat(gain=2.0))), torch.zeros(1, 1, requires_grad=True)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer
    assert slope() == 2
    vars(flat).update(gain=3.0)
    assert slope() == 3
    object.__setattr__(flat, "scale", 5.0)
    assert slope() == 15
    del flat.gain
    assert slope() == 5
    Flat.gain = 2.0
    assert slope() == 10


def test_a_node_follows_objects_and_enums_that_it_compares():
    mode, fast = enum.Enum("Mode", "SLOW FAST"), types.SimpleNamespace()

    class Node(neuron.IFNode):
        def neuronal_charge(self, x):
            self.v = self.v + x * (2 if self.mode == mode.FAST else 1) * (1 + (self.kind is fast))

    node = Node(v_threshold=1e9)
    node.mode, node.kind = mode.SLOW, types.SimpleNamespace()
    for name, value, gain in (("mode", mode.SLOW, 1), ("mode", mode.FAST, 2), ("kind", fast, 4)):
        setattr(node, name, value)
        node.reset()
        with warnings.catch_warnings(action="ignore" if value is fast else "error"):
            node(X)
        assert_close(node.v, gain * X)


def seeded(make, draw):
    def holder():
        generator = make()
        return lambda: 0.1 if draw(generator) < 0.05 else 0.9

    return holder


def shared(seed, draw):
    return seeded(lambda: seed(3), lambda _: draw())


RANDOM = {
    "Random": seeded(lambda: random.Random(1), lambda dice: dice.random()),
    "gauss": seeded(lambda: {"k": [random.Random(1)]}, lambda d: abs(d["k"][0].gauss(0, 1))),
    "Generator": seeded(lambda: np.random.default_rng(1), lambda dice: dice.random()),
    "torch.Generator": seeded(
        lambda: torch.Generator().manual_seed(1), lambda dice: float(torch.rand(1, generator=dice))
    ),
    "random": shared(random.seed, lambda: random.random()),
    "numpy": shared(np.random.seed, lambda: np.random.rand()),
    "torch": shared(torch.manual_seed, lambda: torch.empty(1).uniform_().item()),
    "a late import": shared(
        random.seed, in_a_notebook("def f():\n import random\n return random.random()")["f"]
    ),
    "a long list": seeded(lambda: [0] * 999 + [random.Random(1)], lambda d: d[-1].random()),
    "a key": seeded(lambda: {random.Random(1): 0}, lambda d: min(d).random()),
    "a property": seeded(
        lambda: type(
            "C", (), {"dice": random.Random(1), "k": property(lambda s: s.dice.random())}
        )(),
        lambda config: config.k,
    ),
}


@pytest.mark.parametrize("form", [as_layer, as_scan, as_node])
@pytest.mark.parametrize("source", RANDOM)
def test_a_rare_random_branch_runs_as_a_loop_with_the_plain_draws(form, source):
    x = torch.ones(100, 1, dtype=torch.float64)
    read = RANDOM[source]()
    decays = [read() for _ in x]
    assert 0.1 in decays
    with pytest.warns(RuntimeWarning, match="Python loop.*random numbers") as caught:
        found = form(RANDOM[source]())(x)
    assert len(caught) == 1
    assert_close(found, leaky_sum(decays, x))


def counter():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


def behind_many_objects():
    rows = [[[] for _ in range(200)] for _ in range(20)] + [[[random.Random(1)]]]
    return lambda: rows[len(rows) - 1][0][0].randrange(50)


@pytest.mark.parametrize("form", [as_layer, as_node])
@pytest.mark.parametrize(
    "make",
    [
        counter,
        behind_many_objects,
        lambda: itertools.count(1).__next__,
        lambda: functools.partial(lambda t: int(t.add_(1)), torch.zeros(())),
        lambda: lambda: secrets.randbelow(50),
        lambda: lambda: os.urandom(1)[0],
        lambda: lambda: np.random.default_rng().integers(50),
    ],
)
def test_what_differs_from_step_to_step_runs_as_a_loop(form, make):
    source = make()
    with pytest.warns(RuntimeWarning, match="Python loop"):
        found = form(lambda: 0.0 if source() % 50 == 0 else 1.0)(torch.ones(1500, 1))
    assert found[-1] < 1500


def test_noise_that_is_switched_off_costs_nothing():
    noise = types.SimpleNamespace(scale=0.0)
    layer = as_layer(lambda: 0.9 + noise.scale * random.random() if noise.scale else 0.9)
    for scale in (0.0, 0.1, 0.0):
        noise.scale = scale
        with warnings.catch_warnings(action="ignore" if scale else "error"):
            assert (snncore.explain(layer, X).backend == "reference") == bool(scale)


def test_a_step_that_keeps_its_values_gets_tensors():
    seen = []
    with pytest.warns(RuntimeWarning, match="keeps values in seen"):
        snncore.scan(lambda x: seen.append(x) or x, X)
    assert torch.equal(torch.stack(seen), X)


@pytest.mark.usefixtures("hints")
def test_a_loop_has_lengths_traces_and_gradients_but_no_emulated_formats():
    def step(x, v):
        return (0.9 * (random.random() < 2) * v + x,) * 2

    x = X.clone().requires_grad_()
    result = snncore.scan(step, x, record=["v"], lengths=torch.tensor([8, 8, 8, 8, 0]))
    assert_close(result.traces["v"], leaky_sum([0.9] * 8) * torch.tensor([1, 1, 1, 1, 0]))
    assert torch.autograd.grad(result.spikes[1, 0], x)[0][0, 0] == 0.9
    with pytest.raises(snncore.TraceError, match=r"Precision.*random numbers"):
        snncore.scan(step, X, precision=snncore.Precision(forward=torch.float16))


@pytest.mark.usefixtures("hints")
@pytest.mark.parametrize("holder", ["namespace", "edited", "tensor"])
@pytest.mark.parametrize("form", [as_layer, as_node])
def test_compiled_code_follows(form, holder):
    torch.compiler.reset()
    read, change = (WATCHED | TRACED_AGAIN)[holder]()
    run = torch.compile(form(read), backend="eager", fullgraph=holder in WATCHED)
    assert_decays_by(0.9, run(X))
    change()
    assert_decays_by(0.1, run(X))


@pytest.mark.parametrize("holder", ["namespace", "dict", "closure"])
def test_compiled_code_that_itself_changes_the_setting(holder):
    torch.compiler.reset()
    config, table, decay = types.SimpleNamespace(decay=0.9), {"decay": 0.9}, 0.9
    reads = {"namespace": lambda: config.decay, "dict": lambda: table["decay"]}
    layer = as_layer(reads.get(holder, lambda: decay))

    @torch.compile(backend="eager")
    def both(x):
        nonlocal decay
        config.decay = table["decay"] = decay = 0.1
        fast = layer(x)
        config.decay = table["decay"] = decay = 0.9
        return fast, layer(x)

    for expected, found in zip((0.1, 0.9) * 2, (*both(X), *both(X)), strict=True):
        assert_decays_by(expected, found)


@pytest.mark.usefixtures("hints")
def test_compiled_code_draws_at_each_step():
    torch.compiler.reset()
    x, read = torch.ones(100, 1, dtype=torch.float64), RANDOM["Random"]()
    layer = torch.compile(as_layer(RANDOM["Random"]()), backend="eager")
    for _ in range(2):
        assert_close(layer(x), leaky_sum([read() for _ in x], x))


def test_guards_keep_no_model_alive():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.decay = 0.9
            self.cell = snncore.Neuron(lambda x, v: (FIRE(x - v), self.decay * v + x))

    model = Model()
    model.cell(X)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_built_ins_have_nothing_to_check():
    layer, node = snncore.LIF(), neuron.MultiStepLIFNode()
    layer(X), node(X)
    assert [template._holds for template in layer._templates.values()] == [None]
    assert not node._trace.assumptions.guards.checks

"""Small random models, optimized, against the same models as they are, in float64."""

import collections
import copy
import dataclasses
import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import snncore
from snncore.compat.spikingjelly import neuron
from snncore.fusion import layouts

pytestmark = pytest.mark.usefixtures("quick_kernels")
SHAPE = (2, 2, 3, 4, 4)  # Every tensor has this many elements.
IMAGES = (4, *SHAPE[2:])


def normalized(net, k, a, b):
    return net.norms[k](net.convs[k](a.reshape(IMAGES))).view(SHAPE)


def pooled(net, k, a, b):
    return functional.max_pool2d(a.reshape(IMAGES), 3, 1, 1).view(SHAPE)


def zeroed(net, k, a, b):
    a[..., ::2] = 0
    return a


def with_a_hook(net, k, a, b):
    if a.grad_fn is not None:  # Unless a stale view is asked for it first, torch crashes.
        a.register_hook(lambda gradient: None if gradient is None else 2 * gradient)
    return a


def dimmed(net, k, a, b):
    spikes = net.neurons[k](a.reshape(SHAPE))
    spikes.data.mul_(0.5)
    return spikes


def kept(net, k, a, b):
    net.kept = a
    return a


# Each takes the model, the index of a layer, and two earlier tensors.
OPERATIONS = {
    "norm": normalized,
    "neuron": lambda net, k, a, b: net.neurons[k](a.reshape(SHAPE)),
    "conv": lambda net, k, a, b: net.convs[k](a.reshape(IMAGES)),
    "pool": pooled,
    "view": lambda net, k, a, b: a.view([SHAPE, (4, -1), IMAGES][k]),
    "reshape": lambda net, k, a, b: a.reshape([SHAPE, (4, -1), (12, 16)][k]),
    "flatten": lambda net, k, a, b: a.flatten(k % a.dim()),
    "transpose": lambda net, k, a, b: a.transpose(-1, -1 - (k + 1) % a.dim()),
    "channels to the end": lambda net, k, a, b: a.reshape(SHAPE).movedim(2, -1),
    "contiguous": lambda net, k, a, b: a.contiguous(),
    "detach": lambda net, k, a, b: a.detach(),
    "sin": lambda net, k, a, b: a.sin(),
    "add": lambda net, k, a, b: a + b.reshape(a.shape),
    "dropout": lambda net, k, a, b: functional.dropout(a, 0.3),
    "mul_": lambda net, k, a, b: a.mul_(1.5),
    "relu_": lambda net, k, a, b: functional.relu(a, inplace=True),
    "add_": lambda net, k, a, b: a.add_(b.reshape(a.shape).cos()),
    "slice add_": lambda net, k, a, b: (a[0].add_(0.25), a)[1],
    "tanh_": lambda net, k, a, b: a.tanh_(),
    "transpose_": lambda net, k, a, b: a.view_as(a).transpose_(0, -1),
    "foreach": lambda net, k, a, b: (torch._foreach_mul_([a], 1.5), a)[1],
    "setitem": zeroed,
    "data": dimmed,
    "tensor hook": with_a_hook,
    "keep": kept,
}


@dataclasses.dataclass
class Output:
    tensors: list


Line = collections.namedtuple("Line", "operation first second layer is_missed")
BACK = st.sampled_from([1, 1, 1, 2, 2, 3, 4])
LINES = st.lists(
    st.builds(
        Line, st.sampled_from(list(OPERATIONS)), BACK, BACK, st.integers(0, 2), st.booleans()
    ),
    max_size=4,
)


class Model(nn.Module):
    """Two blocks, with random lines before and after each neuron."""

    def __init__(self, pieces, returned, container):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3))
        for norm in self.norms:  # With no bias, a silent layer would sit on ReLU's kink.
            nn.init.uniform_(norm.bias, 0.05, 0.25)
        nodes = [snncore.LIF(v_threshold=0.3), neuron.MultiStepIFNode(0.4), snncore.PLIF()]
        self.neurons = nn.ModuleList(nodes)
        self.lines, self.returned, self.container = [], returned, container
        for k in (0, 1):
            self.lines += [Line("norm", 1, 1, k, False), *pieces[2 * k][:2]]
            self.lines += [Line("neuron", 1, 1, k, False), *pieces[2 * k + 1]]

    def forward(self, x, takes_all):
        self.kept, tensors = None, [1 * x] * 4
        for operation, first, second, k, is_missed in self.lines:
            if takes_all or not is_missed:
                tensors.append(OPERATIONS[operation](self, k, tensors[-first], tensors[-second]))
        returned = [
            tensors[-1],
            *(tensors[-back] for back in self.returned if takes_all or back < 3),
        ]
        return self.container(returned) if self.container else returned[0]


def observe(model, x, takes_all):
    """All that a user can see of one step, and apart from that the outputs' own gradients."""
    torch.manual_seed(1)
    snncore.reset(model)
    outputs = model(x, takes_all)
    outputs = [outputs] if torch.is_tensor(outputs) else list(getattr(outputs, "tensors", outputs))
    can_be_viewed = [y.is_contiguous() for y in outputs]
    outputs += [] if model.kept is None else [model.kept]
    loss = 0 * x.sum() + sum((y * torch.randn(y.shape).to(y)).sum() for y in outputs)
    leaves, inner = [x, *model.parameters()], [y for y in outputs if y.requires_grad]
    gradients = torch.autograd.grad(loss, [*leaves, *inner], materialize_grads=True)
    values = [y.detach().clone() for y in outputs]
    seen = values, gradients[: len(leaves)], list(model.buffers()), model.neurons[1].v
    return seen, gradients[len(leaves) :], can_be_viewed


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


def is_valid(plain, x):
    """Whether torch takes the model. It may view what it cannot, or change what backward needs."""
    try:
        for takes_all in (False, True):
            observe(plain, x, takes_all)
    except RuntimeError:
        return False
    return True

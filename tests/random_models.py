"""Small random models with views, changes in place, second readers and hooks."""

import collections
import dataclasses

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import snncore
from snncore.compat.spikingjelly import neuron

SHAPE = (2, 2, 3, 4, 4)  # Every tensor has this many elements.
IMAGES = (4, *SHAPE[2:])


def normalized(net, k, a, b):
    return net.norms[k](net.convs[k](a.reshape(IMAGES))).view(SHAPE)


def pooled(net, k, a, b):
    return functional.max_pool2d(a.reshape(IMAGES), 3, 1, 1).view(SHAPE)


def gated(net, k, a, b):
    axes = [(3, 4), (0, 2), (2, 3, 4)][k]
    return a.reshape(SHAPE) * b.reshape(SHAPE).mean(axes, keepdim=True).sigmoid()


def resampled(net, k, a, b):
    small = functional.avg_pool2d(a.reshape(IMAGES), *[(2,), (3, 2, 1), (2,)][k])
    return functional.interpolate(small, scale_factor=2, mode=["nearest", "bilinear"][k // 2])


def joined(net, k, a, b):
    parts = (each.reshape(SHAPE).chunk(2, k + 2)[place] for place, each in enumerate((a, b)))
    return torch.cat([*parts], k + 2)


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


def printing(net, k, a, b):
    print(end="")
    return a


def branching(net, k, a, b):
    return a if a.detach().sum() > -1e9 else b


def warming_up(net, k, a, b):
    if not net.is_warm:
        print(end="")
        net.is_warm = True
    return a


BREAKS = {"print": printing, "branch": branching, "first call": warming_up}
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
    "scale": lambda net, k, a, b: a.reshape(SHAPE) * net.scales[k] - 0.1,
    "gate": gated,
    "product": lambda net, k, a, b: a * b.reshape(a.shape),
    "LayerNorm": lambda net, k, a, b: net.layer_norm(a.reshape(SHAPE).movedim(2, -1)),
    "RMSNorm": lambda net, k, a, b: net.rms_norm(a.reshape(SHAPE)),
    "GroupNorm": lambda net, k, a, b: net.group_norm(a.reshape(2, 6, 4, 4)),
    "bare BatchNorm": lambda net, k, a, b: net.norms[k](a.reshape(IMAGES)),
    "linear": lambda net, k, a, b: net.linear(a.reshape(SHAPE)),
    "average pool": lambda net, k, a, b: functional.avg_pool2d(a.reshape(IMAGES), 2).repeat(
        1, 1, 2, 2
    ),
    "resample": resampled,
    "cat": joined,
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
    **BREAKS,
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
        self.layer_norm, self.rms_norm = nn.LayerNorm(3, eps=0.01), nn.RMSNorm((4, 4), eps=0.01)
        self.group_norm, self.linear = nn.GroupNorm(2, 6), nn.Linear(4, 4)
        shapes = (3, 1, 1), (2, 1, 1, 1, 1), ()
        self.scales = nn.ParameterList(0.5 + torch.rand(shape) for shape in shapes)
        for norm in (
            *self.norms,
            self.layer_norm,
            self.group_norm,
        ):  # With no bias, a silent layer would sit on ReLU's kink.
            nn.init.uniform_(norm.bias, 0.05, 0.25)
        nodes = [snncore.LIF(v_threshold=0.3), neuron.MultiStepIFNode(0.4), snncore.PLIF()]
        self.neurons = nn.ModuleList(nodes)
        self.is_warm = False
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


def is_valid(plain, x):
    """Whether torch takes the model. It may view what it cannot, or change what backward needs."""
    try:
        for takes_all in (False, True):
            observe(plain, x, takes_all)
    except RuntimeError:
        return False
    return True

"""A graph break costs only the fusions that span it, and changes no result."""

import contextlib
import copy
import itertools
import random

import pytest
import torch
from torch import nn

import pairwise
import snncore
from compiled_models import CHANNELS, Net, assert_equal, lif, logged, norm, pair, slow, step

resumes = pytest.mark.skipif(torch.__version__ < "2.11", reason="Dynamo cannot resume in a callee")


class Printing(nn.Module):
    def forward(self, x):
        print(end="")
        return x


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > -1e9 else -x


class Reading(nn.Module):
    def forward(self, x):
        self.largest = x.detach().max().tolist()
        return x


class Trying(nn.Module):
    """Dynamo cannot stop inside it, and so stops at its call."""

    def forward(self, x):
        try:
            self.largest = x.detach().max().tolist()
        finally:
            print(end="")
        return x


class Decorated(nn.Module):
    def forward(self, x):
        self.report(x)
        return x

    @torch.no_grad()
    def report(self, x):
        print(str(x.sum())[:0], end="")


class Initialised(nn.Module):
    """It takes its scale from the first batch."""

    is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.scale, self.is_ready = x.detach().std().tolist(), True
        return x


class Lazy(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.tensor(x.detach().flatten()[:3].tolist())
        return x


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = norm(nn.BatchNorm1d)

    def forward(self, x):
        return self.bn(x.flatten(0, 1)).view(x.shape)


def over_a_list(net, x):
    for layer in net.layers:
        x = layer(x)
    return x


def over_indices(net, x):
    for index in range(len(net.layers)):
        x = net.layers[index](x)
    return x


def over_enumerate(net, x):
    outputs = [x]
    for _, layer in enumerate(net.layers):
        outputs.append(layer(outputs.pop()))
    return outputs.pop()


def over_zip(net, x):
    for _, layer in zip(range(len(net.layers)), net.layers, strict=True):
        x = layer(x)
    return x


def over_children(net, x):
    for _, layer in net.layers.named_children():
        x = layer(x)
    return x


def over_a_growing_queue(net, x):
    queue = [0]
    for index in queue:
        x = net.layers[index](x)
        if index + 1 < len(net.layers):
            queue.append(index + 1)
    return x


def with_while(net, x):
    index = 0
    while index < len(net.layers):
        x, index = net.layers[index](x), index + 1
    return x


LOOPS = [over_a_list, over_indices, over_enumerate, over_zip, over_children]
LOOPS += [over_a_growing_queue, with_while]
BREAKS = (Printing, Branching, Reading, Trying, Decorated)


def some(values, *quick):
    """Each value as a parameter. With no GPU, all but the quick ones need `-m long`."""
    return [pytest.param(value, marks=pairwise.marks(value in quick)) for value in values]


def sequences():
    return torch.randn(3, 5, CHANNELS, dtype=torch.float64)


def looping(body, layers):
    return Net(body, layers=nn.ModuleList(layers))


def fused_in_a_later_call(model, device, way=snncore.compile):
    """Trains it beside the plain model, and counts the blocks of the last step that normalise."""
    plain, x = model.to(device, torch.float64), sequences().to(device)
    compiled = way(copy.deepcopy(plain))
    for seed in range(4):
        with logged() as log:
            assert_equal(step(compiled, x.roll(seed), seed), step(plain, x.roll(seed), seed))
    assert not log.graphs, "it is still being captured"
    x.requires_grad_()
    nodes = [type(node).__name__ for node in snncore.runtime.autograd.nodes_behind([compiled(x)])]
    norms = sum(isinstance(module, Norm) for module in model.modules())
    return norms - sum("BatchNorm" in name for name in nodes)


def compiled(model):
    """A replay would hide autograd's nodes."""
    return snncore.compile(model, cuda_graphs=False)


@resumes
@pytest.mark.parametrize("kind", some(BREAKS, Branching, Trying))
def test_a_break_at_the_end_of_a_sequential_unfuses_nothing(device, kind):
    model = nn.Sequential(Norm(), lif(), nn.Sequential(Norm(), lif(), kind()))
    assert fused_in_a_later_call(model, device, compiled) == 2


@resumes
@pytest.mark.parametrize("body", some(LOOPS, over_enumerate, over_a_growing_queue))
def test_a_loop_goes_on_after_a_break(device, body):
    layers = [Norm(), lif(), Printing(), Norm(), lif(), Norm(), Branching(), lif(), Norm(), lif()]
    assert fused_in_a_later_call(looping(body, layers), device, compiled) == 3


@resumes
@pytest.mark.parametrize("kind", [Initialised, Lazy])
def test_a_branch_that_only_the_first_call_takes_splits_nothing_later(device, kind):
    model = nn.Sequential(Norm(), nn.Sequential(kind()), lif(), Norm(), lif())
    assert fused_in_a_later_call(model, device, compiled) == 2


@resumes
@pytest.mark.parametrize(("end", "fused"), [(lambda xs: xs.pop(), 1), (lambda xs: xs[-1], 0)])
def test_a_list_that_spans_a_break_keeps_what_is_left_in_it(device, end, fused):
    def body(net, x):
        outputs = []
        print(end="")
        outputs.append(net.norm(x))
        return net.end(outputs)

    model = nn.Sequential(Net(body, norm=Norm()), lif())
    model[0].end = end
    assert fused_in_a_later_call(model, device, compiled) == fused


def random_layers(dice):
    """With the number of pairs that no break separates."""
    layers, whole = [], 0
    for _ in range(dice.randint(1, 3)):
        between = dice.choices([*BREAKS, Initialised, Lazy], k=dice.choice([0, 0, 1, 2]))
        after = dice.choices([*BREAKS, Initialised], k=dice.choice([0, 1]))
        layers += [Norm(), *(kind() for kind in between), lif(), *(kind() for kind in after)]
        whole += not {*between} & {*BREAKS}
    return layers, whole


def nested(dice, layers):
    """The layers in containers, whose borders fall anywhere."""
    if len(layers) > 2:
        cuts = [0, *sorted(dice.sample(range(1, len(layers)), 2)), len(layers)]
        parts = [layers[start:end] for start, end in itertools.pairwise(cuts)]
        layers = [part[0] if len(part) == 1 else nested(dice, part) for part in parts]
    return looping(dice.choice(LOOPS), layers) if dice.random() < 0.6 else nn.Sequential(*layers)


@resumes
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 100))]
)
@pytest.mark.thinned
def test_every_pair_that_no_break_separates_is_fused(device, seed, monkeypatch):
    def optimized(model):
        return snncore.optimize(model, sequences().to(device))

    monkeypatch.setattr("snncore.compiler.cuda_graphs.cuda.can_record", lambda device: False)
    layers, whole = random_layers(dice := random.Random(seed))
    way = optimized if seed % 2 else compiled
    assert fused_in_a_later_call(nested(dice, layers), device, way) == whole


def with_a_generator(net, x):
    def remaining():
        for layer in net.layers:
            if not net.seen or len(net.seen) < 4:
                yield layer

    net.seen = []
    for layer in remaining():
        x = layer(x)
        net.seen.append(1)
    return x


def with_a_shared_iterator(net, x):
    layers = iter(net.layers)
    for layer in layers:
        x = next(layers, torch.sin)(layer(x))
    return x


def with_a_numbered_queue(net, x):
    queue = [0]
    for count, index in enumerate(queue):
        x = net.layers[index](x) + count
        if index + 1 < len(net.layers):
            queue.append(index + 1)
    return x


def with_an_exception(net, x):
    for layer in net.layers:
        try:
            x = layer(x)
            if isinstance(layer, Printing) and x.sum() > -1e9:
                raise ValueError
        except ValueError:
            x = x + 1
    return x


def with_contexts(net, x):
    for layer in net.layers:
        with torch.no_grad():
            offset = net.layers[2](x.sin()).cos()
        with contextlib.nullcontext():
            x = layer(x) + offset
    return x


def with_a_comprehension(net, x):
    return torch.stack([layer(x) for layer in net.layers]).sum(0) + sum(f(x) for f in net.layers)


def with_a_closure(net, x):
    total = 0

    def add(layer):
        nonlocal total
        total = total + layer(x)

    for layer in net.layers:
        add(layer)
        if isinstance(layer, Branching):
            break
    return total


@pytest.mark.parametrize(
    "body",
    [
        *(with_a_generator, with_a_shared_iterator, with_a_numbered_queue),
        *some([with_an_exception, with_contexts, with_a_comprehension, with_a_closure]),
    ],
)
def test_other_python_around_a_break_gives_the_plain_result(device, body):
    layers = [Norm(), lif(), Printing(), Norm(), Branching(), lif(), Norm()]
    (model, plain), x = pair(looping(body, layers), device), sequences()
    for seed in range(3):
        assert_equal(step(model, x.roll(seed), seed), step(plain, x.roll(seed), seed))


@pytest.mark.parametrize("body", [over_a_list, *some([over_enumerate, over_children])])
def test_each_layer_after_a_break_keeps_its_own_state(device, body):
    layers = [Printing(), lif(stateful=True), lif(tau=5.0, stateful=True), *map(nn.PReLU, (1, 1))]
    model, plain = pair(looping(body, layers), device)
    for x in (sequences().to(device) for _ in range(3)):
        assert_equal(model(x), plain(x))
        for ours, theirs in zip(model.layers[1:3], plain.layers[1:3], strict=True):
            assert_equal(dict(ours.carried_state), dict(theirs.carried_state))


@slow
def test_a_break_at_each_time_step_takes_few_captures(device):
    def body(net, x):
        return torch.stack([net.reading(net.lif(net.fc(x_t)[None])) for x_t in x])

    def stepping(net, x):
        outputs = []
        for t in range(len(x)):
            outputs.append(net.reading(net.lif(net.fc(x[t])[None])))
        return torch.stack(outputs)

    for forward in (body, stepping):
        layers = {"fc": nn.Linear(CHANNELS, 3), "lif": lif(stateful=True), "reading": Reading()}
        (model, plain), x = pair(Net(forward, **layers), device), torch.randn(40, 2, CHANNELS)
        with logged() as log:
            for _ in range(2):
                assert_equal(step(model, x), step(plain, x))
        assert log.graphs < 10


def test_another_backend_breaks_as_it_did(device):
    snncore.compile(nn.Sequential(lif(), Printing()))(x := sequences().to(device))
    graphs = []

    def forward(x):
        for _ in range(2):
            x = x.sin()
            print(end="")
        return x

    torch.compile(forward, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert not graphs

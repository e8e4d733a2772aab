"""Under torch.utils.checkpoint, a neuron that carries a state is right, or it refuses."""

import functools

import pytest
import snntorch
import torch
from snntorch import utils
from torch.utils.checkpoint import checkpoint

import snncore
from real_peers import currents
from snncore.compat.spikingjelly import neuron
from snncore.nn.layer import spiking_layer

pytestmark = pytest.mark.usefixtures("quick_kernels")


class Looping(neuron.IFNode):
    def neuronal_charge(self, x):
        self.v = self.v + x - 0.1 * x.mean()


NODES = {
    "sequence": lambda: neuron.MultiStepLIFNode(),
    "two states": lambda: neuron.IzhikevichNode(a=0.2, b=0.1, step_mode="m"),
    "loop": lambda: Looping(step_mode="m"),
}


def gradient(program, node, call):
    torch.manual_seed(0)
    x = currents(4, 2, 6)
    program(node, call, x).square().sum().backward()
    return x.grad


def then_reset(node, spikes):
    node.reset()
    return spikes


def reset_inside(node, call, x):
    def block(x):
        node.reset()
        return torch.cat([node(part) for part in x.split(2)])

    return call(block, x) + call(block, 2 * x)


def state_as_an_argument(node, call, x):
    names = node._usual_states

    def block(x, *states):
        for name, state in zip(names, states, strict=True):
            setattr(node, name, state)
        return node(x), *(getattr(node, name) for name in names)

    spikes, states = [], [torch.zeros_like(x[0]) for _ in names]
    for part in x.split(2):
        fired, *states = call(block, part, *states)
        spikes.append(fired)
    return torch.cat(spikes)


def zeroed_inside(node, call, x):
    def block(x):
        for name in node._usual_states:
            setattr(node, name, torch.zeros_like(getattr(node, name)))
        return node(x)

    return node(x) + call(block, x)


def carried_through(change):
    """The function assigns the state, but what it assigns depends on the old one."""

    def program(node, call, x):
        def block(x):
            change(node)
            return node(x)

        return node(x) + call(block, x)

    return program


def halve(node):
    for name in spiking_layer(node)._usual_states:
        setattr(node, name, getattr(node, name).detach() / 2)


RIGHT = {
    "zeroed inside": zeroed_inside,
    "reset inside": reset_inside,
    "state as an argument": state_as_an_argument,
    "reset before backward": lambda node, call, x: then_reset(node, call(node, x)),
}
REFUSED = {
    "halved inside": carried_through(halve),
    "no reset": lambda node, call, x: call(node, x),
    "detached": lambda node, call, x: [call(node, x), node.detach()][0],
    "carried in": lambda node, call, x: then_reset(node, node(x) + call(node, x)),
    "in parts": lambda node, call, x: then_reset(node, call(node, x[:2]) + call(node, x[2:])),
    "another start": lambda node, call, x: [
        setattr(node, "v", 0.5),
        then_reset(node, call(node, x)),
    ][1],
}
forms = pytest.mark.parametrize(
    "call", [functools.partial(checkpoint, use_reentrant=flag) for flag in (False, True)]
)


def plainly(function, *arguments):
    return function(*arguments)


@forms
@pytest.mark.filterwarnings("ignore:.*Python loop")
@pytest.mark.parametrize("node", NODES)
@pytest.mark.parametrize("program", RIGHT)
def test_a_repeat_from_the_same_state_is_right(program, node, call):
    checkpointed = NODES[node]()
    expected = gradient(RIGHT[program], NODES[node](), plainly)
    for _ in range(2):
        torch.testing.assert_close(gradient(RIGHT[program], checkpointed, call), expected)
        checkpointed.reset()


@forms
@pytest.mark.filterwarnings("ignore:.*Python loop")
@pytest.mark.parametrize("node", NODES)
@pytest.mark.parametrize("program", REFUSED)
def test_a_repeat_from_another_state_is_refused(program, node, call):
    with pytest.raises(snncore.SnnError, match=r"checkpoint.*Reset the neuron at the start"):
        gradient(REFUSED[program], NODES[node](), call)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_repeat_that_starts_from_another_repeat_is_refused(use_reentrant):
    def program(node, call, x):
        return sum(then_reset(node, call(lambda x: node(x).sin(), k * x)) for k in (1, 2))

    call = functools.partial(checkpoint, use_reentrant=use_reentrant)
    with pytest.raises(snncore.SnnError, match="checkpoint"):
        gradient(program, neuron.MultiStepLIFNode(), call)


@forms
def test_single_steps_in_one_region(call):
    def program(node, call, x):
        return then_reset(node, call(lambda x: torch.stack([*map(node, x)]), x))

    results = [gradient(program, neuron.LIFNode(), each) for each in (call, plainly)]
    torch.testing.assert_close(*results)


@forms
def test_snntorch_with_its_state_passed_or_hidden(call):
    def passed(lif, call, x):
        membrane, spikes = torch.zeros_like(x[0]), []
        for current in x:
            fired, membrane = call(lif, current, membrane)
            spikes.append(fired)
        return torch.stack(spikes)

    ours, real = snncore.convert(snntorch.Leaky(0.9)), snntorch.Leaky(0.9)
    torch.testing.assert_close(
        gradient(passed, ours, call), gradient(passed, real, plainly), rtol=1e-5, atol=1e-6
    )
    hidden = snncore.convert(snntorch.Leaky(0.9, init_hidden=True))
    with pytest.raises(snncore.SnnError, match="its mem may no longer"):
        gradient(REFUSED["no reset"], hidden, call)


@forms
def test_a_reset_of_some_samples_does_not_set_the_state(call):
    program = carried_through(lambda node: snncore.reset(node, torch.tensor([True, False])))
    with pytest.raises(snncore.SnnError, match="checkpoint"):
        gradient(program, neuron.MultiStepLIFNode(), call)


@forms
@pytest.mark.parametrize("reset", [utils.reset, lambda net: net[0].reset_mem()])
def test_snntorch_that_is_reset_inside(call, reset):
    def program(net, call, x):
        def block(x):
            reset(net)
            return torch.stack([*map(net, x)])

        return call(block, x) + call(block, x[:, :1])

    ours, real = (
        torch.nn.Sequential(snntorch.Synaptic(0.5, 0.9, init_hidden=True)) for _ in range(2)
    )
    found = gradient(program, snncore.convert(ours), call)
    torch.testing.assert_close(found, gradient(program, real, plainly), rtol=1e-5, atol=1e-6)


@forms
@pytest.mark.parametrize("prepare", [lambda mem: mem, lambda mem: mem / 2])
def test_snntorch_with_its_state_assigned_inside(call, prepare):
    def program(lif, call, x):
        def block(x, mem):
            lif.mem = prepare(mem)
            return lif(x), lif.mem

        first, mem = call(block, x[0], torch.zeros_like(x[0]))
        return first + call(block, x[1], mem)[0]

    ours, real = (snntorch.Leaky(0.9, init_hidden=True) for _ in range(2))
    found = gradient(program, snncore.convert(ours), call)
    torch.testing.assert_close(found, gradient(program, real, plainly), rtol=1e-5, atol=1e-6)


@forms
def test_snntorch_that_is_carried_and_then_reset_is_refused(call):
    def block(x):
        halve(lif)
        return lif(x).sin()

    lif, x = snncore.convert(snntorch.Leaky(0.9, init_hidden=True)), currents(2, 6)
    call(block, x[0])
    spikes = call(block, x[1])
    lif.reset_mem()
    with pytest.raises(snncore.SnnError, match="checkpoint"):
        spikes.sum().backward()


@forms
def test_a_first_trace_does_not_hide_the_reset_before_it(call):
    class Untraced(snntorch.Leaky):
        pass

    def program(lif, call, x):
        def block(x):
            lif.reset_mem()
            return lif(x)

        return call(block, x[0]) + call(block, x[1])

    ours, real = (Untraced(0.9, init_hidden=True) for _ in range(2))
    found = gradient(program, snncore.convert(ours), call)
    torch.testing.assert_close(found, gradient(program, real, plainly), rtol=1e-5, atol=1e-6)


@forms
@pytest.mark.parametrize("change", [halve, lambda lif: None])
def test_a_scan_from_a_hidden_state_is_refused(call, change):
    def block(x):
        change(lif)
        return lif.scan(x).spikes

    lif = snncore.convert(snntorch.Leaky(0.9, init_hidden=True))
    with pytest.raises(snncore.SnnError, match="checkpoint"):
        call(block, currents(4, 2, 6)).sum().backward()

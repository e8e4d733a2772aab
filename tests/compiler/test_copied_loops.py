"""A loop sees what its body changes in the list, deque or dict that it goes through."""

import collections
import itertools

import pytest
import torch

import pairwise
import snncore
from compiled_models import Net, lif

WAYS = {
    "plain": lambda states: states,
    "enumerate": enumerate,
    "zip": lambda states: zip(range(9), states, strict=False),
    "reversed": reversed,
    "enumerate reversed": lambda states: enumerate(reversed(states)),
    "generator": lambda states: (state for state in states),
    "map": lambda states: map(torch.sin, states),
    "filter": lambda states: filter(torch.is_tensor, states),
    "islice": lambda states: itertools.islice(states, 1, None),
    "pairwise": itertools.pairwise,
    "chain": lambda states: itertools.chain([states[0]], states),
}


def assert_plain(body):
    x = torch.randn(3, 2, 4, dtype=torch.float64)
    want = Net(body, lif=lif())(x)
    torch.testing.assert_close(snncore.compile(Net(body, lif=lif()))(x), want)


def replacing(make, way, has_break):
    def body(net, x):
        states, total = make([x + 1, x + 2, x + 3, x + 4]), net.lif(x)
        for item in way(states):
            total = 2 * total + (item[1] if isinstance(item, tuple) else item)
            if has_break:
                print(end="")
            states[2] = states[2] + 7
        return total

    return body


@pytest.mark.parametrize(
    ("way", "make", "has_break"), pairwise.product(WAYS, [list, collections.deque], [False, True])
)
@pytest.mark.thinned
def test_a_loop_gets_an_entry_that_its_body_has_replaced(way, make, has_break):
    assert_plain(replacing(make, WAYS[way], has_break))


@pytest.mark.parametrize("way", [lambda states: states.values(), lambda states: states.items()])
@pytest.mark.parametrize("has_break", [False, True])
def test_a_loop_gets_a_dicts_new_value(way, has_break):
    assert_plain(replacing(lambda values: dict(enumerate(values)), way, has_break))


@pytest.mark.parametrize("way", ["plain", "enumerate", "zip", "generator", "map", "filter"])
def test_a_loop_gets_what_its_body_has_appended(way):
    def body(net, x):
        queue, total = [x], net.lif(x)
        for item in WAYS[way](queue):
            total = 2 * total + (item[1] if isinstance(item, tuple) else item)
            if len(queue) < 4:
                queue.append(total)
        return total

    assert_plain(body)


def test_a_loop_that_replaces_the_entry_it_is_at_stays_in_one_graph():
    def body(net, x):
        states, named, outputs = [x + 1, x + 2, x + 3], {"a": x * 2, "b": x * 3}, []
        for index, state in enumerate(states):
            states[index] = net.lif(state)
            outputs.append(state)
        for index, state in enumerate(reversed(states)):
            states[-1 - index] = state + 1
        for state in (x,):
            outputs.append(net.lif(state))
        for name, state in named.items():
            named[name] = state + 1
        return sum(states) + sum(named.values()) + sum(outputs)

    assert_plain(body)
    assert "break" not in str(snncore.explain(Net(body, lif=lif()), torch.randn(3, 2, 4)))


def test_the_named_backend_gives_the_plain_result():
    body, net, x = replacing(list, reversed, False), Net(None, lif=lif()), torch.randn(3, 2, 4)
    torch.testing.assert_close(torch.compile(body, backend="snncore")(net, x), body(net, x))

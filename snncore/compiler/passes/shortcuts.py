"""Fuses `neuron(...) + identity`, the shortcut of SEW-ResNet and Spikformer, into the neuron."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from snncore.backends.layout import memory_order
from snncore.compiler import nodes
from snncore.compiler.effects import Effects
from snncore.compiler.nodes import first, value_of
from snncore.compiler.passes import scans
from snncore.compiler.passes.layout import CHANGED, in_order


def rewrite(graph: Graph, effects: Effects) -> int:
    count = 0
    for node in graph.nodes:
        terms = nodes.added(node) or ()
        count += any(_fuse(node, *pair, effects) for pair in zip(terms, terms[::-1], strict=True))
    return count


def _fuse(total: Node, spikes: Node, identity: Node, effects: Effects) -> bool:
    neuron = first(spikes)
    if (scan := scans.scan_of(neuron)) is None or spikes.args[1] != 0:
        return False
    is_alone = all(
        nodes.readers(each) == [total] for at, each in scans.results_of(neuron) if not at
    )
    # The kernel's autograd node keeps the identity, which the plain sum would not.
    is_safe = effects.is_private(identity) and effects.is_quiet(neuron, total)
    if not (is_alone and is_safe and identity < neuron and neuron.args[2] is None):
        return False
    block = scan.block._replace(has_shortcut=True)
    if not scan.block.program.is_binary or scan.refusal(block, value_of(spikes)):
        return False
    with total.graph.inserting_before(neuron):
        detached = total.graph.call_function(_detached, (identity,))
    scans.extend(neuron, block, shortcut=detached)
    nodes.retarget(total, _with_gradient, spikes, identity)
    total.meta[CHANGED] = detached.meta[CHANGED] = True
    return True


def _detached(identity: Tensor) -> Tensor:
    return identity.detach()


def _with_gradient(total: Tensor, identity: Tensor) -> Any:
    return _Sum.apply(total, identity)


class _Sum(torch.autograd.Function):
    """Gives the identity the sum's gradient itself, of which a kernel would write a copy.

    That gradient runs on through every earlier shortcut, so it takes the kernels' layout here.
    """

    @staticmethod
    def forward(ctx: Any, total: Tensor, identity: Tensor) -> Tensor:
        ctx.order = memory_order(total.stride())
        return total.detach()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, Tensor]:
        gradient = in_order(incoming, ctx.order)
        return gradient, gradient

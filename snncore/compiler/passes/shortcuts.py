"""Fuses `neuron(...) + identity`, the shortcut of SEW-ResNet and Spikformer, into the neuron."""

from torch.fx import Graph, Node

from snncore.compiler import nodes
from snncore.compiler.effects import Effects
from snncore.compiler.nodes import first, value_of
from snncore.compiler.passes import scans
from snncore.compiler.passes.layout import CHANGED
from snncore.ops.block import with_shortcut_gradient


def rewrite(graph: Graph) -> int:
    count, effects = 0, Effects(graph)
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
        detached = total.graph.call_method("detach", (identity,))
    detached.meta[nodes.VALUE] = value_of(identity).detach()
    scans.extend(neuron, block, shortcut=detached)
    nodes.retarget(total, with_shortcut_gradient, spikes, identity)
    total.meta[CHANGED] = detached.meta[CHANGED] = True
    return True

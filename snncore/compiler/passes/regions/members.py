"""Which calls a region can hold, and when compiling them pays."""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from snncore import _torch
from snncore.compiler import functions, nodes
from snncore.compiler.effects import Effects, memory_of, written_by
from snncore.compiler.nodes import first, unbound, value_of
from snncore.compiler.passes.regions import inductor
from snncore.ops import layouts, norm_statistics, patches
from snncore.ops.layouts import laid_out_as
from snncore.ops.operands import standing_for, zeros_for

# A region must spare this many elements a pass through memory, since it takes seconds to compile.
MIN_SAVING = 1 << 20
FAR_SMALLER = 8  # By this factor, a result is cheap to keep or to move.
_VIEWS = functions.VIEWING | {layouts.reshape, nodes.itself}
LAYING_OUT = (layouts.in_order, layouts.to_channels_last)
OURS = (
    *(layouts.reduce, laid_out_as, standing_for, zeros_for, patches.pixels_of),
    *(norm_statistics.measure, norm_statistics.tracked, norm_statistics.as_affine),
)
_COMPUTING = functions.FUSIBLE.union(LAYING_OUT, OURS)


def refusal(node: Node, effects: Effects) -> str | None:
    """Why a few more passes over a tensor like the node's would get no region."""
    if not inductor.is_available(value_of(node).device):
        return "only a GPU with Triton fuses it. Use one, on a backend other than 'reference'"
    if 4 * size_of(node) < MIN_SAVING:
        return "its input is too small to be worth compiling. A larger batch would be"
    if memory_of(node) in effects.written or effects.changes_arguments_of(node):
        return "its output or one of its arguments is changed in place. Write that out of place"
    return None


def can_hold(node: Node) -> bool:
    """Whether a region can have such a call."""
    if not (is_view(node) or unbound(node) in _COMPUTING) or written_by(node):
        return False
    results, given = tensors_of(node), [*map(value_of, node.all_input_nodes)]
    tensors = [*results, *(x for each in node.all_input_nodes for x in tensors_of(each))]
    is_simple = all(isinstance(x, torch.Tensor | torch.SymInt | int | tuple | list) for x in given)
    if not (results and is_simple) or len({x.device for x in tensors}) > 1:
        return False
    sizes = (size for x in tensors for size in x.shape)
    return not any(x.is_complex() for x in tensors) and all(map(_torch.is_known_size, sizes))


def pays(region: Sequence[Node]) -> bool:
    """Compares torch's passes through memory with one."""
    work = [
        node for node in region if unbound(node) in _COMPUTING and unbound(node) not in LAYING_OUT
    ]
    # torch does pointwise work at the speed of memory, and the rest at about a third of that.
    passes = sum(
        extent_of(node) * (1 if unbound(node) in functions.POINTWISE else 3) for node in work
    )
    return bool(work) and passes - max(map(extent_of, work)) >= MIN_SAVING


def is_view(node: Node) -> bool:
    if unbound(node) is operator.getitem:  # With a tensor in its index, it copies.
        is_basic = not any(map(nodes.is_tensor, node.all_input_nodes[1:]))
        return is_basic if nodes.is_tensor(first(node)) else is_view(first(node))
    return unbound(node) in _VIEWS or nodes.is_rearranging(node)


def is_item(node: Node) -> bool:
    """Whether it takes one of several results."""
    return unbound(node) is operator.getitem and not nodes.is_tensor(first(node))


def tensors_of(node: Node) -> list[torch.Tensor]:
    values = value if isinstance(value := value_of(node), tuple | list) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def size_of(node: Node) -> int:
    """The elements in the largest of its tensors."""
    return max((_torch.size_hint(x.numel()) for x in tensors_of(node)), default=0)


def extent_of(node: Node) -> int:
    return max(map(size_of, (node, *node.all_input_nodes)))

"""Gathers the work between products and neurons into regions, which Inductor compiles.

A region is a connected run of nodes that change nothing and draw nothing.
"""

import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from snncore import _torch
from snncore.compiler import functions, nodes
from snncore.compiler.effects import Effects, memory_of, written_by
from snncore.compiler.nodes import first, unbound, value_of
from snncore.compiler.passes import scans
from snncore.compiler.passes.layout import IS_FREE
from snncore.compiler.regions import inductor
from snncore.compiler.regions.region import FOLLOWS_LAYOUT, Region, Roles
from snncore.compiler.regions.spellings import SPELLINGS
from snncore.ops import layouts, norm_statistics, patches
from snncore.ops.layouts import laid_out_as
from snncore.ops.operands import standing_for, zeros_for

# A region must spare this many elements a pass through memory, since it takes seconds to compile.
MIN_SAVING = 1 << 20
_SHARE_TO_KEEP = (
    8  # Backward gets a sum or a statistic that is this many times smaller than its input.
)
_VIEWS = functions.VIEWING | {layouts.reshape, nodes.itself}
_LAYING_OUT = (layouts.in_order, layouts.to_channels_last)
_OURS = (
    *(layouts.reduce, laid_out_as, standing_for, zeros_for, patches.pixels_of),
    *(norm_statistics.measure, norm_statistics.tracked, norm_statistics.as_affine),
)
_COMPUTING = functions.FUSIBLE.union(_LAYING_OUT, _OURS)
# Equal layers share a region, and so are compiled once.
_known = weakref.WeakValueDictionary[str, Region]()


def refusal(node: Node, effects: Effects) -> str | None:
    """Why a few more passes over a tensor like the node's would get no region."""
    if not inductor.is_available(value_of(node).device):
        return "only a GPU with Triton fuses it. Use one, on a backend other than 'reference'"
    if 4 * _size(node) < MIN_SAVING:
        return "its input is too small to be worth compiling. A larger batch would be"
    if memory_of(node) in effects.written or effects.changes_arguments_of(node):
        return "its output or one of its arguments is changed in place. Write that out of place"
    return None


def can_hold(node: Node) -> bool:
    """Whether a region can have such a call."""
    if not (_is_view(node) or unbound(node) in _COMPUTING) or written_by(node):
        return False
    results, given = _tensors(node), [*map(value_of, node.all_input_nodes)]
    tensors = [*results, *(x for each in node.all_input_nodes for x in _tensors(each))]
    is_simple = all(isinstance(x, torch.Tensor | torch.SymInt | int | tuple | list) for x in given)
    if not (results and is_simple) or len({x.device for x in tensors}) > 1:
        return False
    sizes = (size for x in tensors for size in x.shape)
    return not any(x.is_complex() for x in tensors) and all(map(_torch.is_known_size, sizes))


def _is_view(node: Node) -> bool:
    if unbound(node) is operator.getitem:  # With a tensor in its index, it copies.
        is_basic = not any(map(nodes.is_tensor, node.all_input_nodes[1:]))
        return is_basic if nodes.is_tensor(first(node)) else _is_view(first(node))
    return unbound(node) in _VIEWS or nodes.is_rearranging(node)


def _tensors(node: Node) -> list[torch.Tensor]:
    values = value if isinstance(value := value_of(node), tuple | list) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def _size(node: Node) -> int:
    """The elements in the largest of its tensors."""
    return max((_torch.size_hint(x.numel()) for x in _tensors(node)), default=0)


def _extent(node: Node) -> int:
    return max(map(_size, (node, *node.all_input_nodes)))


def rewrite(graph: Graph) -> int:
    devices = {x.device for node in graph.nodes for x in _tensors(node)}
    if not any(map(inductor.is_available, devices)):
        return 0
    effects, members = Effects(graph), set[Node]()
    for node in graph.nodes:
        if _is_member(node, members, effects):
            members.add(node)
    _gather(graph, members, effects)
    _hoist_reductions(graph, members, effects)
    count = 0
    for run in [*_runs(graph, members, effects)]:
        for region in _connected(run):
            count += _pays(region) and _outline(region, Effects(graph))
    return count


def _is_member(node: Node, members: set[Node], effects: Effects) -> bool:
    if _is_item(node):
        return first(node) in members and nodes.is_tensor(node)
    if not can_hold(node) or not inductor.is_available(_tensors(node)[0].device):
        return False
    # A hook on a view would miss the readers that take it inside a region.
    if _is_view(node) and any(map(effects.is_watched, (node, first(node)))):
        return False
    is_whole = nodes.is_tensor(node) or all(
        unbound(each) is operator.getitem for each in node.users
    )
    is_changed = memory_of(node) in effects.written or effects.changes_arguments_of(node)
    return is_whole and not is_changed


def _gather(graph: Graph, members: set[Node], effects: Effects) -> None:
    """Moves each member down to its first reader, if that is one too."""
    for node in reversed([*graph.nodes]):
        if node not in members or _is_item(node):
            continue
        moved = [node, *(() if nodes.is_tensor(node) else sorted(node.users))]
        readers = [user for each in moved for user in each.users if user not in moved]
        if not readers or (reader := min(readers)) not in members:
            continue
        # BatchNorm changes its running statistics, and leaves no sign of that.
        given = [each for each in node.all_input_nodes if memory_of(each) in effects.given]
        if all(value_of(each).requires_grad for each in given) and effects.is_quiet(node, reader):
            for each in moved:
                reader.prepend(each)


def _hoist_reductions(graph: Graph, members: set[Node], effects: Effects) -> None:
    """Moves each reduction that only a layer reads up to its input, to share a pass over that."""
    for node in [*graph.nodes]:
        given = node.all_input_nodes
        if node not in members or _is_view(node) or len(given) != 1 or not nodes.is_tensor(node):
            continue
        x = given[0]
        is_reduction = _size(node) * _SHARE_TO_KEEP <= _size(x) and not _feeds(node, members)
        if is_reduction and x in members and not _is_item(x) and effects.is_quiet(x, node):
            x.append(node)


def _feeds(node: Node, members: set[Node]) -> bool:
    """Whether members take it on to a result that is far larger."""
    seen, pending = set[Node](), [node]
    while pending:
        later = members.intersection(pending.pop().users) - seen
        seen |= later
        pending += later
    return any(_size(each) >= _size(node) * _SHARE_TO_KEEP for each in seen)


def _is_item(node: Node) -> bool:
    """Whether it takes one of several results."""
    return unbound(node) is operator.getitem and not nodes.is_tensor(first(node))


def _runs(graph: Graph, members: set[Node], effects: Effects) -> Iterator[list[Node]]:
    run: list[Node] = []
    for node in graph.nodes:
        # Users can ask for a watched tensor's gradient, so all of that must pass through it.
        is_cut = any(each in run and effects.is_watched(each) for each in node.all_input_nodes)
        is_number = not _tensors(node) and not any(each in run for each in node.all_input_nodes)
        if is_number and run and isinstance(value_of(node), torch.SymInt | torch.Size | int):
            continue  # A size may be computed in the middle.
        if run and (is_cut or node not in members):
            yield run
            run = []
        run += [node] * (node in members)


def _connected(run: Sequence[Node]) -> list[list[Node]]:
    groups: list[list[Node]] = []
    for node in run:
        joined = [group for group in groups if not {*group}.isdisjoint(node.all_input_nodes)]
        groups = [group for group in groups if group not in joined]
        groups.append(sorted([node, *(each for group in joined for each in group)]))
    return groups


def _pays(region: Sequence[Node]) -> bool:
    """Compares torch's passes through memory with one."""
    work = [
        node for node in region if unbound(node) in _COMPUTING and unbound(node) not in _LAYING_OUT
    ]
    # torch does pointwise work at the speed of memory, and the rest at about a third of that.
    passes = sum(
        _extent(node) * (1 if unbound(node) in functions.POINTWISE else 3) for node in work
    )
    return bool(work) and passes - max(map(_extent, work)) >= MIN_SAVING


def _outline(region: list[Node], effects: Effects) -> bool:
    """Puts one node in the region's place. A view that others read stays outside too."""
    inside, outside = set[Node](), set[Node]()
    for node in reversed(region):
        if not _is_view(node) or not inside.isdisjoint(node.users):
            inside.add(node)
        if _is_view(node) and any(user in outside or user not in region for user in node.users):
            outside.add(node)
    inner = sorted(inside)
    given = [*{x: None for node in inner for x in node.all_input_nodes if x not in inside}]
    computed = [node for node in inner if not _is_view(node)]
    read = [x for x in computed if any(user in outside or user not in region for user in x.users)]
    if not read or any(_tensors(x) and not nodes.is_tensor(x) for x in (*given, *read)):
        return False
    if not all(isinstance(value_of(x), torch.Tensor | torch.SymInt | int) for x in given):
        return False
    tracked = [x for x in given if getattr(value_of(x), "requires_grad", False)]
    seeded = [y for y in read if value_of(y).requires_grad and _is_seeded(y, inside - outside)]
    if not all(effects.has_gradient_of(x, y) for x in tracked for y in seeded):
        return False
    # A node's saved tensors serve one backward pass. Behind a layer, that is so in any case.
    is_shared = all(effects.has_gradient_of(y, z) for y in seeded for z in seeded)
    is_behind = any(map(_is_behind_a_layer, tracked))
    if not (is_shared or is_behind):
        return False
    # An input with later readers passes through, so that its gradients are added in the region.
    later = {x: [user for user in nodes.readers(x) if user > region[-1]] for x in tracked}
    passed = [
        x
        for x, readers in later.items()
        if readers
        and seeded
        and _size(x) == max(map(_extent, computed))
        and effects.is_private(x)
        and is_behind
        and all(effects.has_gradient_of(each, x) for each in tracked)
    ]
    small = [node for node in computed if node not in read and _is_statistic(node)]
    results = [*read, *small]
    roles = Roles(
        exposed={at for at, x in enumerate(given) if effects.may_change(x, after=region[-1])},
        keepable={at for at, y in enumerate(results) if _is_worth_keeping(y, effects)},
        seeded={at for at, y in enumerate((*results, *passed)) if y in (*seeded, *passed)},
    )
    target = _region(given, inner, results, passed, roles)

    graph, after = region[0].graph, region[-1].next
    with graph.inserting_before(after):
        fakes = [*map(value_of, (*results, *passed))]
        call = nodes.add(graph, target, *given, value=fakes)
        items = {
            x: nodes.item(call, at) for at, x in enumerate((*results, *passed)) if x not in small
        }
    for node in sorted(outside):
        after.prepend(node)
    for node, item in items.items():
        item.meta = dict(node.meta)
        for user in later[node] if node in passed else [*node.users]:
            user.replace_input_with(node, item)
    for node in reversed(region):
        if node not in outside:
            graph.erase_node(node)
    return True


def _is_behind_a_layer(node: Node) -> bool:
    """Whether its gradient passes a product or a neuron."""
    behind = {node}
    for each in reversed(node.graph.nodes):
        if each in behind and getattr(value_of(each), "requires_grad", True):
            if scans.scan_of(each) or unbound(each) in (*functions.PRODUCTS, layouts.convolve):
                return True
            behind.update(each.all_input_nodes)
    return False


def _is_seeded(result: Node, inside: set[Node]) -> bool:
    return any(
        user not in inside and unbound(user) is not torch.Tensor.detach for user in result.users
    )


def _is_statistic(node: Node) -> bool:
    """Whether it is a small result of a large tensor, which backward had better not read again."""
    source = first(node) if _is_item(node) else node
    is_small = nodes.is_tensor(node) and _size(node) * _SHARE_TO_KEEP <= _extent(source)
    is_measured = unbound(source) is norm_statistics.measure
    return (is_small or (is_measured and node is not source)) and _is_worth_keeping(node, None)


def _is_worth_keeping(result: Node, effects: Effects | None) -> bool:
    source = first(result) if _is_item(result) else result
    is_alias = unbound(source) in (norm_statistics.tracked, standing_for)
    return not is_alias and (effects is None or effects.is_private(result))


def _region(
    given: Sequence[Node],
    inner: Sequence[Node],
    results: Sequence[Node],
    passed: Sequence[Node],
    roles: Roles,
) -> Region:
    graph = Graph()
    copies = {node: graph.placeholder(f"x{at}") for at, node in enumerate(given)}
    for at, node in enumerate(inner):
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"y{at}")
        if node.meta.get(IS_FREE) and (spelling := SPELLINGS.get(unbound(node))):
            nodes.retarget(copies[node], spelling, *args, **kwargs)
        is_new = not _is_view(node) and unbound(node) not in (*_LAYING_OUT, *_OURS)
        copies[node].meta[FOLLOWS_LAYOUT] = is_new and node.meta.get(IS_FREE, False)
    aliases = [graph.call_function(nodes.itself, (copies[node],)) for node in passed]
    graph.output([*map(copies.__getitem__, results), *aliases])
    device = _tensors(inner[0])[0].device
    calls: Any = [(node.target, node.args, node.kwargs, node.meta) for node in graph.nodes]
    key = repr((calls, [value_of(x) for x in given], roles, device))
    if (region := _known.get(key)) is None:
        region = _known[key] = Region(graph, roles, device)
    return region

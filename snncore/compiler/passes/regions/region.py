"""A region as one autograd node. Its backward pass computes again what it needs of forward.

torch's own compiled node would not do. It has no second derivative, and gives zeros where the
plain model gives None.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from snncore.compiler.passes.regions import inductor
from snncore.ops.layouts import laid_out_as
from snncore.runtime.autograd import save_tensors, saved_tensors
from snncore.runtime.batched import is_batched
from snncore.runtime.snapshots import snapshot

# On a node whose result may be laid out as its largest argument, whatever torch would choose.
FOLLOWS_LAYOUT = "snncore_follows_layout"


class Roles(NamedTuple):
    """Places among a region's arguments and results."""

    exposed: Collection[int]  # The arguments that other code may change before backward.
    keepable: Collection[int]  # The results that never change, so that backward may read them.
    seeded: Collection[int]  # The results whose readers may give them a gradient.


class Region:
    """The target of a node that runs `graph`, and returns its results."""

    __name__ = "region"

    def __init__(self, graph: Graph, roles: Roles, device: torch.device) -> None:
        self._module, self._roles, self._device = GraphModule({}, graph), roles, device
        self._passes: dict[Hashable, _Passes] = {}

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        is_tracking, kind = torch.is_grad_enabled(), self._device.type
        tracked = tuple(is_tracking and getattr(x, "requires_grad", False) for x in arguments)
        autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # Equal regions are shared among captures, so Dynamo's guards on these do not help.
        settings = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
        if (passes := self._passes.get(key := (tracked, autocast, settings))) is None:
            run = functools.partial(_run, self._module, (kind, *autocast))
            passes = _Passes(run, arguments, tracked, self._roles, self._device)
            self._passes[key] = passes
        if not any(tracked):
            with torch.no_grad():
                return passes.results(arguments)
        copied = passes.needed.intersection(self._roles.exposed)
        given = [snapshot(x) if at in copied else x for at, x in enumerate(arguments)]
        results: Sequence[Tensor] = _Node.apply(passes, *given)
        return results


_Substitute = Callable[[int, Tensor], Tensor]


def _run(
    module: GraphModule, autocast: Any, arguments: Sequence[Any], change: _Substitute | None = None
) -> Any:
    kind, dtype, is_on = autocast
    with torch.autocast(kind, dtype, is_on, cache_enabled=False):
        return _Runner(module, change).run(*arguments)


class _Runner(Interpreter):
    """`change` replaces each result, given its place, before the rest of the graph reads it."""

    def __init__(self, module: GraphModule, change: _Substitute | None) -> None:
        super().__init__(module)
        results: Any = module.graph.output_node().args[0]
        self._change, self._places = change, {node: at for at, node in enumerate(results)}

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        if n.meta.get(FOLLOWS_LAYOUT) and isinstance(result, Tensor):
            given = [self.env[each] for each in n.all_input_nodes]
            alike = [x for x in given if isinstance(x, Tensor) and x.dim() == result.dim()]
            result = laid_out_as(result, max(alike, key=Tensor.numel)) if alike else result
        return (
            self._change(self._places[n], result) if self._change and n in self._places else result
        )


class _Passes:
    """Both passes, for arguments of which those in `tracked` want a gradient."""

    def __init__(
        self,
        run: Callable[..., Sequence[Tensor]],
        arguments: Sequence[Any],
        tracked: Sequence[bool],
        roles: Roles,
        device: torch.device,
    ) -> None:
        self._run, self._tracked, self.roles, self.device = run, tracked, roles, device
        self.is_differentiable: list[bool] = []
        self._forward = inductor.Compiled(self._outputs, device)
        self.backward = inductor.Compiled(self.gradients, device)
        # The places of the tensors that backward reads. The results' follow the arguments'.
        try:
            self.needed = self._find_needed(arguments) if any(tracked) else set()
        except Exception:  # The first call fails to compile too, and reports that.
            self.needed = {at for at, x in enumerate(arguments) if isinstance(x, Tensor)}
            self.roles = roles._replace(keepable=())

    def results(self, arguments: Sequence[Any]) -> list[Tensor]:
        """Each is a tensor of its own, since autograd forbids changing a view from a Function."""
        return [each.detach() for each in self._forward(*map(_detached, arguments))]

    def _outputs(self, *arguments: Any) -> Sequence[Tensor]:
        with torch.enable_grad():
            results = self._run(self._leaves(arguments))
        self.is_differentiable = [y.requires_grad for y in results]
        return results

    def _find_needed(self, arguments: Sequence[Any]) -> set[int]:
        fakes, roles = self._forward.trace(arguments).results, self.roles
        results = [*enumerate(inductor.empty_like(y, "meta") for y in fakes)]
        kept = [y if at in roles.keepable else None for at, y in results]
        seeds = [
            y if at in roles.seeded and self.is_differentiable[at] else None for at, y in results
        ]
        if all(each is None for each in seeds):
            return set()
        read = self.backward.trace([*arguments, *kept, *seeds]).read
        return read.intersection(range(len(arguments) + len(kept)))

    def _leaves(self, arguments: Sequence[Any]) -> list[Any]:
        """Tensors of their own, since one argument may be another, or be computed from it."""
        return [
            x if not wants else x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            for x, wants in zip(arguments, self._tracked, strict=True)
        ]

    def gradients(self, *given: Any) -> list[Tensor | None]:
        """Takes the arguments, each result that was kept, and each result's gradient."""
        count, is_first = len(self._tracked), [True]
        middle = (len(given) + count) // 2
        kept, incoming = given[count:middle], given[middle:]

        def recall(place: int, computed: Tensor) -> Any:
            known = kept[place]
            return computed if known is None else _Recalled.apply(known, computed, is_first)

        with torch.enable_grad():
            leaves = self._leaves(given[:count])
            results = self._run(leaves, recall)
        seeds = [pair for pair in zip(results, incoming, strict=True) if pair[1] is not None]
        wanted = [x for x, wants in zip(leaves, self._tracked, strict=True) if wants]
        roots, gradients = zip(*seeds, strict=True)
        found = iter(
            torch.autograd.grad(
                roots, wanted, gradients, create_graph=torch.is_grad_enabled(), allow_unused=True
            )
        )
        is_first.clear()
        pairs = zip(leaves, (next(found) if x else None for x in self._tracked), strict=True)
        return [None if dx is None else laid_out_as(dx, x) for x, dx in pairs]


class _Recalled(torch.autograd.Function):
    """A result as forward left it, so that backward need not compute it again.

    The first backward pass goes on through the region. A second derivative goes to the result.
    """

    @staticmethod
    def forward(ctx: Any, known: Tensor, computed: Tensor, is_first: list[bool]) -> Tensor:
        ctx.is_first = is_first
        ctx.set_materialize_grads(False)
        if not computed.requires_grad:
            ctx.mark_non_differentiable(known := known.detach())
            return known
        return known.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return (None, gradient, None) if ctx.is_first else (gradient, None, None)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *arguments: Any) -> Any:
        results = passes.results(arguments)
        given = (*arguments, *results)
        save_tensors(ctx, *(x if at in passes.needed else None for at, x in enumerate(given)))
        ctx.passes, ctx.shapes = passes, [inductor.empty_like(x, "meta") for x in given]
        ctx.set_materialize_grads(False)
        pairs = zip(results, passes.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(y for y, wants in pairs if not wants))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        passes, count = ctx.passes, len(ctx.shapes) - len(incoming)
        if all(each is None for each in incoming):
            return (None,) * (1 + count)
        pairs = zip(saved_tensors(ctx), ctx.shapes, strict=True)
        given = [like if x is None else x for x, like in pairs]
        for place in {*range(len(incoming))}.difference(passes.roles.keepable):
            given[count + place] = None
        if torch.is_grad_enabled() or is_batched(incoming):
            return None, *passes.gradients(*inductor.with_memory(given, passes.device), *incoming)
        # One layout, so that a recording finds the kernels that earlier calls have built.
        laid_out = [
            None if dy is None else laid_out_as(dy, y)
            for dy, y in zip(incoming, ctx.shapes[count:], strict=True)
        ]
        return None, *passes.backward(*map(_detached, (*given, *laid_out)))

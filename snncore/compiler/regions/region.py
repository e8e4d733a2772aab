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

from snncore.backends.layout import memory_order
from snncore.compiler.regions import inductor
from snncore.ops.layouts import in_order, laid_out_as
from snncore.runtime.autograd import save_tensors, saved_tensors
from snncore.runtime.batched import is_batched
from snncore.runtime.snapshots import snapshot

# On a node whose result may be laid out as its largest argument, whatever torch would choose.
FOLLOWS_LAYOUT = "snncore_follows_layout"


class Region:
    """The target of a node that runs `graph`, and returns its results as a tuple.

    `exposed` has the places of the arguments that other code may change before backward. `keepable`
    has those of the results that never change, so that backward may read them.
    """

    __name__ = "region"

    def __init__(
        self,
        graph: Graph,
        exposed: Collection[int],
        keepable: Collection[int],
        device: torch.device,
    ) -> None:
        self._module, self._device = GraphModule({}, graph), device
        self._exposed, self._keepable = exposed, keepable
        self._passes: dict[Hashable, _Passes] = {}

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        is_tracking, kind = torch.is_grad_enabled(), self._device.type
        tracked = tuple(is_tracking and getattr(x, "requires_grad", False) for x in arguments)
        autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        if (passes := self._passes.get((tracked, autocast))) is None:
            run = functools.partial(_run, self._module, (kind, *autocast))
            passes = _Passes(run, arguments, tracked, self._keepable, self._device)
            self._passes[tracked, autocast] = passes
        if not any(tracked):
            with torch.no_grad():
                return [each.detach() for each in passes.forward(*arguments)]
        copied = passes.needed.intersection(self._exposed)
        given = [snapshot(x) if at in copied else x for at, x in enumerate(arguments)]
        results: Sequence[Tensor] = _Node.apply(passes, *given)
        return results


_Substitute = Callable[[int, Tensor], Tensor]


def _run(
    module: GraphModule, autocast: Any, arguments: Sequence[Any], change: _Substitute | None = None
) -> Any:
    with torch.autocast(*autocast, cache_enabled=False):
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
        keepable: Collection[int],
        device: torch.device,
    ) -> None:
        self._run, self._tracked, self.device = run, tracked, device
        self.forward = inductor.Compiled(lambda *given: run(given), device)
        self.backward = inductor.Compiled(self.gradients, device)
        if any(tracked):
            analyse = functools.partial(self._analyse, arguments, keepable)
            self.is_differentiable, self.needed = inductor.in_a_clean_thread(analyse)

    def _analyse(
        self, arguments: Sequence[Any], keepable: Collection[int]
    ) -> tuple[list[bool], set[int]]:
        """Which results have a gradient, and the places of the tensors that backward reads.

        The results' places follow the arguments'.
        """
        examples = [inductor.empty_like(x, self.device) for x in arguments]
        is_differentiable: list[bool] = []

        def forward(*given: Any) -> Sequence[Tensor]:
            with torch.enable_grad():
                results = self._run(self._leaves(given))
            is_differentiable[:] = [y.requires_grad for y in results]
            return results

        fakes = inductor.results_of(forward, examples)
        kept = [y if at in keepable else None for at, y in enumerate(fakes)]
        incoming = [y if wants else None for y, wants in zip(fakes, is_differentiable, strict=True)]
        examples += [inductor.empty_like(y, self.device) for y in (*kept, *incoming)]
        given = inductor.trace(self.gradients, examples).graph.find_nodes(op="placeholder")
        candidates = range(len(arguments) + len(kept))
        needed = {at for at in candidates if given[at].users and isinstance(examples[at], Tensor)}
        return is_differentiable, needed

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


class _Shapes(NamedTuple):
    """A meta tensor for each tensor of a call."""

    arguments: list[Any]
    results: list[Tensor]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *arguments: Any) -> Any:
        results = [each.detach() for each in passes.forward(*arguments)]
        given = (*arguments, *results)
        save_tensors(ctx, *(x if at in passes.needed else None for at, x in enumerate(given)))
        ctx.passes = passes
        ctx.shapes = _Shapes(
            *([inductor.empty_like(x, "meta") for x in group] for group in (arguments, results))
        )
        ctx.set_materialize_grads(False)
        pairs = zip(results, passes.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(y for y, wants in pairs if not wants))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        passes, (arguments, results), saved = ctx.passes, ctx.shapes, saved_tensors(ctx)
        if all(each is None for each in incoming):
            return (None,) * (1 + len(arguments))
        pairs = zip(saved, arguments, strict=False)
        given = [*(like if x is None else x for x, like in pairs), *saved[len(arguments) :]]
        if torch.is_grad_enabled() or is_batched(incoming):
            return None, *passes.gradients(*inductor.with_memory(given, passes.device), *incoming)
        # One layout, so that a recording finds the kernels that earlier calls have built.
        laid_out = [
            None if dy is None else in_order(dy, memory_order(y.stride()))
            for dy, y in zip(incoming, results, strict=True)
        ]
        return None, *passes.backward(
            *(x.detach() if torch.is_tensor(x) else x for x in given), *laid_out
        )

"""One CUDA graph of each pass, with the tensors that they read and write."""

import contextlib
import itertools
import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.compiler.cuda_graphs import cuda
from snncore.compiler.cuda_graphs.plan import ReplayPlan
from snncore.compiler.cuda_graphs.reach import group_outputs
from snncore.runtime.snapshots import mark_frozen

_log = logging.getLogger("snncore")
Run = Callable[..., Sequence[Tensor]]


class Pool:
    """Memory that recordings share. From a forward pass to its backward pass, one holds it."""

    def __init__(self, stream: Hashable) -> None:
        self.stream, self.handle, self.lock = stream, cuda.new_pool(), threading.RLock()
        self.bytes = 0
        self.owners: weakref.WeakSet[Any] = weakref.WeakSet()  # Each has a list of `recordings`.
        self._holder: Callable[[], object] = type(None)

    def holder(self) -> object:
        """The backward pass that still needs the tensors in it, or None."""
        return self._holder()

    def hold(self, node: object) -> None:
        self._holder = type(None) if node is None else weakref.ref(node)


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()  # Each lives as long as its recordings.


def free_pool(stream: Hashable) -> Pool:
    for pool in list(_pools):
        if pool.stream == stream and pool.holder() is None:
            return pool
    _pools.add(pool := Pool(stream))
    return pool


def make_room(device: torch.device) -> None:
    """A call with no CUDA graph cannot use a pool. If it may need that memory, the pool goes."""
    stream = cuda.stream(device)
    pools = [pool for pool in _pools if pool.stream == stream]
    sizes = [pool.bytes for pool in pools]
    if pools and cuda.unallocated_bytes(device) - sum(sizes) < max(sizes):
        for pool in (pool for pool in pools if pool.holder() is None):
            _log.info("CUDA graphs are dropped, since a call without one may need their memory")
            _pools.discard(pool)
            for owner in pool.owners:
                owner.recordings = [each for each in owner.recordings if each.pool is not pool]


class Recording:
    """`seeded` has the places of the outputs that get a gradient."""

    def __init__(
        self, run: Run, plan: ReplayPlan, inputs: Sequence[Any], seeded: Sequence[int], pool: Pool
    ) -> None:
        self.plan, self.seeded, self.pool = plan, seeded, pool
        self.random_state: Tensor | None = None  # What the last replay drew from, if it drew.
        # New leaves, so that recording fires no hook and leaves no node on the user's tensors.
        self._inputs = given = list(inputs)
        for place in (*plan.fixed, *plan.copied):
            tensor = inputs[place]
            own = tensor.data if place in plan.fixed else _empty_like(tensor)
            given[place] = own.requires_grad_(tensor.requires_grad)
        for place in plan.numbers:
            given[place] = torch.empty_like(inputs[place], device=plan.device)
        self._copies = [_span(given[place].detach()) for place in plan.copied]
        for place in plan.copied:
            mark_frozen(given[place])
        kept = [given[place].detach() for place in plan.kept] if seeded else []
        leaves = {p: given[p] for p in (*plan.fixed, *plan.copied) if given[p].requires_grad}
        computed = {place for place in leaves if not inputs[place].is_leaf}
        results: list[Tensor] = []

        def forward() -> list[Tensor]:
            before = _joined(kept, plan.device)
            # A cached cast would be missing from the graph, or outlive it.
            with _no_autocast_cache():
                results[:] = run(*given)
            # On the recording's stream, since a view may get its node only when that is read.
            self.groups = group_outputs(results, seeded, leaves, computed)
            return [before, *(result.detach() for result in results)]

        def backward() -> Sequence[Tensor | None]:
            roots = [results[place] for place in seeded]
            with torch.autocast(plan.device.type, enabled=False):
                return torch.autograd.grad(
                    roots, [*leaves.values()], self._incoming, allow_unused=True
                )

        reserved = cuda.reserved_bytes(plan.device)
        (self._kept, *self._outputs), self._forward = cuda.record(forward, plan.device, pool.handle)
        # A monitor passes its shapes as empty tensors, which nobody can change or differentiate.
        self._is_copied = [at < plan.own_outputs or x.numel() > 0 for at, x in enumerate(results)]
        self._incoming = [torch.zeros_like(results[place]) for place in seeded]
        self.gradients: dict[int, Tensor] = {}  # By the place of each input that gets one.
        if seeded:
            found, self._backward = cuda.record(backward, plan.device, pool.handle)
            pairs = zip(leaves, found, strict=True)
            self.gradients = {place: each for place, each in pairs if each is not None}
        results.clear()
        pool.bytes += cuda.reserved_bytes(plan.device) - reserved

    def forward(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Call it with no grad. The results are the caller's to keep."""
        _copy_each(self._copies, [_span(inputs[place]) for place in self.plan.copied])
        for place in self.plan.numbers:
            self._inputs[place].fill_(float(inputs[place]))
        self.random_state = self._forward()
        torch.autograd.graph.increment_version([inputs[place] for place in self.plan.versioned])
        copies = iter(_copies_of([*itertools.compress(self._outputs, self._is_copied)]))
        pairs = zip(self._outputs, self._is_copied, strict=True)
        return [next(copies) if is_copied else output for output, is_copied in pairs]

    def kept_values(self) -> Tensor:
        """What the inputs at `plan.kept` held before the last replay, for `split_values`."""
        return self._kept.clone()

    def backward(self, incoming: Sequence[Tensor]) -> dict[int, Tensor]:
        _copy_each(self._incoming, incoming)
        self._backward()
        return dict(zip(self.gradients, _copies_of([*self.gradients.values()]), strict=True))


@contextlib.contextmanager
def _no_autocast_cache() -> Iterator[None]:
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _joined(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Joins the tensors' bytes in one tensor, which the host copies far faster than many."""
    flat = [each.contiguous().as_strided((each.numel(),), (1,)) for each in tensors]
    none = torch.empty(0, dtype=torch.uint8, device=device)
    return torch.cat([each.view(torch.uint8) for each in flat]) if flat else none


def split_values(joined: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(joined.split_with_sizes([each.nbytes for each in like]), like, strict=True)
    return [part.clone().view(each.dtype).view(each.shape) for part, each in pairs]


def _copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies the tensors, and keeps their strides."""
    copies = [*map(_empty_like, tensors)]
    _copy_each([*map(_span, copies)], [*map(_span, tensors)])
    return copies


def _copy_each(copies: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    """torch takes one kernel for them all only if they have one dtype."""
    groups = defaultdict(list)
    for copy, tensor in zip(copies, tensors, strict=True):
        if copy.numel():
            groups[copy.dtype].append((copy, tensor))
    for pairs in groups.values():
        _torch.copy_each(*zip(*pairs, strict=True))


def _empty_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _span(tensor: Tensor) -> Tensor:
    """A tensor's memory from first element to last. Unlike an expanded tensor, it takes a copy."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((reach + 1,), (1,))

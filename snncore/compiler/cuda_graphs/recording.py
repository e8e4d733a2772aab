"""One CUDA graph of each pass, with the tensors that they read and write."""

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.compiler.cuda_graphs import cuda
from snncore.compiler.cuda_graphs.copies import Inlet, Outlet, empty_like
from snncore.compiler.cuda_graphs.plan import ReplayPlan
from snncore.compiler.cuda_graphs.reach import find_reach
from snncore.runtime.snapshots import mark_frozen

_log = logging.getLogger("snncore")
Run = Callable[..., Sequence[Tensor]]


class Loan:
    """A tensor in a pool. It becomes a copy only if it is still held at the next forward pass."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Pool:
    """Memory that recordings share. From a forward pass to its backward pass, one holds it."""

    def __init__(self, stream: Hashable) -> None:
        self.stream, self.handle, self.lock = stream, cuda.new_pool(), threading.RLock()
        self.bytes = 0
        self.owners: weakref.WeakSet[Any] = weakref.WeakSet()  # Each has a list of `recordings`.
        self._holder: Callable[[], object] = type(None)
        self._loan: Callable[[], Loan | None] = type(None)

    def lend(self, tensor: Tensor) -> Loan:
        self._loan = weakref.ref(loan := Loan(tensor))
        return loan

    def take_back(self) -> None:
        """Call it before any graph of this pool is recorded, or runs forward."""
        if (loan := self._loan()) is not None:
            loan.tensor, self._loan = loan.tensor.clone(), type(None)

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
    is_tight = pools and cuda.free_bytes(device) < max(sizes)  # This is far quicker to ask.
    if is_tight and cuda.unallocated_bytes(device) - sum(sizes) < max(sizes):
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
        pool.take_back()
        # A copy below would otherwise pin one of the large blocks that earlier calls have freed.
        torch.cuda.empty_cache()
        # New leaves, so that recording fires no hook and leaves no node on the user's tensors.
        self._inputs = given = list(inputs)
        for place in (*plan.fixed, *plan.copied, *plan.unread):
            tensor = inputs[place]
            own = tensor.data if place in plan.fixed else empty_like(tensor)
            given[place] = own.requires_grad_(tensor.requires_grad)
        for place in plan.numbers:
            given[place] = torch.empty_like(inputs[place], device=plan.device)
        self.unread = {place: given[place] for place in plan.unread}
        self._copies = self._inlet({at: given[at].detach() for at in plan.copied}, of_inputs=True)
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
            self.reach = find_reach(results, seeded, leaves, computed)
            return [before, *(result.detach() for result in results)]

        def backward() -> Sequence[Tensor | None]:
            roots = [results[place] for place in seeded]
            with torch.autocast(plan.device.type, enabled=False):
                return torch.autograd.grad(
                    roots, [*leaves.values()], [*self._incoming.values()], allow_unused=True
                )

        reserved = cuda.reserved_bytes(plan.device)
        (self._kept, *outputs), self._forward = cuda.record(forward, plan.device, pool.handle)
        # A monitor passes its shapes as empty tensors, which nobody can change or differentiate.
        self._shapes = {
            at: y for at, y in enumerate(outputs) if at >= plan.own_outputs and not y.numel()
        }
        skipped = {*self._shapes, *plan.detached}
        self._outputs = self._outlet({at: y for at, y in enumerate(outputs) if at not in skipped})
        self._incoming = {place: torch.zeros_like(results[place]) for place in seeded}
        self._filled = Inlet({})  # Those of them that are not 0.
        gradients = {}
        if seeded:
            found, self._backward = cuda.record(backward, plan.device, pool.handle)
            pairs = zip(leaves, found, strict=True)
            gradients = {place: each for place, each in pairs if each is not None}
        self.reached, self._gradients = [*gradients], self._outlet(gradients, of_inputs=True)
        self.unreached = computed.intersection(plan.copied) - self.reach.inputs
        results.clear()
        pool.bytes += cuda.reserved_bytes(plan.device) - reserved

    def _inlet(self, tensors: Mapping[int, Tensor], *, of_inputs: bool = False) -> Inlet:
        """For copies of the inputs, or else for the outputs' gradients."""
        return Inlet(tensors, spanned=tensors if of_inputs else ())

    def _outlet(self, tensors: Mapping[int, Tensor], *, of_inputs: bool = False) -> Outlet:
        """For the outputs, or else for the inputs' gradients."""
        return Outlet(tensors)

    def forward(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Call it with no grad. The results are the caller's to keep."""
        self.pool.take_back()
        self._copies.fill(inputs)
        for place in self.plan.numbers:
            self._inputs[place].fill_(float(inputs[place]))
        self.random_state = self._forward()
        if versioned := self.plan.versioned:
            torch.autograd.graph.increment_version([*map(inputs.__getitem__, versioned)])
        outputs = self._outputs.copies() | self._shapes
        for place, original in self.plan.detached.items():
            outputs[place] = outputs[original].detach()
        return [*map(outputs.__getitem__, range(len(outputs)))]

    def kept_values(self) -> "Loan":
        """What the inputs at `plan.kept` held before the last replay, for `split_values`."""
        return self.pool.lend(self._kept)

    def backward(self, arriving: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Returns the gradient of each input in `reached`. A seeded output with none takes 0."""
        if self._filled.places != arriving.keys():
            for place in self._filled.places.difference(arriving):
                self._incoming[place].zero_()
            self._filled = self._inlet({place: self._incoming[place] for place in arriving})
        self._filled.fill(arriving)
        self._backward()
        return self._gradients.copies()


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

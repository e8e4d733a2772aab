"""Compiles a pure function of tensors with Inductor, for each kind of call that it gets."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule

from snncore import _torch
from snncore.backends.contract import Request
from snncore.backends.failures import summarize, warn_of_fallback
from snncore.backends.layout import is_in_memory, memory_order
from snncore.backends.reference import ReferenceBackend
from snncore.backends.selection import Preference, first_accepting
from snncore.compiler.nodes import first
from snncore.ops.layouts import in_order

_T = TypeVar("_T")
Function = Callable[..., Sequence[Any]]
# The first shapes get kernels of their own. Later ones share slower kernels that take any size.
_FIXED_SHAPES, _MAX_VERSIONS, _MAX_KINDS = 3, 8, 1024
# Without it, Inductor would skip the rounding to 16 bits that the plain model does.
_OPTIONS = {"emulate_precision_casts": True}
# One thread for good, since torch can crash after a thread that has traced has ended.
_thread = ThreadPoolExecutor(1, "snncore-compiler")


def is_available(device: torch.device) -> bool:
    """Whether regions are compiled there. Users who choose the reference backend get torch's."""
    if device.type != "cuda" or not _torch.has_triton():
        return False
    backend = first_accepting(Preference.current(), Request(device, torch.float32, frozenset()))
    return type(backend) is not ReferenceBackend


def _in_a_clean_thread(device: torch.device, work: Callable[..., _T], *arguments: Any) -> _T:
    """Runs it away from this thread's modes and hooks, which a trace would follow."""

    def run() -> _T:
        # Autograd's own thread may be the one that waits for this.
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.no_grad(),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            return work(*arguments)

    return _thread.submit(run).result()


def empty_like(value: Any, device: torch.device | str) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)


def with_memory(arguments: Sequence[Any], device: torch.device) -> list[Any]:
    """The arguments, with an empty tensor in the place of each meta tensor."""
    return [empty_like(x, device) if getattr(x, "is_meta", False) else x for x in arguments]


class Compiled:
    """Call it with no grad, on tensors, integers and None. It returns tensors and None.

    A meta tensor may stand for one whose values the function does not read.
    """

    def __init__(self, function: Function, device: torch.device) -> None:
        self._function, self._device = function, device
        self._kinds: dict[Hashable, Function] = {}
        self._traces: dict[Hashable, Trace] = {}
        self._versions: list[Trace] = []
        self._has_failed = False

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if (run := self._kinds.get(kind := _kind_of(arguments))) is None:
            # Inductor times its kernels on their first run, which a recording forbids.
            if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return self._plain(*arguments)
            if len(self._kinds) >= _MAX_KINDS:
                self._kinds.clear()
            run = self._kinds[kind] = self._choose(arguments)
        return run(*arguments)

    def trace(self, arguments: Sequence[Any]) -> "Trace":
        if (kind := _kind_of(arguments)) not in self._traces:
            is_symbolic = len(self._versions) >= _FIXED_SHAPES
            given = (self._function, arguments, self._device, is_symbolic)
            self._traces[kind] = _in_a_clean_thread(self._device, Trace, *given)
        return self._traces[kind]

    def _plain(self, *arguments: Any) -> Sequence[Any]:
        return self._function(*with_memory(arguments, self._device))

    def _choose(self, arguments: Sequence[Any]) -> Function:
        if not all(is_in_memory(x) for x in arguments if isinstance(x, Tensor)):
            return self._plain
        if version := next((each for each in self._versions if each.takes(arguments)), None):
            return version
        if self._has_failed or len(self._versions) >= _MAX_VERSIONS:
            return self._plain
        try:
            _in_a_clean_thread(self._device, (version := self.trace(arguments)).compile)
            version(*arguments)  # Triton builds its launchers only now.
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            warn_of_fallback("torch", {"Inductor": [f"it failed to compile: {summarize(error)}"]})
            self._has_failed = True
            return self._plain
        self._versions.append(version)
        return version


def _kind_of(arguments: Sequence[Any]) -> Hashable:
    return tuple(
        (x.shape, x.stride(), x.dtype, is_in_memory(x)) if isinstance(x, Tensor) else x
        for x in arguments
    )


class Trace:
    """The function as a graph of ATen's ops, for one kind of call or, if symbolic, for many.

    Attributes:
        read: The places of the arguments that it reads.
        results: A fake of each tensor that it returns.
    """

    def __init__(
        self, function: Function, arguments: Sequence[Any], device: torch.device, is_symbolic: bool
    ) -> None:
        self._types, self._is_symbolic = _types_of(arguments), is_symbolic
        given = Tensor | int if is_symbolic else Tensor  # Otherwise integers are built in.
        self._places = places = [at for at, x in enumerate(arguments) if isinstance(x, given)]
        others = [None if at in places else x for at, x in enumerate(arguments)]

        def on_tensors(*values: Any) -> list[Tensor]:
            known = dict(zip(places, values, strict=True))
            results = function(*(known.get(at, x) for at, x in enumerate(others)))
            self._is_returned = [each is not None for each in results]
            return [each for each in results if each is not None]

        with _torch.fake_mode(is_symbolic):
            examples = [empty_like(arguments[at], device) for at in places]
        tracer = _torch.make_fx(on_tensors, tracing_mode="symbolic" if is_symbolic else "fake")
        self._module = _without_dead_code(tracer(*examples))
        inputs = self._module.graph.find_nodes(op="placeholder")
        self._fakes = [node.meta["val"] for node in inputs]
        self.read = {at for at, node in zip(places, inputs, strict=True) if node.users}
        self.results = [node.meta["val"] for node in first(self._module.graph.output_node())]

    def compile(self) -> None:
        self._orders = [*map(_dense_order, self.results)]
        self._run = _torch.compile_with_inductor(self._module, self._fakes, _OPTIONS)
        self._fits = _torch.guard_of(self._fakes) if self._is_symbolic else None

    def takes(self, arguments: Sequence[Any]) -> bool:
        """Whether its kernels serve a new kind of call."""
        if self._fits is None or _types_of(arguments) != self._types:
            return False
        # The examples began at the start of their memory, and the guards would insist on that.
        return self._fits([empty_like(arguments[at], "meta") for at in self._places])

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        results = self._run(*map(arguments.__getitem__, self._places))
        # Inductor keeps the strides of its own trace, which can differ from torch's.
        pairs = zip(results, self._orders, strict=True)
        laid_out = (y if order is None else in_order(y, order) for y, order in pairs)
        return [next(laid_out) if is_returned else None for is_returned in self._is_returned]


def _without_dead_code(module: GraphModule) -> GraphModule:
    """A copy into a new tensor, as `in_order` makes it, would count as a side effect."""
    aten = torch.ops.aten
    for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default):
        if first(node).target is aten.new_empty_strided.default and len(first(node).users) == 1:
            node.target = aten.copy.default
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _types_of(arguments: Sequence[Any]) -> list[Any]:
    return [(x.dtype, x.dim()) if isinstance(x, Tensor) else type(x) for x in arguments]


def _dense_order(fake: Tensor) -> tuple[int, ...] | None:
    """The order of its axes in memory, or None if it has gaps or repeats."""
    shape, strides = ([*map(_torch.size_hint, sizes)] for sizes in (fake.shape, fake.stride()))
    order = memory_order(strides)
    probe = torch.empty_strided(shape, strides, device="meta")
    return order if probe.permute(order).is_contiguous() else None

"""One CUDA graph, which leaves the random generator and the GPU free for other threads."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Generator, Tensor

from snncore import _torch
from snncore.backends import cuda_driver
from snncore.compiler.cuda_graphs.draws import drawing_from

_T = TypeVar("_T")


class CudaGraph:
    """A CUDA graph with a generator of its own, which each replay sets from torch's default."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._graph = device, torch.cuda.CUDAGraph()
        self._default = torch.cuda.default_generators[device.index]
        self._generator = self._default.clone_state()
        self._drawn: int | None = None  # How far a replay advances a generator, once one has run.

    def record(self, work: Callable[[], _T], pool: Any) -> _T:
        """Records `work` on the current stream, and returns its result."""
        self._begin(pool)
        try:
            with drawing_from(self._generator):
                return work()
        except BaseException:
            # torch cleans up only after a recording that is whole, and warns of an empty one.
            cuda_driver.restart_spoiled_capture(torch.cuda.current_stream())
            torch.zeros(1, device=self._device)
            raise
        finally:
            self._graph.capture_end()

    def _begin(self, pool: Any) -> None:
        def begin() -> None:
            self._graph.capture_begin(pool, capture_error_mode="thread_local")

        if _torch.is_at_least("2.13"):
            self._graph.register_generator_state(self._generator)
            begin()
        else:
            with _InPlaceOfDefault(self._default, self._generator):
                begin()

    def replay(self) -> Tensor | None:
        """Returns the generator's state from before the replay, or None if it draws nothing."""
        if self._drawn == 0:
            self._graph.replay()
            return None
        self._generator.set_state(state := self._default.get_state())
        start = self._generator.get_offset()
        self._skip(self._drawn or 0)  # First, so that no other thread gets the same numbers.
        self._graph.replay()
        if self._drawn is None:
            self._drawn = self._generator.get_offset() - start
            self._skip(self._drawn)
        return state

    def _skip(self, count: int) -> None:
        if count:
            self._default.set_offset(self._default.get_offset() + count)


class _InPlaceOfDefault(_torch.DispatchMode):  # type: ignore[misc]
    """Makes `capture_begin` lock our generator, and not the default one.

    Before torch 2.13, it takes the default generator's state, allocates two tensors for it, and
    then makes every other thread's draw from it raise. So the default has our state until that
    first allocation.
    """

    def __init__(self, default: Generator, own: Generator) -> None:
        super().__init__()
        self._default, self._own = default, own
        self._original: Generator | None = None

    def __enter__(self) -> Any:
        self._original = self._default.graphsafe_get_state()
        self._own.set_state(self._original.get_state())
        self._default.graphsafe_set_state(self._own)
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._restore()

    @_torch.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._restore()
        return op(*args, **kwargs or {})

    def _restore(self) -> None:
        if self._original is not None:
            if self._own.get_offset() != self._original.get_offset():
                self._original.set_state(self._own.get_state())  # Another thread has drawn.
            self._default.graphsafe_set_state(self._original)
            self._original = None

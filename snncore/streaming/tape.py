"""Records the operations of one run, and binds them so that they can run again on the same memory.

That leaves out all Python around them, all views, and whatever depends on constants alone.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.contract import Job, Kernel
from snncore.backends.selection import Preference
from snncore.compiler import functions
from snncore.compiler.cuda_graphs.draws import draw
from snncore.runtime.call import split
from snncore.runtime.launch_spec import Variant, result_names
from snncore.runtime.op_call import op_operands, op_program
from snncore.runtime.passes import forward_pass
from snncore.streaming.signals import tensors_in

Bound = Callable[[], object]
_COPYING = ("clone.default", "_to_copy.default")


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _memories(values: Any) -> set[int]:
    return {*map(memory_of, tensors_in(values))}


class _Entry(NamedTuple):
    bind: Callable[..., Bound]  # It takes the arguments.
    arguments: Sequence[Any]
    reads: Collection[int]
    writes: Collection[int]
    draws: bool = False


class Tape(_torch.DispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._entries: list[_Entry] = []
        self._held: list[Any] = []  # While it records, no two tensors may get the same address.

    @_torch.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.snncore.scan_forward.default:
            return self._launch(_torch.op_arguments(op, args, kwargs))
        results, reads = op(*args, **kwargs), _memories((args, kwargs))
        self._held.append((args, kwargs, results))
        draws = functions.is_seeded(op)
        run = functools.partial(draw, op) if draws else op
        if written := _memories(_torch.written_arguments(op, args, kwargs)):
            self._entries.append(_Entry(_as_it_is, (run, args, kwargs), reads, written, draws))
        elif (written := _memories(results) - reads) and "empty" not in op.__name__:
            arguments: Any = run, args, kwargs, results
            bind: Any = _copying_results
            if op.__name__ in _COPYING:
                bind, arguments = _as_it_is, (Tensor.copy_, (results, args[0]), {})
            elif not draws and (function := _with_out(op, args, kwargs, results)):
                bind, arguments = _as_it_is, (function, args, {**kwargs, "out": results})
            self._entries.append(_Entry(bind, arguments, reads, written, draws))
        return results

    def _launch(self, given: Mapping[str, Any]) -> Sequence[Tensor]:
        program, x = op_program(given["text"]), given["tensors"][0]
        operands = op_operands(
            program.step, given["tensors"], given["kinds"], given["numbers"], None
        )
        variant = Variant(program, Preference.resolve(given["backend"]), x.dtype)
        names = result_names(program, x, final_state=given["final_state"], training=False)
        launch = forward_pass(variant, operands, names.flat(), self._recording)
        with self:  # A launch may first copy a tensor that its kernel cannot address.
            return [*launch(*split(operands))]

    def _recording(self, job: Job, kernel: Kernel) -> Kernel:
        def run(*arguments: Any) -> None:
            bind = kernel.bind or functools.partial(functools.partial, kernel.run)
            first = len(arguments) - len(job.outputs)
            memories = _memories(arguments[:first]), _memories(arguments[first:])
            self._entries.append(_Entry(bind, arguments, *memories))
            with _torch.no_dispatch_modes():
                kernel.run(*arguments)

        return kernel._replace(run=run)

    def keep_between(self, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> None:
        """Drops each operation that those inputs do not change, or those outputs do not need."""
        varying, needed = _memories([*inputs]), _memories([*outputs])
        for entry in self._entries:
            if entry.draws or not varying.isdisjoint(entry.reads):
                varying.update(entry.writes)
        kept = []
        for entry in reversed(self._entries):
            if not (needed.isdisjoint(entry.writes) or varying.isdisjoint(entry.writes)):
                needed.update(entry.reads)
                kept.append(entry)
        self._entries, self._held = kept[::-1], []

    def bound(self, move: Callable[[Tensor], Tensor]) -> list[Bound]:
        """Each operation, with `move(tensor)` in the place of each of its tensors."""
        moved = functools.partial(_torch.tree_map_only, Tensor, move)
        return [entry.bind(*moved(entry.arguments)) for entry in self._entries]


def _with_out(op: Any, args: Any, kwargs: Any, result: Any) -> Callable[..., Any] | None:
    """torch's function for that op, if it can write the same result to `out`."""
    function = getattr(torch, op.__name__.partition(".")[0], None)
    if function is None or not isinstance(result, Tensor):
        return None
    with contextlib.suppress(TypeError, RuntimeError):
        out = torch.empty_like(result)
        function(*args, **kwargs, out=out)
        if torch.equal(out, result):
            return function  # type: ignore[no-any-return]
    return None


def _as_it_is(function: Callable[..., Any], args: Any, kwargs: Any) -> Bound:
    return functools.partial(function, *args, **kwargs)


def _copying_results(function: Callable[..., Any], args: Any, kwargs: Any, results: Any) -> Bound:
    targets = _torch.tree_leaves(results)

    def run() -> None:
        found = function(*args, **kwargs)
        for target, each in zip(
            targets, [found] if isinstance(found, Tensor) else found, strict=True
        ):
            if target is not None:
                target.copy_(each)

    return run

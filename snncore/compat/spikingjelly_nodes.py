"""The companions of SpikingJelly's nodes: what each version does differently from our own nodes."""

import types
from collections.abc import Iterator, MutableMapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from snncore.compat.companion import Companion
from snncore.compat.spikingjelly.neuron import BaseNode
from snncore.compat.spikingjelly.surrogate import heaviside
from snncore.program.fields import Results
from snncore.program.refusals import UntraceableError


class _Memories(MutableMapping[str, Any]):
    """Stands as a converted node's `_memories`, so that its companion sees each read and write.

    A read computes a lazy `v_seq`, and raises for a dropped state.
    """

    def __init__(self, node: "Node") -> None:
        self._node = node

    def __contains__(self, name: object) -> bool:
        return name in self._node._snncore_memories

    def __getitem__(self, name: str) -> Any:
        return self._node._read(self._node._snncore_memories, name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._node._snncore_memories[name] = value
        self._node._note_assignment((name,), value)

    def __delitem__(self, name: str) -> None:
        del self._node._snncore_memories[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._node._snncore_memories)

    def __len__(self) -> int:
        return len(self._node._snncore_memories)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


class Node(Companion, BaseNode):
    """The companion of a node of 0.0.0.0.14, and the base of the other versions'."""

    _calls: ClassVar = {"forward": "_fused_forward", "multi_step_forward": "_fused_sequence"}
    _services: ClassVar = {**Companion._services, **{n: n for n in ("reset", "detach", "_apply")}}
    _switches = ("_step_mode", "_store_v_seq", "store_v_seq", "training")
    _snncore_memories: dict[str, Any]
    _neuron_precision = None

    @property
    def _memories(self) -> Any:  # type: ignore[override]
        """The memories, unwatched. The library's online training replaces the dictionary."""
        found = self._shared_memories()
        return self._snncore_memories if type(found) is _Memories else found

    def _shared_memories(self) -> Any:
        """Returns the library's `_memories`. torch 2.11 confuses ours with the property."""
        return self._owner._memories if is_dynamo_compiling() else vars(self).get("_memories", ())

    def _is_watching(self) -> bool:
        return type(self._shared_memories()) is _Memories

    def _watch_states(self) -> None:
        if "_memories" in vars(self) and not self._is_watching():
            vars(self)["_snncore_memories"] = vars(self).pop("_memories")
            self._install(_memories=_Memories(self))

    def _plain_attributes(self) -> dict[str, Any]:
        return super()._plain_attributes() | {"_memories": self._memories}

    def _fused_forward(self, *args: Any, **kwargs: Any) -> Tensor | None:
        """Return the spikes for one time step, or for `[T, ...]` if `step_mode` is "m"."""
        if self._step_mode != "m":
            return self._fused_step(*args, **kwargs)
        return self._fused_sequence(*args, **kwargs) if self._has("multi_step_forward") else None

    def _step(self, x: Any) -> Any:
        if self.backend == "lava" or self._neuron_precision is not None:
            raise UntraceableError(
                "it has its own low-precision arithmetic. See snncore.Precision."
            )
        return super()._step(x)

    def _has_own_forward(self, needs_guard: bool) -> bool:
        return not self._has("forward") or self._is_patched(needs_guard) or self._is_out_of_date()

    def _has(self, method: str) -> bool:
        """Whether the node still has our method of that name, and not one that the user set."""
        found, ours = getattr(self._owner, method), self._snncore_installed[method]
        # torch 2.11 cannot trace a comparison of bound methods.
        if is_dynamo_compiling() and type(found) is types.MethodType:
            return found.__func__ is ours.__func__ and found.__self__ is ours.__self__
        return found is ours

    def _check_states(self, states: tuple[str, ...]) -> None:
        """Accepts any, since the node's version says what `reset()` undoes."""

    def _forget(self) -> None:
        self._owner.reset()

    def _drop_state(self) -> None:
        # The library's code must never meet the mark of a dropped state, but through a read.
        if self._is_watching() and "reset" in self._methods and "detach" in self._methods:
            super()._drop_state()


class ClockDriven(Node):
    """The companion of a node of `clock_driven`, which has no step modes."""

    _calls: ClassVar = {"forward": "_fused_forward"}
    _starts_as_a_number = True
    backend, store_v_seq = "torch", False  # Plain attributes there.

    @property
    def _store_v_seq(self) -> bool:  # type: ignore[override]
        return self._always_has_v_seq and (self.store_v_seq or not self._is_watching())

    def _fused_forward(self, *args: Any, **kwargs: Any) -> Tensor | None:
        """Return the spikes for one time step, or in a `MultiStep` node for `[T, ...]`."""
        fuse = self._fused_sequence if self._always_has_v_seq else self._fused_step
        return fuse(args[0], lengths=args[1]) if len(args) == 2 else fuse(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in state.keys() & {"_backend", "_store_v_seq"}:  # As 0.5.0 stored them.
            state[name[1:]] = state.pop(name)
        super().__setstate__(state)


class WithoutGradientInEval(Node):
    """The companion of 0.0.0.0.14's `IFNode` and `LIFNode`, whose eval mode has no gradient."""

    def neuronal_fire(self) -> Tensor:
        return super().neuronal_fire() if self.training else heaviside(self.v - self.v_threshold)

    def _fused_step(self, *args: Any, **kwargs: Any) -> Tensor | None:
        return self._as_returned(super()._fused_step(*args, **kwargs))

    def _fused_sequence(self, x_seq: Tensor, *, lengths: Tensor | None = None) -> Tensor | None:
        return self._as_returned(super()._fused_sequence(x_seq, lengths=lengths))

    def _with_feedback(self, *arguments: Any) -> Results[Tensor] | None:
        if (results := super()._with_feedback(*arguments)) is None or self.training:
            return results
        *states, last = results.states
        return Results(results.output.detach(), results.traces, [*states, last.detach()])

    def _as_returned(self, spikes: Tensor | None) -> Tensor | None:
        """Detaches in eval mode, where the library gives earlier layers None and a kernel zeros."""
        return spikes if self.training or spikes is None else spikes.detach()


class Version2(Node):
    """The companion of a node of 2.0.0, where `v_seq` is a plain attribute."""

    _detaches_only_the_charge = False

    def _start(self, name: str, x: Tensor) -> Any:
        state = getattr(self, name)
        if not isinstance(state, Tensor):
            return state
        if state.shape != x.shape[1:]:
            return self._owner.w_rest if name == "w" else self._owner.v_reset or 0.0
        # Dynamo cannot read the strides of an op's result once the comparison has fixed its sizes.
        return state if state.device == x.device else state.to(x.device)

    def _fused_step(self, *args: Any, **kwargs: Any) -> Tensor | None:
        spikes = super()._fused_step(*args, **kwargs)
        if self._store_v_seq and spikes is not None:
            earlier, latest = self._owner.v_seq, self.v[None]
            goes_on = earlier is not None and _kind(earlier) == _kind(latest)
            self._keep_v_seq(torch.cat([earlier, latest] if goes_on else [latest]))
        return spikes

    def reset(self) -> None:
        super().reset()
        if self._owner.v_seq is not None:
            self._keep_v_seq(None)

    def detach(self) -> None:
        super().detach()
        if (v_seq := self._owner.v_seq) is not None:
            self._keep_v_seq(v_seq.detach())


def _kind(series: Tensor) -> tuple[object, ...]:
    return series.shape[1:], series.dtype, series.device

"""Keeps a call's parameters for backward as forward saw them.

Backward computes the neuron again from its parameters. A plain loop would not read a threshold
again, so users update one in place after the call, also through `.data`, which leaves no trace.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from snncore import _torch
from snncore.backends import small_tensors
from snncore.backends.script import Script
from snncore.runtime.call import Values
from snncore.runtime.call_cache import PLAIN_TYPES
from snncore.runtime.copies import is_expanded, opaque_copy

_FROZEN = "snncore_is_frozen"


def mark_frozen(tensor: Tensor) -> None:
    """Promises that the tensor never changes between a forward pass and its backward pass."""
    if tensor.is_contiguous():  # Backward expects the layout that a copy would have.
        setattr(tensor, _FROZEN, True)


def snapshot(tensor: Tensor) -> Tensor:
    """A copy for backward. A compiler would drop that of a fake tensor, and gets `for_compiler`."""
    is_copied = type(tensor) in PLAIN_TYPES and not hasattr(tensor, _FROZEN)
    return tensor.clone() if is_copied else tensor


class Constants(NamedTuple):
    """Where a call's parameters and starting states are among its tensors."""

    params: Sequence[int]
    states: Sequence[int]

    def replaced(
        self, tensors: Sequence[Tensor], copy: Callable[[Tensor], Tensor] = snapshot
    ) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """The tensors with a copy of each constant, and the originals of those copies."""
        states = [place for place in self.states if _is_constant(tensors[place], tensors[0])]
        places = [*self.params, *states]
        kept = [copy(each) if place in places else each for place, each in enumerate(tensors)]
        return tuple(kept), [tensors[place] for place in places]

    def splitter(self, apart: slice, like: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Any]:
        """`replaced` for tensors like those, with the parameters in `apart` as a second tuple.

        The function is straight-line code, since the host bounds a small layer.
        """

        def split(tensors: Sequence[Tensor]) -> Any:
            kept, originals = self.replaced(tensors)
            return kept[: apart.start] + kept[apart.stop :], kept[apart], originals

        def split_states(tensors: Any) -> Any:
            for place in self.states:
                if tensors[place].is_leaf:
                    return split(tensors)
            return tensors[: apart.start] + tensors[apart.stop :], tensors[apart], ()

        if not self.params:
            return (
                split if any(_is_spread(like[at], like[0]) for at in self.states) else split_states
            )
        script = Script(["tensors"])
        given = script.unpack("tensors", len(like))
        params, examples = [given[at] for at in self.params], [like[at] for at in self.params]
        unusual = [f"hasattr({name}, {_FROZEN!r})" for name in params]
        if is_small := small_tensors.can_copy(examples):
            unusual.append(f"{script.call(_torch.current_cuda_device)} != {like[0].device.index}")
        script.add(f"if {' or '.join(unusual)}: return {script.call(split, 'tensors')}")
        copies = [f"{name}.clone()" for name in params]
        copies = small_tensors.write_copies(script, params, examples) if is_small else copies
        replaced = dict(zip(params, copies, strict=True))
        saved = script.as_tuple(given[: apart.start] + given[apart.stop :])
        originals = script.as_tuple(params)
        if self.states:
            saved, states = script.unpack(script.call(self._replace(params=()).replaced, saved), 2)
            originals = f"(*{originals}, *{states})"
        copied = script.as_tuple(replaced.get(name, name) for name in given[apart])
        return script.returning([saved, copied, originals])


def _is_constant(state: Tensor, x: Tensor) -> bool:
    """Whether a starting state may be a parameter or a buffer, and not an earlier call's result."""
    return state.is_leaf or _is_spread(state, x)


def _is_spread(state: Tensor, x: Tensor) -> bool:
    return state.dim() < x.dim() - 1 or is_expanded(state)


def constants_of(operands: Values) -> Constants:
    first = len(operands.inputs) + (operands.lengths is not None)
    middle = first + len([each for each in operands.states if isinstance(each, Tensor)])
    end = middle + len([each for each in operands.params if isinstance(each, Tensor)])
    return Constants(range(middle, end), range(first, middle))


def for_compiler(tensors: list[Tensor], operands: Values) -> list[Tensor]:
    """The tensors for an op's call. torch's compiler keeps only a copy that forward itself uses."""
    if not is_dynamo_compiling() or _torch.compiles_for_us():
        return tensors
    return [*constants_of(operands).replaced(tensors, opaque_copy)[0]]

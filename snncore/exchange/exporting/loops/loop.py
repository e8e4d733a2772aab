"""Translates the calls that take steps from a sequence, compute on them, and stack them."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snncore import _torch
from snncore.exchange.exporting import operations, weights
from snncore.exchange.exporting.builder import Node
from snncore.exchange.exporting.loops import samples
from snncore.exchange.exporting.loops.rolling import Roller
from snncore.exchange.exporting.loops.samples import Layer, Site, Source, Step, Threshold
from snncore.exchange.exporting.values import Place, Value

# For `a > b` and the like: whether it is strict, and whether it is true above.
_COMPARISONS = {"gt": (True, True), "ge": (False, True), "lt": (False, False), "le": (True, False)}
_COPIES = (*operations.CASTS, "bool", "type", "contiguous", "detach", "clone")
_FILLS = {
    **{
        f"{name}_like": getattr(torch, f"{name}_like")
        for name in ("zeros", "ones", "empty", "full")
    },
    **{
        f"new_{name}": getattr(Tensor, f"new_{name}") for name in ("zeros", "ones", "empty", "full")
    },
}


@dataclasses.dataclass(frozen=True, eq=False)
class OneStep(Value):
    """A sequence of one step, as `unsqueeze` makes it."""

    step: Step
    axis: int


@dataclasses.dataclass(frozen=True, eq=False)
class Joined(Value):
    """Steps and constants side by side, as a recurrent layer passes them to one Linear."""

    parts: Sequence[Step | Tensor]


class Loop:
    """The sites of one trace."""

    def __init__(self, place: Place) -> None:
        self._place, self._roller = place, Roller()
        self._sites: dict[Any, list[Any]] = {}
        self._count = 0
        self.has_begun = False  # Whether it has taken a step, or made a tensor for a state.
        self.has_stacked = False

    def input(self, x: Value) -> Step:
        """For an input without time, which is the same at each step."""
        return self._from(x, 0, is_sequence=False)

    def translate(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Returns NotImplemented for a call that has nothing to do with the loop."""
        x = args[0] if args else None
        if name in ("to", "type_as") and args[1:] and isinstance(like := args[1], Value):
            if isinstance(x, Tensor):
                return x.to(self._place.example.device, like.meta.dtype)
            args = (x, operations.on_meta(like))
        if name in _FILLS and isinstance(x, Value):
            self.has_begun = True
            real = torch.zeros_like(x.meta, device=self._place.example.device)
            return _FILLS[name](real, *args[1:], **kwargs)
        if name in ("eq", "ne") and args[-1] is None:
            return name == "ne"
        kinds = {
            type(each) for each in _torch.tree_leaves((args, kwargs)) if isinstance(each, Value)
        }
        if kinds == {Value} and name in ("getitem", "select", "unbind"):
            return getattr(self, f"_{name}")(*args, **kwargs)
        if kinds == {Value}:
            return NotImplemented
        if kinds == {OneStep} and name == "cat":
            return self._cat(*args, **kwargs)
        if isinstance(x, OneStep) and not kwargs:
            if name == "unbind" and (*args[1:], 0)[0] == x.axis:
                return (x.step,)
            is_picked = name == "getitem" and step_at(args[1], x.meta.dim()) == (x.axis, 0)
            if is_picked or (name == "squeeze" and args[1:] == (x.axis,)):
                return x.step
        if kinds == {Step} and name == "cat":
            return self._join(*args, **kwargs)
        if isinstance(x, Joined) and name == "linear":
            return self._linear(*args, **kwargs)
        if Joined in kinds:
            raise operations.unknown(self._place, "cat", "calls cat")
        if kinds != {Step}:
            raise self._place.refusal(
                f"calls {name} on a single step that has a time axis, or on steps and sequences",
                "Compute on steps of [batch, ...], and stack them after the loop.",
            )
        if name in ("stack", "unsqueeze"):
            return getattr(self, name)(*args, **kwargs)
        return self._on_steps(dataclasses.replace(self._place), name, function, args, kwargs)

    def _on_steps(
        self, place: Place, name: str, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Step:
        if name in _COMPARISONS:
            return self._compared(place, name, *args, **kwargs)
        if name in samples.SMOOTH:
            output = operations.output_of(name, function, args, kwargs)
            return samples.computed(place, output, function, args, kwargs)
        x = args[0]
        if isinstance(x, Step) and name in (*_COPIES, *operations.RESHAPES, *operations.DROPOUTS):
            output = operations.output_of(name, function, args, kwargs)
            if name in _COPIES:
                return samples.copied(place, output, x)
            if isinstance(same := operations.translate(place, name, function, args, kwargs), Step):
                return same
        # It raises for what NIR lacks, and so leaves only calls whose first argument is `x`.
        result: Value = operations.translate(place, name, function, args, kwargs)
        if not result.is_in_order or not isinstance(x, Step):
            raise place.refusal(f"calls {name} inside the loop", "Keep each step [batch, ...].")
        known = self._sites.setdefault(_key(place, name, x), [])
        site = next((s for s in known if _are_equal((s.args, s.kwargs), (args[1:], kwargs))), None)
        if site is None:
            known.append(site := self._new(Layer, place, name, function, args[1:], kwargs))
        if not site.taken or not samples.are_same(site.taken[-1].samples, x.samples):
            site.taken.append(x)
        return samples.result_of(site, len(site.taken) - 1, _unwired(result), place)

    def _compared(self, place: Place, name: str, input: Any, other: Any) -> Step:
        is_strict, is_above = _COMPARISONS[name]
        if not isinstance(input, Step):  # `a > x` is `not x >= a`.
            input, other, is_strict, is_above = other, input, not is_strict, not is_above
        wide = torch.promote_types(input.meta.dtype, torch.float16)
        input = dataclasses.replace(input, meta=input.meta.to(wide))
        meta = operations.output_of("sub", operator.sub, (input, other), {})
        excess = samples.computed(place, meta, operator.sub, (input, other), {})
        outcome = (excess.samples > 0 if is_strict else excess.samples >= 0).double()
        fired = dataclasses.replace(excess, samples=outcome)
        is_known = samples.are_spikes(input.samples) and samples.are_same(outcome, input.samples)
        if not is_known and not excess.samples.isinf().all():
            fired = self._fired(place, fired, excess, is_strict)
        truth = fired.samples if is_above else 1 - fired.samples
        return dataclasses.replace(fired, meta=meta.bool(), samples=truth)

    def _fired(self, place: Place, outcome: Step, excess: Step, is_strict: bool) -> Step:
        known = self._sites.setdefault(_key(place, is_strict, excess), [])
        known[:] = known or [self._new(Threshold, place, is_strict)]
        site = known[0]
        if (
            site.taken
        ):  # snnTorch compares the last voltage again, either before or after its reset.
            last = samples.result_of(site, len(site.taken) - 1, excess, place)
            if samples.are_same(excess.samples, site.taken[-1].samples):
                return last
            has_fired = last.samples.flatten().bool()
            now, before = torch.broadcast_tensors(excess.samples, site.taken[-1].samples)
            is_reset = samples.are_same(now[has_fired], now[has_fired][0])
            if is_reset and samples.are_same(now[~has_fired], before[~has_fired]):
                return dataclasses.replace(
                    last, samples=last.samples * outcome.samples[has_fired][0]
                )
        site.taken.append(excess)
        return samples.result_of(site, len(site.taken) - 1, excess, place)

    def _new(self, cls: Callable[..., Site], place: Place, *fields: Any) -> Any:
        self._count += 1
        return cls(place, self._count, *fields)

    def _from(self, x: Value, t: int, *, is_sequence: bool) -> Step:
        place = dataclasses.replace(self._place)
        known = self._sites.setdefault((x.sources, x.axes), [])
        known[:] = known or [self._new(Source, place, x, is_sequence)]
        return samples.result_of(known[0], t, _unwired(x), place)

    def _getitem(self, x: Value, index: Any) -> Step:
        if (found := step_at(index, x.meta.dim())) is None:
            raise operations.unknown(self._place, "getitem", "calls getitem")
        return self._select(x, *found)

    def _unbind(self, x: Value, dim: int = 0) -> tuple[Step, ...]:
        return tuple(self._select(x, dim, t) for t in range(x.meta.shape[dim]))

    def _select(self, x: Value, dim: int, index: int) -> Step:
        place, letter = self._place, x.axes[dim]
        step = Value(x.sources, x.meta.select(dim, index), tuple(a for a in x.axes if a != letter))
        if letter not in ("a", "b") or place.time not in (None, letter) or not step.is_in_order:
            raise place.refusal("picks samples or features", weights.OVER_AN_AXIS)
        place.time, self.has_begun = str(letter), True
        return self._from(step, index % x.meta.shape[dim], is_sequence=True)

    def unsqueeze(self, x: Step, dim: int) -> OneStep:
        meta = x.meta.unsqueeze(dim)
        return OneStep((), meta, (), x, dim % meta.dim())

    def _cat(self, tensors: Sequence[Any], dim: int = 0) -> Value:
        if not all(isinstance(x, OneStep) and x.axis == dim % x.meta.dim() for x in tensors):
            raise operations.unknown(self._place, "cat", "calls cat")
        return self.stack([x.step for x in tensors], dim)

    def _join(self, tensors: Sequence[Step | Tensor], dim: int = 0) -> Joined:
        meta = operations.output_of("cat", torch.cat, (tensors, dim), {})
        if dim % meta.dim() != meta.dim() - 1:
            raise operations.unknown(self._place, "cat", "calls cat")
        return Joined((), meta, (), tensors)

    def _linear(self, x: Joined, weight: Tensor, bias: Tensor | None = None) -> Any:
        sizes = [operations.on_meta(part).shape[-1] for part in x.parts]
        biases = [bias, *[None] * (len(sizes) - 1)]

        def call(function: Callable[..., Any], *args: Any) -> Any:
            if any(isinstance(each, Step) for each in args):
                return self.translate(function.__name__, function, args, {})
            return function(*args)

        terms = map(
            functools.partial(call, functional.linear), x.parts, weight.split(sizes, 1), biases
        )
        return functools.reduce(functools.partial(call, torch.add), terms)

    def stack(self, tensors: Sequence[Any], dim: int = 0) -> Value:
        place = self._place
        if len(tensors) == 1:
            return self.unsqueeze(tensors[0], dim)
        place.time, self.has_stacked = place.time or "a", True
        count = place.sizes.setdefault(place.time, len(tensors))
        if len(tensors) != count or not all(isinstance(each, Step) for each in tensors):
            raise place.refusal(
                f"stacks {len(tensors)} tensors that are not the results of its {count} steps",
                "Stack one result of each step, in order, and no starting state.",
            )
        step = self._roller.rolled(tensors)
        meta = operations.output_of("stack", torch.stack, (tensors, dim), {})
        at = dim % meta.dim()
        return Value(step.sources, meta, (*step.axes[:at], place.time, *step.axes[at:]))


def step_at(index: Any, axes: int) -> tuple[int, int] | None:
    """Returns the axis and the position, for an index such as `[:, t]`."""
    parts = [*index] if isinstance(index, tuple) else [index]
    if not all(isinstance(part, int | slice) or part is ... for part in parts):
        return None
    if ... in parts:
        parts[parts.index(...) : parts.index(...) + 1] = [slice(None)] * (axes + 1 - len(parts))
    picks = [(axis, part) for axis, part in enumerate(parts) if part != slice(None)]
    return picks[0] if len(picks) == 1 and type(picks[0][1]) is int else None


def _key(place: Place, kind: object, x: Step) -> object:
    """Is the same for a call at each step. Feedback only adds sites that the trace meets later."""
    return place.name, kind, min(site.number for site in x.reads)


def _unwired(x: Value) -> Value:
    return Value((Node("", None, [], x.shape, x.shape),), x.meta, x.axes)


def _are_equal(first: Any, second: Any) -> bool:
    (leaves, form), (others, other_form) = map(_torch.tree_flatten, (first, second))
    return form == other_form and all(
        a is b or (torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a == b)
        for a, b in zip(leaves, others, strict=True)
    )

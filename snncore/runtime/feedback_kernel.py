"""What a recurrent call saves for backward, and the products and sums that follow that kernel."""

import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.memory import origin
from snncore.program.graph import StepGraph
from snncore.runtime.bound_kernel import BoundKernel
from snncore.runtime.call import Call, Values, split
from snncore.runtime.filtering import Run, filtered_by, taps_gradient
from snncore.runtime.launch import Launch
from snncore.runtime.launch_spec import Variant, unsummed_gradients
from snncore.runtime.snapshots import Constants, constants_of

Form = tuple[torch.Size, torch.dtype]  # Of an operand, and so of its gradient.


class FeedbackKernel(BoundKernel):
    """Saves each summed input in its input's place, and then the kept states and the output."""

    def __init__(self, run: Run, variant: Variant, call: Call) -> None:
        super().__init__(variant, call)
        self._run = run
        self._forms = [(x.shape[variant.has_members :], x.dtype) for x in split(call.operands)[0]]

    def saved(self, tensors: Sequence[Tensor], flat: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if self._marks:  # Before the output is saved, so that `packed_spikes` can pack it.
            origin.mark(flat[0])
        into = self._variant.program.step.into
        return *with_summed_inputs(tensors, into, flat[self.returned_count :]), flat[0]

    def _constants(self, operands: Values) -> Constants:
        params, states = constants_of(operands)
        return Constants(params[:-1], states)

    def _backward_pass(
        self,
        operands: Values,
        checkpoints: Sequence[Tensor],
        incoming: Mapping[str, Tensor | None],
        wanted: Collection[str],
    ) -> Launch:
        write = super()._backward_pass(operands, checkpoints, incoming, wanted)
        step, names, weight = self._variant.program.step, self._tensor_names, len(self._forms) - 1
        forms = {
            name: form for name, form in zip(names, self._forms, strict=True) if name in wanted
        }
        like = split(operands)[0][weight]
        gradients = Gradients(
            step, forms, self._variant.dtype, like, self._run, self._variant.preference.text
        )
        finish = gradients.of_members if self._variant.has_members else gradients
        output = weight + len(checkpoints)
        last = names.index(name) if (name := step.initial_states[-1]) in names else None

        def launch(tensors: Sequence[Any], numbers: Sequence[float]) -> Any:
            given = tensors[weight], tensors[output], 0.0 if last is None else tensors[last]
            taps = tensors[weight - 1] if step.has_taps else None
            return tuple(map(finish(write(tensors, numbers), *given, taps).get, names))

        return launch


def with_summed_inputs(
    tensors: Sequence[Tensor], into: Sequence[int], kept: Sequence[Tensor]
) -> list[Tensor]:
    """A call's tensors as backward takes them, and then the kept states. See `Program.kept`."""
    saved = [*tensors, *kept[len(into) :]]
    for place, summed in zip(into, kept, strict=False):
        saved[place] = summed
    return saved


class Gradients:
    """Turns `unsummed_gradients` into those of the operands. torch's compiler can trace it."""

    def __init__(
        self,
        step: StepGraph,
        wanted: Mapping[str, Form],
        dtype: torch.dtype,
        weight: Tensor,
        run: Run,
        backend: str | None,
    ) -> None:
        """`dtype` is that of the first input. The last two are as in `filtered_by`."""
        self._inputs, self._others = unsummed_gradients(step, dtype, weight, wanted)
        self._fed, self._wanted = [step.inputs[place] for place in step.into], wanted
        self._last, self._weight = step.initial_states[-1], step.params[-1]
        self._taps = step.params[-2] if step.has_taps else ""
        self._run, self._backend = run, backend

    def __call__(
        self,
        written: Sequence[Tensor],
        weight: Tensor,
        output: Tensor,
        last: Tensor | float,
        taps: Tensor | None,
    ) -> dict[str, Tensor]:
        """`last` is the output before the first step."""
        found, wanted = dict(zip(self._inputs, written, strict=False)), self._wanted
        currents = [_as(found[name], weight.dtype) for name in self._fed]
        if others := self._others:
            stack = written[-1] if written[-1].dim() == 3 else written[-1][None]
            if self._last in others:
                first = _joined([current[0] for current in currents], 1) @ weight
                stack[others.index(self._last)].add_(first)
            found |= zip(others, _summed(stack, [wanted[name][0] for name in others]), strict=True)
        sent = output[:-1]
        if taps is not None:
            sent = _as(sent.detach(), torch.promote_types(sent.dtype, weight.dtype))
        if self._weight in wanted:
            found[self._weight] = self._of_weight(currents, sent, last, taps)
        if taps is not None and self._taps in wanted:
            incoming = _as(_joined(currents, 2)[1:] @ weight, sent.dtype)
            found[self._taps] = taps_gradient(sent, taps.detach(), incoming, self._backend)
        return {
            name: _as(found[name].sum_to_size(shape), dtype)
            for name, (shape, dtype) in wanted.items()
        }

    def of_members(self, written: Sequence[Tensor], *given: Any) -> dict[str, Tensor]:
        """As a call, for tensors that have a first axis of members."""
        if len(self._others) > 1:
            written = [*written[:-1], written[-1].transpose(0, 1)]
        axes = [0 if isinstance(each, Tensor) else None for each in given]
        found: dict[str, Tensor]
        if self._taps in self._wanted:  # That gradient has a kernel, which vmap cannot follow.
            getters = map(operator.itemgetter, range(len(written[0])))
            each = [self(*_torch.tree_map_only(Tensor, get, (written, *given))) for get in getters]
            found = {name: torch.stack([own[name] for own in each]) for name in self._wanted}
        else:
            found = torch.vmap(self.__call__, (0, *axes))(written, *given)
        return found

    def _of_weight(
        self, currents: list[Tensor], sent: Tensor, last: Tensor | float, taps: Tensor | None
    ) -> Tensor:
        if taps is not None and sent.shape[0] > 0:  # Forward has not kept what it sent.
            sent = filtered_by(self._run, sent, taps.detach(), None, None, self._backend)
        sent = _as(sent, currents[0].dtype)
        return _joined([_through_weight(current, sent, last) for current in currents], 0)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to`, which is slow even when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def _summed(stack: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Sums each entry to its shape, with one sum for neighbours that have the same."""
    sums: list[Tensor] = []
    for shape, same in itertools.groupby(shapes):
        count = len(list(same))
        total = stack[len(sums) : len(sums) + count].sum_to_size(count, *(1, 1, *shape)[-2:])
        # Unlike unbind, this gives each part a version of its own.
        sums += [part.view(shape) for part in total.unsafe_split(1)]
    return sums


def _through_weight(current: Tensor, sent: Tensor, last: Tensor | float) -> Tensor:
    """The weight's gradient for that of one current, as one product over all steps and samples."""
    total = torch.mm(current[1:].flatten(0, 1).t(), sent.flatten(0, 1))
    if isinstance(last, Tensor):
        return total.addmm(current[0].t(), last.to(sent.dtype).expand(sent.shape[1:]))
    return total

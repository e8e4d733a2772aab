"""A neuron's two passes with BatchNorm applied inside the kernels, once its statistics are known.

Training takes eight passes over the tensor. One finds the statistics, and two fire. Two recompute
the neuron and sum the gradients of BatchNorm's weight and bias. The input's gradient depends on
those sums, so three more recompute it again and write that.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.backends.contract import FOLD
from snncore.backends.torch_tasks import along
from snncore.ops.batch_norm import Normalization
from snncore.program.normalized import after_batch_norm
from snncore.program.program import Program
from snncore.program.variables import FIRST_INPUT
from snncore.runtime.bound_kernel import BoundKernel, chosen_backend
from snncore.runtime.call import Call, Values
from snncore.runtime.launch import Launch
from snncore.runtime.launch_spec import Variant
from snncore.runtime.passes import backward_pass
from snncore.runtime.snapshots import Constants, constants_of

# BatchNorm's output is rounded as if it were stored, so that the neuron gets what it would unfused.
ROUNDING = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


class NormKernel(BoundKernel):
    """Normalises the input in the neuron's kernels. The vectors follow the neuron's parameters."""

    def __init__(self, norm: Normalization, variant: Variant, call: Call) -> None:
        operands = call.operands
        # The kernel's input has time first, which moves none of the later axes.
        self._axis, self._follows_batch = norm.axis, norm.follows_batch
        self._neuron, self._rounding = variant.program, ROUNDING.get(variant.dtype)
        program = self._neuron.derived(after_batch_norm, self._rounding, corrected=False)
        *_, self._weight, self._bias = program.step.params
        variant = variant._replace(program=program, vectors=(self._weight, self._bias))
        x = operands.inputs[0]
        if FOLD in chosen_backend(variant, x.device).operations:
            variant = variant._replace(folded=tuple(along(norm.axis, x, norm.bias)[0].shape))
        operands = operands._replace(params=(*operands.params, *norm.vectors))
        super().__init__(variant, call._replace(operands=operands))

    def _adopt(self, neuron: Program) -> None:
        self._neuron = neuron
        super()._adopt(neuron.derived(after_batch_norm, self._rounding, corrected=False))

    def _constants(self, operands: Values) -> Constants:
        """The batch's mean and invstd need no copy, since nothing outside this call has them."""
        (*own, _, _, weight, bias), states = constants_of(operands)
        return Constants([*own, weight, bias], states)

    def _job_operands(self, operands: Values) -> Values:
        """A kernel reads only the vectors' memory, so just its job needs their broadcast shape."""
        own = self._neuron.step.param_count
        vectors: Any = operands.params[own:]
        shaped = along(self._axis, operands.inputs[0], *vectors)
        return operands._replace(params=(*operands.params[:own], *shaped))

    def _backward_pass(
        self,
        operands: Values,
        checkpoints: Sequence[Tensor],
        incoming: Mapping[str, Tensor | None],
        wanted: Collection[str],
    ) -> Launch:
        if not (self._follows_batch and FIRST_INPUT in wanted):
            return super()._backward_pass(operands, checkpoints, incoming, wanted)
        summed = {*wanted, self._weight, self._bias} - {FIRST_INPUT}
        first = super()._backward_pass(operands, checkpoints, incoming, summed)
        second = self._corrected_pass(operands, checkpoints, incoming)
        x, count = operands.inputs[0], len(self._tensor_names)
        share = x.shape[self._axis] / x.numel()
        wants_weight, wants_bias = self._weight in wanted, self._bias in wanted

        def launch(tensors: Sequence[Any], numbers: Sequence[float]) -> Any:
            _, *others, dweight, dbias = first(tensors, numbers)
            with_sums = (*tensors[:count], dweight, dbias, *tensors[count:])
            dx, *_ = second(with_sums, (*numbers, share))
            return dx, *others, dweight if wants_weight else None, dbias if wants_bias else None

        return launch

    def _corrected_pass(
        self, operands: Values, checkpoints: Sequence[Tensor], incoming: Mapping[str, Tensor | None]
    ) -> Launch:
        """The input's gradient. This also takes the two sums, and 1 over a channel's elements."""
        program = self._neuron.derived(after_batch_norm, self._rounding, corrected=True)
        vector: Any = operands.params[-1]
        # The sums are rows of one tensor, and so no better aligned than its second.
        row = vector.new_empty(2, *vector.shape)[1]
        operands = operands._replace(params=(*operands.params, row, row, 0.0))
        variant = self._variant._replace(program=program)
        return backward_pass(variant, operands, checkpoints, incoming, {FIRST_INPUT})

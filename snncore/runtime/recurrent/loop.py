"""A recurrent call as a Python loop over the user's own step, under torch autograd."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from snncore.backends.contract import arithmetic_dtype
from snncore.program.fields import Results
from snncore.runtime.call import PythonStep, Values
from snncore.runtime.lengths import with_kernel_lengths
from snncore.runtime.loop import scan_in_python
from snncore.runtime.spike import as_tensor


def scan_with_feedback(
    step: PythonStep, operands: Values, final_state: bool, weight: Tensor, into: Sequence[int]
) -> Results[Tensor]:
    """The last state is the feedback, and the weight has the product's dtype."""
    x = operands.inputs[0]
    real = arithmetic_dtype(x.dtype)
    wide = weight.to(real)  # So that its gradient is not summed over the steps in 16 bits.

    def add_currents(inputs: Sequence[Tensor], states: Sequence[Tensor]) -> Sequence[Tensor]:
        product = functional.linear(states[-1].to(weight.dtype).to(real), wide)
        parts = product.to(weight.dtype).to(real).tensor_split(len(into), 1)
        currents = dict(zip(into, parts, strict=True))
        return [each + currents[at] if at in currents else each for at, each in enumerate(inputs)]

    def advance(
        inputs: Sequence[Tensor], states: Sequence[Tensor], params: Sequence[Tensor]
    ) -> Results[Tensor]:
        results = step(inputs, states[:-1], params)
        feedback = as_tensor(results.output, dtype=real, device=x.device).to(x.dtype)
        return results._replace(states=[*results.states, feedback])

    return scan_in_python(advance, with_kernel_lengths(operands), final_state, mix=add_currents)

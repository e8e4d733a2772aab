"""A recurrent call as a Python loop over the user's own step, under torch autograd."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import functional

from snncore.backends.contract import arithmetic_dtype
from snncore.program.fields import Operands, Results
from snncore.runtime.call import PythonStep, Values
from snncore.runtime.lengths import with_kernel_lengths
from snncore.runtime.loop import scan_in_python
from snncore.runtime.spike import as_tensor


def scan_with_feedback(
    step: PythonStep,
    operands: Values,
    final_state: bool,
    weight: Tensor,
    into: Sequence[int],
    scan: Callable[..., Results[Tensor]] = scan_in_python,
) -> Results[Tensor]:
    """The last state is the feedback, and the weight has the product's dtype."""
    x, narrow = operands.inputs[0], weight.dtype
    real = arithmetic_dtype(x.dtype)

    def add_currents(
        inputs: Sequence[Tensor], states: Sequence[Tensor], params: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        product = functional.linear(states[-1].to(narrow).to(real), params[-1])
        product, size = product.to(narrow).to(real), states[-1].shape[1]
        # Slices, since `chunk` becomes an ONNX node that opset 17 lacks.
        currents = {at: product[:, k * size : (k + 1) * size] for k, at in enumerate(into)}
        return [each + currents[at] if at in currents else each for at, each in enumerate(inputs)]

    def advance(
        inputs: Sequence[Tensor], states: Sequence[Tensor], params: Sequence[Tensor]
    ) -> Results[Tensor]:
        results = step(inputs, states[:-1], params)
        feedback = as_tensor(results.output, dtype=real, device=x.device).to(x.dtype).to(real)
        return results._replace(states=[*results.states, feedback])

    # As a parameter the weight is widened once, so its gradient is not summed in 16 bits.
    inputs, lengths, states, params = with_kernel_lengths(operands)
    operands = Operands(inputs, lengths, states, [*params, weight])
    return scan(advance, operands, final_state, mix=add_currents)

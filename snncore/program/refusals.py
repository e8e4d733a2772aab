"""What a trace says when it meets code that no kernel can stand for."""

from collections.abc import Callable, Sequence
from types import CodeType
from typing import NoReturn

SEVERAL_INPUTS = (
    "For several inputs, name each as an argument, as in step(exc, inh, v), and build the layer "
    "with inputs=2"
)
RECURRENT = (
    "A step sees one neuron at a time, so it cannot multiply by a matrix. For a recurrent layer, "
    "take the product out of the step, and wrap the neuron in snncore.Recurrent, or give scan the "
    "weight as recurrent="
)
ASKS_FOR_DTYPE = (
    "it asks which device or dtype a value has, but one trace serves them all. Use x.dtype and "
    "x.device only to convert to them."
)
_SUPPORTED = (
    "A step may use + - * / **, comparisons, & | ~, .detach(), .to(other) and torch's elementwise "
    "functions, such as where, clamp, maximum, abs, exp, log, sigmoid and round. The manual's "
    "page on writing a neuron lists them"
)
_ADVICE = {
    name: advice
    for names, advice in {
        "sum mean amax amin norm std var prod any all softmax": (
            "A step sees one neuron at a time: combine neurons in a layer before or after it"
        ),
        "matmul rmatmul mm bmm mv addmm linear einsum T t mT": RECURRENT,
        "poisson dropout randint_like": (
            "Write it with rand_like, randn_like or bernoulli, or pass the noise as one more input"
        ),
        "unbind chunk split": SEVERAL_INPUTS,
        "double half bfloat16 int long cuda cpu": "To match another value write .to(x)",
        "shape size new_zeros new_ones": (
            "For a tensor like x write torch.zeros_like(x), or torch.randn_like(x) for noise"
        ),
    }.items()
    for name in names.split()
}


class UntraceableError(Exception):
    """Says what is wrong and what to write instead. The tracer adds the user's line."""

    code: CodeType | None = None  # The function at fault, if it is not in the traceback.
    # If it arose in an autograd.Function, the variables that each of its arguments comes from.
    arguments: Sequence[set[str]] = ()


def unsupported(name: str) -> UntraceableError:
    return UntraceableError(f"`{name}` is not supported. {_ADVICE.get(name, _SUPPORTED)}.")


def refusing(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise UntraceableError(message)

    return refuse

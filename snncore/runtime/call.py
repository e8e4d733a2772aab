"""One call of a program, as every layer, `scan` and the op describe it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from snncore.backends.tasks import Window
from snncore.program.fields import Operands, Results
from snncore.program.graph import Formats
from snncore.program.program import Program
from snncore.runtime.values import Value

Values = Operands[Tensor, Value]
Names = Operands[str, str]
# One time step on tensors, which takes the inputs, the states and the parameters.
PythonStep = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Results[Tensor]]


class TracedStep(NamedTuple):
    """A step's program, with what the user calls its parts."""

    text: str
    program: Program | None  # None while torch compiles, since its graph can hold only the text.
    names: Names
    record: tuple[str, ...]  # The names of the traces.
    # The user's own function, for the reference backend. Without it, that follows the graph.
    in_python: PythonStep | None = None
    loop_reason: str | None = None  # Why only that function can run, if so.
    # Where the program runs in that function's place, this must run before each backward pass.
    before_backward: Callable[[], None] | None = None
    # A kernel's node calls this instead. It gives the program for backward, if that has changed.
    rederive: Callable[[], Program | None] | None = None

    def changed(
        self, text: str, program: Program | None, names: Names, record: tuple[str, ...]
    ) -> "TracedStep":
        """A copy with those fields. Older versions of Dynamo cannot follow `_replace`."""
        others = self.in_python, self.loop_reason, self.before_backward
        rederive = self.rederive if text == self.text else None
        return TracedStep(text, program, names, record, *others, rederive)


class SpikePool(NamedTuple):
    """A pool over some neighbouring axes of a neuron's output."""

    axes: tuple[int, ...]
    window: Window | None  # None takes the whole of each axis.
    is_average: bool


class Options(NamedTuple):
    """The non-tensor arguments of a scan."""

    final_state: bool
    backend: str | None = None
    batch_first: bool = False
    formats: Formats | None = None  # A `Precision`, by name.
    carried: tuple[int, ...] = ()  # Which states an earlier call left. Those must not broadcast.
    # The op runs the plan on every backend, outside autograd. If `training`, it also needs the
    # checkpoints and the input's copy among the results.
    inside_op: bool = False
    training: bool = False
    # A kernel may return its output pooled like this. The output's size tells whether it has.
    pool: SpikePool | None = None
    # The inputs that get feedback. The last state is then the last output, and the last parameter
    # is the weight that it comes back through.
    into: tuple[int, ...] = ()
    has_taps: bool = False  # Whether the parameter before that weight filters the feedback.


class Call(NamedTuple):
    """A whole call, with each operand in its field."""

    step: TracedStep
    operands: Values
    options: Options


def split(operands: Values) -> tuple[list[Tensor], list[float]]:
    """The tensors and the numbers, which is how a launch and the op take them."""
    values = operands.flat()
    tensors = [value for value in values if isinstance(value, Tensor)]
    return tensors, [value for value in values if not isinstance(value, Tensor)]

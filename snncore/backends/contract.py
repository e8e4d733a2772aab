"""What a backend is given, and what it gives back."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pluggy
import torch

from snncore.backends.tasks import Task
from snncore.program.graph import FORMATS, KERNEL_OPS
from snncore.program.graph import INPUTS as INPUTS
from snncore.program.plan import Plan

API_VERSION = 1
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
OPERATIONS = frozenset(KERNEL_OPS)
# Optional operations, for `Precision`. A backend that lists one can also load and store its dtype.
CONVERSIONS: dict[str, torch.dtype] = {f"to_{name}": getattr(torch, name) for name in FORMATS}
# Optional operations, which let jobs have a `Bits` among their writes, and a `period`.
BITS, FOLD = "bits", "fold"

hookimpl = pluggy.HookimplMarker("snncore")


def arithmetic_dtype(input_dtype: torch.dtype) -> torch.dtype:
    """The dtype of states and sums, for an input of that dtype."""
    return torch.float64 if input_dtype == torch.float64 else torch.float32


class Request(NamedTuple):
    """The device, dtype and operations of a call, which a backend accepts or refuses."""

    device: torch.device
    dtype: torch.dtype
    operations: frozenset[str]


class Number(NamedTuple):
    """A kernel argument that is a Python float."""

    name: str


class Spread(NamedTuple):
    """A tensor with no time axis. Neuron `n` has the element at `n // repeat % length`."""

    name: str
    dtype: torch.dtype
    aligned: bool  # Its address is a multiple of 16 bytes.
    repeat: int
    length: int


class Series(NamedTuple):
    """A tensor with a time axis. At step `t`, neuron `n` has the element at

    `t * step_stride + n // row * row_stride + n % row * neuron_stride`.
    """

    name: str
    dtype: torch.dtype
    aligned: bool
    step_stride: int
    row_stride: int
    neuron_stride: int  # 1, or 0 where a whole row shares an element.


class Bits(Series):
    """The plan's output `y` as bits, each set where `y` is not 0. Offsets and strides count bits.

    A byte's lowest bit comes first. A row's length is a multiple of 8.
    """


class Broadcast(NamedTuple):
    """A later input that is spread over the neurons. At step `t`, neuron `n` has the element at

    `t * step_stride + n // repeat % length`. Only a backend that lists `INPUTS` is given one.
    """

    name: str
    dtype: torch.dtype
    aligned: bool
    step_stride: int
    repeat: int
    length: int

    @property
    def neuron_stride(self) -> int:
        """1 if neighbouring neurons have neighbouring elements, and 0 if they share one."""
        return int(self.repeat == 1 and self.length > 1)


Argument = Number | Spread | Series | Broadcast


@dataclass(frozen=True)
class Job:
    """One pass over tensors of known shapes. Each argument is named after a variable of `plan`."""

    plan: Plan
    device: torch.device
    dtype: torch.dtype  # Of the arithmetic.
    steps: int
    neurons: int
    row: int  # Equals `neurons`, unless time is not the outermost axis in memory.
    constants: tuple[Number | Spread, ...]  # Read before `setup`.
    reads: tuple[Series | Broadcast, ...]  # Read before each step.
    # Entry `c` is a state before step `(c + 1) * CHUNK`. Forward writes it, backward reads it.
    checkpoints: tuple[Series, ...]
    writes: tuple[Series, ...]  # Written after each step.
    # Written after `finish`, for each neuron. Where `length` is 1, see `Kernel.sum_width`.
    results: tuple[Spread, ...]
    # If set, entry `n` of a result of this length is the sum over the neurons `n + k * period`.
    period: int | None = None

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """What `Kernel.run` is called with, in order."""
        return (*self.constants, *self.reads, *self.checkpoints, *self.writes, *self.results)

    @property
    def outputs(self) -> tuple[Series | Spread, ...]:
        """The arguments that the kernel writes, which come last. Their tensors are new."""
        return (*(() if self.plan.backward else self.checkpoints), *self.writes, *self.results)


class Matrix(NamedTuple):
    """A recurrent job's weight. Entry `[i, j]` is at `i * row_stride + j * column_stride`."""

    name: str
    dtype: torch.dtype
    aligned: bool
    row_stride: int
    column_stride: int


@dataclass(frozen=True, kw_only=True)
class RecurrentJob(Job):
    """A pass in which each row is one sample, whose neurons meet in a product between steps.

    Both passes run `setup`, `start`, `step` for each time step (backward from the last one), and
    `finish`. There are no checkpoints. After a step, a sample's `received` variables, joined end
    to end, become `matrix` times its `sent` values, also joined. Those values are as they were
    stored. Both they and the product are rounded to the matrix's dtype.
    """

    matrix: Matrix  # The last argument.
    sent: tuple[Series, ...]  # Among the writes.
    received: tuple[str, ...]
    is_binary: bool  # All that is sent is 0 or 1.
    allows_tf32: bool  # A float32 product need only be as exact as one in TF32.

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return (*super().arguments, self.matrix)  # type: ignore[arg-type]


class Kernel(NamedTuple):
    """`run` takes a tensor or a float for each of the job's arguments, and does not wait.

    It is called with the job's device current. Into a result whose `length` is 1, it writes the
    sum over each `sum_width` consecutive neurons, and the core adds those up.
    """

    run: Callable[..., object]
    sum_width: int = 1
    # Called as `empty(shape, strides, dtype=dtype)` to make each output, aligned to 16 bytes.
    empty: Callable[..., torch.Tensor] | None = None


class Backend(abc.ABC):
    """Turns jobs into kernels. Keep heavy imports inside its methods."""

    name: str
    api_version: int
    priority: int = 0  # `auto` takes the highest that accepts. The reference has 0.
    devices: tuple[str, ...] | None = None  # Device types. None accepts every one.
    dtypes: tuple[torch.dtype, ...] = DTYPES
    operations: frozenset[str] = OPERATIONS
    source_suffix: str = ".py"  # Of the files that `snncore dump` writes.

    def problems(self, device_type: str) -> list[str]:
        """Why the backend cannot run on this machine's devices of that type, and each fix."""
        return []

    def refusals(self, request: Request) -> list[str]:
        """Why the backend cannot run this request."""
        reasons = []
        if self.devices is not None and request.device.type not in self.devices:
            reasons.append(
                f"the input is on {request.device.type}, and it runs on {', '.join(self.devices)}"
            )
        if request.dtype not in self.dtypes:
            accepted = ", ".join(map(str, self.dtypes))
            reasons.append(f"the input is {request.dtype}, and it takes {accepted}")
        if missing := request.operations.difference(self.operations, CONVERSIONS, [INPUTS]):
            reasons.append(f"it lacks the operations {', '.join(sorted(missing))}")
        return reasons

    def recurrent_refusals(self, job: RecurrentJob) -> list[str]:
        """Why it has no persistent kernel for this job. If none, `build` and `source` get the job.

        Otherwise the core runs each step as an ordinary job.
        """
        return ["it has no persistent kernel"]

    @abc.abstractmethod
    def build(self, job: Job) -> Kernel:
        """Build a job's kernel, once per job. Jobs that share a plan should share compiled code."""

    def build_task(self, task: Task) -> Callable[..., object] | None:
        """The kernel for a task whose `operation` is in `operations`. None leaves it to torch."""
        return None

    def source(self, job: Job) -> str | None:
        """The source that `build` would compile, if any, for `snncore dump`. It needs no device."""
        return None

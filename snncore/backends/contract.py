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
from snncore.program.graph import NOISE as NOISE
from snncore.program.plan import Plan
from snncore.program.variables import OUTPUT

API_VERSION = 1
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
OPERATIONS = frozenset(KERNEL_OPS)
# Optional operations, for `Precision`. A backend that lists one can also load and store its dtype.
CONVERSIONS: dict[str, torch.dtype] = {f"to_{name}": getattr(torch, name) for name in FORMATS}
# Optional operations, which let jobs have a `Bits` among their writes, and a `period`.
BITS, FOLD = "bits", "fold"
# An optional operation, which lets a task have more `steps` than 1.
STEPS = "steps"
# An optional operation, which lets a `Spread` or a `Broadcast` that a job reads have `axes`.
STRIDES = "strides"
# An optional operation, which lets a job read `Bits`, and write them in the place of `y`.
PACKED = "packed"
# An optional operation, which lets a `RecurrentJob` have `taps`.
TAPS = "taps"
# An optional operation, which lets a `RecurrentJob` have `member_strides`.
MEMBERS = "members"

hookimpl = pluggy.HookimplMarker("snncore")


def arithmetic_dtype(input_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of states and sums, for an input of `input_dtype`.

    Example:
        >>> snncore.plugin.arithmetic_dtype(torch.bfloat16)
        torch.float32
    """
    return torch.float64 if input_dtype == torch.float64 else torch.float32


class Request(NamedTuple):
    """The `device`, `dtype` and `operations` of a call, which a backend accepts or refuses.

    Example:
        >>> request = snncore.plugin.Request(torch.device("cpu"), torch.half, frozenset({"add"}))
    """

    device: torch.device
    dtype: torch.dtype
    operations: frozenset[str]


class Number(NamedTuple):
    """A kernel argument that is a Python float. `name` is its variable in the plan.

    Example:
        >>> tau = snncore.plugin.Number("p0")
    """

    name: str


class Axis(NamedTuple):
    """One term of the place of neuron `n` in a tensor: `n // repeat % length * stride`.

    `repeat` counts neurons, `length` places along the axis, and `stride` elements.

    Example:
        >>> images = snncore.plugin.Axis(repeat=7 * 7 * 64, length=32, stride=64)
    """

    repeat: int
    length: int
    stride: int


class Spread(NamedTuple):
    """A tensor with no time axis. Neuron `n` has the element at `n // repeat % length`.

    Attributes:
        name: Its variable in the plan.
        dtype: That of its elements in memory.
        aligned: Whether its address is a multiple of 16 bytes.
        repeat: How many neighbouring neurons share an element.
        length: The number of its elements.
        axes: More terms of that place, from the innermost. Only a backend with `STRIDES` gets any.

    Example:
        >>> per_channel = snncore.plugin.Spread("p0", torch.float32, True, repeat=7 * 7, length=64)
    """

    name: str
    dtype: torch.dtype
    aligned: bool
    repeat: int
    length: int
    axes: tuple[Axis, ...] = ()


class Series(NamedTuple):
    """A tensor with a time axis. `name`, `dtype` and `aligned` are as in a `Spread`.

    At step `t`, neuron `n` has the element at
    `t * step_stride + n // job.row * row_stride + n % job.row * neuron_stride`.

    Attributes:
        step_stride: Elements from one time step to the next.
        row_stride: Elements from one row to the next.
        neuron_stride: 1, or 0 where a whole row shares an element.

    Example:
        >>> x = snncore.plugin.Series("x", torch.half, True, 128, 0, 1)  # a dense [T, 128]
    """

    name: str
    dtype: torch.dtype
    aligned: bool
    step_stride: int
    row_stride: int
    neuron_stride: int


class Bits(Series):
    """The plan's output `y` as bits, each set where `y` is not 0. Offsets and strides count bits.

    A byte's lowest bit comes first. A row's length is a multiple of 8. Among a job's reads, each
    bit is the 0 or 1 of the variable `name`.

    Example:
        >>> bits = snncore.plugin.Bits("b", torch.uint8, True, 128, 0, 1)  # 16 bytes a step
    """


class Broadcast(NamedTuple):
    """A later input that is spread over the neurons. Only a backend that lists `INPUTS` gets one.

    At step `t`, neuron `n` has the element at `t * step_stride + n // repeat % length`.
    `step_stride` is as in a `Series`. `name`, `dtype`, `aligned`, `repeat`, `length` and `axes` are
    as in a `Spread`. A backend that lists `STRIDES` may get one for any of a job's reads.

    Example:
        >>> gate = snncore.plugin.Broadcast("x1", torch.bool, True, 8, 1, 8)  # [T, 1, 8]
    """

    name: str
    dtype: torch.dtype
    aligned: bool
    step_stride: int
    repeat: int
    length: int
    axes: tuple[Axis, ...] = ()

    @property
    def neuron_stride(self) -> int:
        """1 if neighbouring neurons have neighbouring elements, and 0 if they share one."""
        return int(self.repeat == 1 and self.length > 1)


Argument = Number | Spread | Series | Broadcast


def all_axes(spread: Spread | Broadcast) -> tuple[Axis, ...]:
    """Every term of a neuron's place in it."""
    return (*[Axis(spread.repeat, spread.length, 1)] * (spread.length > 1), *spread.axes)


@dataclass(frozen=True)
class Job:
    """One pass over tensors of known shapes. Each argument is named after a variable of `plan`.

    Attributes:
        plan: The statements to run.
        device: Where the tensors are.
        dtype: That of the arithmetic.
        steps: The number of time steps.
        neurons: The number of elements in one step.
        row: Equals `neurons`, unless time is not the outermost axis in memory.
        constants: Read before `setup`.
        reads: Read before each step.
        checkpoints: Entry `c` is a state before step `(c + 1) * CHUNK`. Forward writes them, and
            backward reads them.
        writes: Written after each step.
        results: Written after `finish`, for each neuron. Where `length` is 1, see `Kernel`.
        period: If set, entry `n` of a result of this length is the sum over the neurons
            `n + k * period`.
        numbering: With `NOISE`, a plan may read two integers: `c1` is the time step, and `n0` is
            the sum of these terms for the neuron `n`, or `n` itself if there are none.

    Example:
        >>> from snncore.testing import training_jobs
        >>> x = torch.empty(4, 8, device="meta")
        >>> job, _ = training_jobs(snncore.LIF(), x, torch.device("cuda"))
        >>> job.steps, job.neurons, [series.name for series in job.writes]
        (4, 8, ['y'])
    """

    plan: Plan
    device: torch.device
    dtype: torch.dtype
    steps: int
    neurons: int
    row: int
    constants: tuple[Number | Spread, ...]
    reads: tuple[Series | Broadcast, ...]
    checkpoints: tuple[Series, ...]
    writes: tuple[Series, ...]
    results: tuple[Spread, ...]
    period: int | None = None
    numbering: tuple[Axis, ...] = ()

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """What `Kernel.run` is called with, in order."""
        return (*self.constants, *self.reads, *self.checkpoints, *self.writes, *self.results)

    @property
    def outputs(self) -> tuple[Series | Spread, ...]:
        """The arguments that the kernel writes, which come last. Their tensors are new."""
        return (*(() if self.plan.backward else self.checkpoints), *self.writes, *self.results)


def abilities_for(job: Job) -> set[str]:
    """The optional operations that a backend must list to get this job."""
    needed = {BITS for write in job.writes if isinstance(write, Bits)}
    if needed and all(write.name != OUTPUT for write in job.writes):
        needed.add(PACKED)
    needed |= {PACKED for read in job.reads if isinstance(read, Bits)}
    needed |= {STRIDES for argument in job.arguments if getattr(argument, "axes", ())}
    return needed | {FOLD} if job.period else needed


class Matrix(NamedTuple):
    """A recurrent job's weight. Entry `[i, j]` is at `i * row_stride + j * column_stride`.

    `row_stride` and `column_stride` count elements. `name`, `dtype` and `aligned` are as in a
    `Spread`.

    Example:
        >>> weight = snncore.plugin.Matrix("weight", torch.half, True, 128, 1)  # dense, 128 wide
    """

    name: str
    dtype: torch.dtype
    aligned: bool
    row_stride: int
    column_stride: int


class Taps(NamedTuple):
    """The filter on a recurrent job's feedback, in the job's dtype.

    Tap `k` of a sample's neuron `j` is at `k * tap_stride + sample * row_stride + j`. `name`,
    `dtype` and `aligned` are as in a `Spread`.

    Attributes:
        count: The number of taps.
        tap_stride: Elements from one tap to the next.
        row_stride: 0 if all samples share their taps.

    Example:
        >>> taps = snncore.plugin.Taps("taps", torch.float32, True, 25, 128, 0)  # [25, 128]
    """

    name: str
    dtype: torch.dtype
    aligned: bool
    count: int  # type: ignore[assignment]
    tap_stride: int
    row_stride: int


@dataclass(frozen=True, kw_only=True)
class RecurrentJob(Job):
    """A pass in which each row is one sample, whose neurons meet in a product between steps.

    Both passes run `setup`, `start`, `step` for each time step (backward from the last one), and
    `finish`. There are no checkpoints. After a step, a sample's `received` variables, joined end
    to end, become `matrix` times its `sent` values, also joined. Those values are as they were
    stored. Both they and the product are rounded to the matrix's dtype.

    Attributes:
        matrix: The last argument.
        sent: Those of the writes that are multiplied.
        received: The variables that get the product.
        is_binary: Whether all that is sent is 0 or 1.
        allows_tf32: Whether a float32 product need only be as exact as one in TF32.
        taps: If set, the argument before the matrix. Forward filters the sent value before it is
            rounded for the product, and backward the received one after that rounding. Tap `k`
            weighs the value of `k` steps earlier in the pass, or 0 before the pass began.
        members: Under `vmap`, how many layers run this pass, each on tensors of its own. All
            other fields describe the first.
        member_strides: For each argument, the elements from one member's tensor to the next's.
            Only a backend with `MEMBERS` gets any. Each tensor's first axis is then the members.

    Example:
        >>> from snncore.testing import training_jobs
        >>> layer, x = snncore.Recurrent(snncore.LIF(), 8), torch.empty(4, 2, 8, device="meta")
        >>> job, _ = training_jobs(layer, x, torch.device("cpu"))
        >>> job.row, job.is_binary
        (8, True)
    """

    matrix: Matrix
    sent: tuple[Series, ...]
    received: tuple[str, ...]
    is_binary: bool
    allows_tf32: bool
    taps: Taps | None = None
    members: int = 1
    member_strides: tuple[int, ...] = ()

    @property
    def arguments(self) -> tuple[Argument, ...]:
        last = filter(None, (self.taps, self.matrix))
        return (*super().arguments, *last)  # type: ignore[arg-type]


class Kernel(NamedTuple):
    """What `Backend.build` returns.

    Attributes:
        run: Takes a tensor or a float for each of the job's arguments, and does not wait. It is
            called with the job's device current.
        sum_width: Into a result whose `length` is 1, `run` writes the sum over each `sum_width`
            consecutive neurons, and the core adds those up.
        empty: Called as `empty(shape, strides, dtype=dtype)` to make each output, aligned to 16
            bytes. None leaves that to torch.
        at_once: How many neurons the device runs side by side, if that is known. For a job with a
            `period`, the core then builds again with a period that just fits.
        bind: Takes what `run` does, and returns a quicker function of no arguments that runs on
            those same tensors. A `Stream` on the CPU uses it. None calls `run` each time.

    Example:
        >>> kernel = snncore.plugin.Kernel(lambda *arguments: None, sum_width=128)
    """

    run: Callable[..., object]
    sum_width: int = 1
    empty: Callable[..., torch.Tensor] | None = None
    at_once: int = 0
    bind: Callable[..., Callable[[], object]] | None = None


class Backend(abc.ABC):
    """Turns jobs into kernels. Subclass it, and keep heavy imports inside its methods.

    Attributes:
        name: What users write to choose it.
        api_version: The version of the contract that it was written for, as a literal: 1.
        priority: `auto` takes the highest that accepts. The reference has 0.
        devices: The device types that it accepts. None accepts every one.
        dtypes: The dtypes of input that it accepts.
        operations: What it can compute, and the optional capabilities that it has.
        source_suffix: That of the files which `snncore dump` writes.

    Example:
        >>> class Mine(snncore.plugin.Backend):
        ...     name, api_version, devices = "mine", 1, ("cpu",)
        ...     def build(self, job):
        ...         return snncore.plugin.Kernel(lambda *arguments: None)
        >>> Mine().refusals(snncore.plugin.Request(torch.device("cuda"), torch.half, frozenset()))
        ['the input is on cuda, and it runs on cpu']
    """

    name: str
    api_version: int
    priority: int = 0
    devices: tuple[str, ...] | None = None
    dtypes: tuple[torch.dtype, ...] = DTYPES
    operations: frozenset[str] = OPERATIONS
    source_suffix: str = ".py"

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
        """Say why there is no persistent kernel for this job, or return `[]` to accept the job.

        An accepted job goes to `build` and `source`. Any other runs as an ordinary job per step.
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

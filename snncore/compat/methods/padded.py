"""`lengths=` for another library's neuron."""

from collections.abc import Callable

from torch import Tensor
from torch.compiler import is_compiling

from snncore import _torch
from snncore.compat.methods.module import TracedModule
from snncore.compat.methods.running import Run, run_with
from snncore.errors import SnnError
from snncore.program.fields import Operands, Results
from snncore.runtime.call import Options, TracedStep, Values
from snncore.runtime.checks import check_input
from snncore.runtime.copies import own_copy
from snncore.runtime.dispatch import run_once
from snncore.runtime.lengths import check_lengths


def run_padded(
    module: TracedModule, x: Tensor, record: tuple[str, ...], lengths: Tensor, run: Run = run_once
) -> Results[Tensor]:
    """As `run_fused`. After its length, a sample's output is 0 and its states stay."""
    check_input(x)
    check_lengths(lengths, x, time_axis=0)
    x = own_copy(x) if module._keeps_a_copy and not is_compiling() else x

    def with_lengths(step: TracedStep, operands: Values, options: Options) -> Results[Tensor]:
        return run(
            step, Operands(operands.inputs, lengths, operands.states, operands.params), options
        )

    results = run_with(module, x, record, with_lengths)
    if results is None and is_compiling():  # The module's own methods know no lengths.
        results = _run_uncompiled(module, x, record, with_lengths)
    if results is None:
        raise no_lengths(module)
    return results


_run_uncompiled: Callable[..., Results[Tensor] | None] = _torch.outside_graphs(run_with)


def no_lengths(module: TracedModule) -> SnnError:
    return SnnError(
        f"this {type(module).__name__} runs as a Python loop, which takes no lengths. Call it on "
        "each sample by itself, or remove the cause that snncore.explain gives."
    )

"""A traced module under `torch.compile` and `torch.export`, as one op."""

from collections.abc import Sequence

from torch import Tensor

from snncore.compat.methods.assumptions import lookup
from snncore.compat.methods.module import TracedModule
from snncore.compat.methods.operands import as_real, assign_states, beside, checked, starts_of
from snncore.functional import run_op
from snncore.runtime.checks import fits


def run_compiled(
    module: TracedModule, x: Tensor, record: tuple[str, ...]
) -> Sequence[Tensor] | None:
    """The spikes and the traces. With None, the compiler follows the module's own methods."""
    x = as_real(x)
    if (found := module._describe_to_compiler(x.device.type, record)) is None:
        return None
    text, states, read_states, paths, aside, literals, settings = found
    # The compiler guards what it sees compared. It may also have assigned one of them itself.
    for path, value in settings:
        if isinstance(current := lookup(module, path), Tensor) or current != value:
            return None
    params = [lookup(module, path) for path in paths]
    if not all(isinstance(param, Tensor) and fits(beside(x, param), x) for param in params):
        return None
    starts, params = starts_of(module, states, read_states, x), [beside(x, p) for p in params]
    results = run_op(text, checked(states, paths, x, starts, params, literals), None, True)
    assign_states(module, dict(zip(states, results[1 + len(record) :], strict=False)), aside)
    return results[: 1 + len(record)]

"""One call of a traced module, with all that it reads."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from snncore.compat.methods.operands import checked
from snncore.compat.methods.tracing import Trace
from snncore.functional import run_program
from snncore.nn.call_cache import MAX_ROUTES, key_reader
from snncore.runtime.autograd import BoundKernel
from snncore.runtime.normalization import Normalization


class Call(NamedTuple):
    trace: Trace
    numbers: tuple[float | None, ...]  # Each state's start, or None where that is a tensor.
    tensors: list[Tensor]  # The input, the starts that are tensors, and the parameters.
    norm: Normalization | None

    def run(
        self, record: tuple[str, ...], final_state: bool, backend: str | None = None
    ) -> Sequence[Tensor]:
        """A repeated call goes straight to its kernel, as in `snncore.shortcut`."""
        trace, numbers, tensors, norm = self
        described = key_reader(len(tensors))(tensors)
        key = (described, numbers, record, final_state, backend, norm and norm.key)
        if route := trace.routes.get(key):
            return route.run([*tensors, *norm[:4]] if norm else tensors)

        def keep(route: BoundKernel) -> None:
            if len(trace.routes) >= MAX_ROUTES:
                trace.routes.clear()
            trace.routes[key] = route

        x, rest = tensors[0], iter(tensors[1:])
        starts = [next(rest) if number is None else number for number in numbers]
        program, literals = trace.program(x.device.type, record)
        operands = checked(trace.states, trace.params, x, starts, list(rest), literals)
        return run_program(program, operands, backend, final_state, on_route=keep, norm=norm)

    @property
    def inputs(self) -> list[Tensor]:
        """Its tensors as the kernel takes them."""
        return [*self.tensors, *self.norm.vectors] if self.norm else self.tensors

    def with_own_parameters(self) -> "Call":
        """For a replay that may come after the optimizer's step."""
        trace, numbers, tensors, norm = self
        count = len(tensors) - len(trace.params)
        norm = norm and norm._replace(weight=norm.weight.clone(), bias=norm.bias.clone())
        return Call(trace, numbers, [*tensors[:count], *map(Tensor.clone, tensors[count:])], norm)

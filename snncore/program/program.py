"""A traced step, with the plans and kernels made for it so far."""

import contextlib
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from snncore import registry
from snncore.program import text as text_form
from snncore.program.binary import has_binary_output
from snncore.program.graph import INPUTS, Formats, StepGraph
from snncore.program.lower import Target
from snncore.program.plan import Plan, plan_backward, plan_forward
from snncore.program.rounding import with_rounding
from snncore.program.variables import gradient_of

# Keeps recent programs alive, or an exported model or throw-away lambda would recompile each call.
_recent: deque["Program"] = deque(maxlen=64)


class Program:
    """A traced step and its plans. Use `Program.load`, so that equal steps share their kernels."""

    def __init__(self, text: str, step: StepGraph | None = None) -> None:
        """`step` replaces the text's graph in a derived program, which is never exported."""
        self.text = text
        self.step = step or with_rounding(text_form.parse(text))
        self.is_binary = has_binary_output(self.step)
        self.call_cache: dict[Hashable, Any] = {}  # `runtime/call_cache.py` fills it.
        self._derived: dict[Hashable, Program] = {}
        self._plans: dict[Hashable, Plan] = {}

    @staticmethod
    def load(text: str) -> "Program":
        with contextlib.suppress(LookupError):
            found: Program = registry.resolve((Program, text))
            return found
        program = Program(text)
        registry.register(program, (Program, text))
        _recent.append(program)
        return program

    def with_formats(self, formats: Formats) -> "Program":
        """This program with `formats` applied. It must have no formats yet."""
        if any(formats) and formats not in self._derived:
            step = dataclasses.replace(self.step, formats=formats)
            self._derived[formats] = Program.load(text_form.dump(step))
        return self._derived.get(formats, self)

    def derived(self, change: Callable[..., StepGraph], *args: Any, **kwargs: Any) -> "Program":
        """The program whose step is `change(self.step, ...)`. Its text stays this one's."""
        if (key := (change, *args, *kwargs.items())) not in self._derived:
            self._derived[key] = Program(self.text, change(self.step, *args, **kwargs))
        return self._derived[key]

    def with_lengths(self, has_lengths: bool = True) -> "Program":
        return self.derived(dataclasses.replace, has_lengths=True) if has_lengths else self

    def forward_plan(self, target: Target, final_state: bool, keeping: bool) -> Plan:
        key = (target, final_state, keeping)
        if key not in self._plans:
            self._plans[key] = plan_forward(
                self.step, target, final_state=final_state, keeping=keeping
            )
        return self._plans[key]

    def backward_plan(
        self, target: Target, incoming: tuple[str, ...], wanted: tuple[str, ...]
    ) -> Plan:
        key = (target, incoming, wanted)
        if key not in self._plans:
            self._plans[key] = plan_backward(self.step, target, incoming=incoming, wanted=wanted)
        return self._plans[key]

    @functools.cached_property
    def operations(self) -> frozenset[str]:
        """Every operation that a kernel for this step may have to compute, forward or backward."""
        step, target = self.step, Target("cpu", double=True)
        incoming = [*map(gradient_of, (*step.series, *step.final_states))]
        wanted = [*map(gradient_of, step.operands.flat())]
        plans = (
            plan_forward(step, target, final_state=True),
            plan_backward(step, target, incoming=incoming, wanted=wanted),
        )
        used = {line.op for plan in plans for line in plan.statements}
        used |= {f"to_{name}" for name in step.formats if name}  # A load or a store may convert.
        used |= {INPUTS} if step.input_count > 1 else set()
        return frozenset(used - {"const", "copy"})

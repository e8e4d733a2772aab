"""A traced step, with the plans and kernels made for it so far."""

import contextlib
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from snncore import registry
from snncore.program import noise, plan, recurrent
from snncore.program import text as text_form
from snncore.program.binary import has_binary_output
from snncore.program.graph import INPUTS, NOISE, NOISE_OPS, Formats, StepGraph
from snncore.program.lower import Target
from snncore.program.plan import Plan
from snncore.program.rounding import with_rounding
from snncore.program.variables import gradient_of, numbered

# Keeps recent programs alive, or an exported model or throw-away lambda would recompile each call.
_recent: deque["Program"] = deque(maxlen=64)
_ANY_TARGET = Target("cpu", double=True)


class Program:
    """A traced step and its plans. Use `Program.load`, so that equal steps share their kernels."""

    def __init__(self, text: str) -> None:
        self.text, self.step = text, text_form.parse(text)
        if (self.step.formats.storage or self.step.formats.forward) and not self.step.is_rounded:
            self.step = dataclasses.replace(with_rounding(self.step), is_rounded=True)
        self.is_binary = has_binary_output(self.step)
        self.call_cache: dict[Hashable, Any] = {}  # `runtime/call_cache.py` fills it.
        self._derived: dict[Hashable, Program] = {}
        self._plans: dict[Hashable, Plan] = {}

    @staticmethod
    def load(text: str, *, has_owner: bool = False) -> "Program":
        """The one program with that text. Unless it `has_owner`, it is kept alive for a while."""
        with contextlib.suppress(LookupError):
            found: Program = registry.resolve((Program, text))
            return found
        program = Program(text)
        registry.register(program, (Program, text))
        if not has_owner:
            _recent.append(program)
        return program

    def derived(self, change: Callable[..., StepGraph], *args: Any, **kwargs: Any) -> "Program":
        """The program whose step is `change(self.step, ...)`."""
        if (key := (change, *args, *kwargs.items())) not in self._derived:
            text = text_form.dump(change(self.step, *args, **kwargs))
            self._derived[key] = Program.load(text, has_owner=True)
        return self._derived[key]

    def with_formats(self, formats: Formats) -> "Program":
        """Returns the program with `formats` applied. It must have no formats yet."""
        return self.derived(dataclasses.replace, formats=formats) if any(formats) else self

    def with_lengths(self, has_lengths: bool = True) -> "Program":
        return self.derived(dataclasses.replace, has_lengths=True) if has_lengths else self

    def with_seed(self) -> "Program":
        return self.derived(noise.with_seed) if self.step.needs_seed else self

    def with_feedback(self, into: tuple[int, ...], has_taps: bool = False) -> "Program":
        return self.derived(recurrent.with_feedback, into, has_taps) if into else self

    def forward_plan(self, target: Target, final_state: bool, keeping: bool) -> Plan:
        """Plans forward. `keeping` adds the input's copy, or for feedback the `kept_series`."""
        key, step = (target, final_state, keeping), self.step
        if key not in self._plans:
            self._plans[key] = (
                recurrent.plan_forward(step, target, final_state, self.kept if keeping else ())
                if step.into
                else plan.plan_forward(step, target, final_state=final_state, keeping=keeping)
            )
        return self._plans[key]

    def backward_plan(
        self, target: Target, incoming: tuple[str, ...], wanted: tuple[str, ...]
    ) -> Plan:
        key = (target, incoming, wanted)
        if key not in self._plans:
            make = recurrent.plan_backward if self.step.into else plan.plan_backward
            self._plans[key] = make(self.step, target, incoming=incoming, wanted=wanted)
        return self._plans[key]

    @functools.cached_property
    def kept(self) -> tuple[str, ...]:
        """With feedback, the variables that forward keeps at every step for backward.

        Those are each input with its current added, and each state that a gradient depends on.
        Backward then needs no product to find them again, and so sees exactly forward's spikes.
        """
        step = self.step
        states = [state for state in step.states if state in self._full_backward().inputs]
        return (*(step.inputs[place] for place in step.into), *states) if step.into else ()

    @property
    def kept_series(self) -> tuple[str, ...]:
        """The traces that `kept` is written to, which follow the user's."""
        count = len(self.step.traces)
        return numbered("r", count + len(self.kept))[count:]

    @functools.cached_property
    def operations(self) -> frozenset[str]:
        """Every operation that a kernel for this step may have to compute, forward or backward."""
        plans = self.forward_plan(_ANY_TARGET, True, False), self._full_backward()
        used = {line.op for each in plans for line in each.statements}
        used = {NOISE if op in NOISE_OPS else op for op in used}
        used |= {f"to_{name}" for name in self.step.formats if name}  # A load or store may convert.
        used |= {INPUTS} if self.step.input_count > 1 else set()
        return frozenset(used - {"const", "copy"})

    def _full_backward(self) -> Plan:
        """The plan in which every result has a gradient, and every operand wants one."""
        incoming = tuple(map(gradient_of, (*self.step.series, *self.step.final_states)))
        wanted = tuple(map(gradient_of, self.step.operands.flat()))
        return self.backward_plan(_ANY_TARGET, incoming, wanted)

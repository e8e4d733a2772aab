"""The fused block: a neuron whose kernels also do the work just before and after it.

The compiler's passes and `NormNeuron` both build it. In the order of the data, it can normalise the
input, add a second term, return that sum, fire, count the spikes, and add a shortcut to them.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from snncore.backends.contract import Request
from snncore.backends.discovery import missing_capabilities
from snncore.backends.layout import memory_order
from snncore.backends.reference import ReferenceBackend
from snncore.backends.selection import Preference, first_accepting
from snncore.backends.torch_tasks import along
from snncore.ops.batch_norm import Normalization, RunningNorm
from snncore.ops.layouts import in_order
from snncore.ops.norm_kernel import ROUNDING, NormKernel
from snncore.program.counting import with_count
from snncore.program.fields import Results
from snncore.program.normalized import after_running_norm, after_step_norm, step_inputs
from snncore.program.program import Program
from snncore.program.shortcuts import after_sum, recording_input, with_shortcut
from snncore.runtime.call import TracedStep
from snncore.runtime.call_cache import CallCache, CallTemplate, as_template, call_key
from snncore.runtime.dispatch import bind, run_program

NO_KERNELS = (
    'the reference backend has no kernels. Use another, as in pip install "snncore[triton]"'
)


class Block(NamedTuple):
    """Which parts a block has. `dtype` is that of the neuron's first input."""

    neuron: Program
    dtype: torch.dtype
    # An addend with a `RunningNorm` counts as plain.
    addend: Literal["plain", "normalized", "by step"] | None = None
    returns_input: bool = False  # As the last trace, for other layers that read it.
    counts_spikes: bool = False  # Over time, as the last state.
    has_shortcut: bool = False
    is_by_step: bool = False  # Whether the first input is normalised with each step's statistics.

    @property
    def program(self) -> Program:
        """The neuron's program with every part but the one that a `NormKernel` adds."""
        program, rounding = self.neuron, ROUNDING.get(self.dtype)
        if self.returns_input:
            program = program.derived(recording_input, rounding)
        if self.addend:
            program = program.derived(after_sum, rounding, normalized=self.addend == "normalized")
        if self.counts_spikes:
            program = program.derived(with_count)
        if self.has_shortcut:
            program = program.derived(with_shortcut)
        if self.addend == "by step":
            program = program.derived(after_step_norm, rounding, self.neuron.step.input_count)
        return program.derived(after_step_norm, rounding, 0) if self.is_by_step else program

    def refusal(self, preference: Preference, device: torch.device) -> str | None:
        """Why the backend that runs the neuron alone cannot run this block, or None if it can."""
        known = CallCache.of(self.neuron, "refusals")
        if (key := (*self[1:], preference, device)) not in known:
            known.add(key, self._refusal(preference, device))
        reason: str | None = known[key]
        return reason

    def _refusal(self, preference: Preference, device: torch.device) -> str | None:
        backend = first_accepting(preference, Request(device, self.dtype, self.neuron.operations))
        if backend is None:
            return "no backend accepts the neuron. snncore.explain(neuron, x) says why"
        if type(backend) is ReferenceBackend:
            return NO_KERNELS
        if self.dtype in ROUNDING and f"to_{ROUNDING[self.dtype]}" not in backend.operations:
            return f"the {backend.name} backend fuses only float32 and float64. Use triton"
        if any(self.neuron.step.formats):
            return "the neuron has a Precision. Remove it to fuse"
        needed = self.program.operations
        reasons = backend.refusals(Request(device, self.dtype, needed))
        reasons += missing_capabilities(backend, needed)
        return f"the {backend.name} backend refuses: {reasons[0]}" if reasons else None

    def run(
        self,
        template: CallTemplate,
        tensors: Sequence[Tensor],
        norm: Normalization | RunningNorm | None = None,
        addend: Tensor | None = None,
        addend_norm: Normalization | RunningNorm | None = None,
        shortcut: Tensor | None = None,
    ) -> Results[Tensor]:
        """Runs the block in the place of `run_program(template, tensors)`, the neuron's own call.

        The caller has checked `refusal`, and that no tracer or tensor subclass is involved.
        """
        program, vectors = self.program, list[Any]()
        if program is not self.neuron or isinstance(norm, RunningNorm):
            call = template.fill(tensors)
            operands, added = call.operands, [x for x in (addend, shortcut) if x is not None]
            for each, place in ((addend_norm, self.neuron.step.input_count), (norm, 0)):
                if isinstance(each, RunningNorm):
                    program = program.derived(after_running_norm, ROUNDING.get(self.dtype), place)
                    vectors += each.params(tensors[0])
                elif each and each.has_steps:
                    added += _as_inputs(each, tensors[0])
                elif each and place:
                    vectors += along(each.axis, tensors[0], *each.vectors)
            operands = operands._replace(
                inputs=[*operands.inputs, *added],
                states=[*operands.states, *[0.0] * self.counts_spikes],
                params=[*operands.params, *vectors],
            )
            template, tensors = as_template(traced_step(program), operands, call.options)
        if not isinstance(norm, Normalization) or self.is_by_step:
            return run_program(template, tensors)
        cache, key = template.cache, (call_key(template, tensors), norm.key)
        assert cache is not None
        assert key[0] is not None
        if (runner := cache.get(key)) is None:
            kernel = functools.partial(NormKernel, norm)
            runner = cache.add(key, bind(template.fill(tensors), kernel))
        results: Results[Tensor] = runner(template, (*tensors, *norm.vectors))
        return results


def _as_inputs(norm: Normalization, x: Tensor) -> list[Tensor]:
    """A normalisation by step as later inputs. The node of `step_norm.defer` has its gradients."""
    return along(
        norm.axis, x, *step_inputs(ROUNDING.get(x.dtype), *map(Tensor.detach, norm.vectors))
    )


def traced_step(program: Program) -> TracedStep:
    """A step for a program that no user has named the parts of."""
    return TracedStep(program.text, program, program.step.operands, program.step.trace_names)


def with_shortcut_gradient(total: Tensor, identity: Tensor) -> Any:
    """Joins a shortcut that the block got detached to autograd. `total` is the block's output."""
    return _Shortcut.apply(total, identity)


class _Shortcut(torch.autograd.Function):
    """Gives the identity the sum's gradient itself, of which a kernel would write a copy.

    That gradient runs on through every earlier shortcut, so it takes the kernels' layout here.
    """

    @staticmethod
    def forward(ctx: Any, total: Tensor, identity: Tensor) -> Tensor:
        ctx.order = memory_order(total.stride())
        return total.detach()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, Tensor]:
        gradient = in_order(incoming, ctx.order)
        return gradient, gradient

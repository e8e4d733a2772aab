"""The forward and backward pass of a program, outside autograd."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor, nn

from snncore.backends.contract import Request
from snncore.backends.formats import kept_dtype
from snncore.backends.script import Script
from snncore.runtime.gradients import write_gradients
from snncore.runtime.launch import Launch, write_launch
from snncore.runtime.launch_spec import (
    Call,
    LaunchSpec,
    backward_spec,
    checkpoint_count,
    forward_spec,
    gradient_groups,
)

_T = TypeVar("_T")
# Each entry is a few tuples. The compiled code behind it stays with the plan.
_MAX_PASSES = 1024
# Fake tensors and other subclasses may have no memory to hand to a kernel.
PLAIN_TYPES = frozenset((Tensor, nn.Parameter))
# All that a launch may assume about a tensor: its layout, `is_aligned` and `is_in_memory`.
GEOMETRY = (
    "{0}.shape, {0}.stride(), {0}.dtype, not {0}.data_ptr() % 16, {0}.is_neg(), "
    "{0}._is_zerotensor()"
)


class Forward(NamedTuple):
    """`launch` returns the checkpoints, and a tuple of the results.

    Those are a copy of `x` if it `keeps` one, the output, the traces, any final states, and
    any bits.
    """

    launch: Launch
    keeps: bool


def forward_pass(
    call: Call, tensors: Sequence[Tensor], *, final_state: bool, training: bool
) -> Forward:
    x = tensors[0]
    keeps = training and kept_dtype(call.program.step.formats, x) is not None
    saves = keeps or (training and checkpoint_count(x.shape[0]) > 0)

    def make() -> Forward:
        recipe = forward_spec(call, tensors, x.device, final_state, saves)
        script, outputs = _write(call, recipe)
        count = len(recipe.job.checkpoints)
        results = count + call.with_bits
        groups = (outputs[:count], outputs[results:] + outputs[count:results])
        return Forward(script.returning(map(script.as_tuple, groups)), keeps)

    return _cached(call, tensors, (final_state, saves, call.states_only), make)


def run_forward(
    call: Call, tensors: Sequence[Tensor], *, final_state: bool, training: bool
) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
    """Return the results, the checkpoints, and the copy of `x` if there is one."""
    launch, keeps = forward_pass(call, tensors, final_state=final_state, training=training)
    checkpoints, results = launch(tensors, call.numbers)
    return results[keeps:], checkpoints, results[:keeps]


def backward_pass(
    call: Call, saved: Sequence[Tensor], incoming: Sequence[Tensor | None], wanted: Sequence[bool]
) -> Launch:
    """Its tensors are `saved` (the call's tensors and checkpoints), then `incoming`.

    `incoming` follows the call's results. `wanted` and the gradients returned follow its tensors.
    """

    def make() -> Launch:
        recipe = backward_spec(call, saved, saved[0].device, incoming, wanted)
        script, outputs = _write(call, recipe)
        groups = gradient_groups(saved, wanted)
        gradients = write_gradients(script, groups, outputs, recipe.outputs, call.flat)
        return script.returning(gradients.get(index, "None") for index in range(len(wanted)))

    return _cached(call, (*saved, *incoming), (tuple(wanted), len(saved)), make)


def _write(call: Call, recipe: LaunchSpec) -> tuple[Script, list[str]]:
    request = Request(recipe.job.device, call.dtype, call.program.operations)
    return write_launch(recipe, call.preference, request)


def _cached(
    call: Call, tensors: Sequence[Tensor | None], options: Hashable, make: Callable[[], _T]
) -> _T:
    x, passes = tensors[0], call.program.passes
    assert x is not None
    geometry = geometry_reader(len(tensors))(tensors)
    settings = (call.preference, call.kinds, call.dtype, call.with_bits, call.folded, call.flat)
    key = (settings, x.device, options, geometry)
    found: _T | None = passes.get(key)
    if found is None:
        if len(passes) >= _MAX_PASSES:
            passes.clear()
        found = passes[key] = make()
    return found


@functools.cache
def geometry_reader(count: int) -> Callable[[Sequence[Tensor | None]], tuple[Hashable, ...]]:
    script = Script(["tensors"])
    tensors = script.unpack("tensors", count)
    return script.returning(f"None if {t} is None else ({GEOMETRY.format(t)})" for t in tensors)

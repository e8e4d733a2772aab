"""One step of each kind of layer that carries a state through time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from snncore import _torch
from snncore.backends.contract import arithmetic_dtype
from snncore.compiler.loops.lifting.stepwise import run_steps
from snncore.ops.block import traced_step
from snncore.program.fields import Operands, Results
from snncore.program.program import Program
from snncore.program.recurrent import for_one_step
from snncore.program.variables import SEEDS
from snncore.runtime.call import Options
from snncore.runtime.dispatch import run_once
from snncore.runtime.feedback import FEEDBACK, with_currents
from snncore.streaming.signals import Refusal, Signal
from snncore.streaming.step import pushed

_OPS = torch.ops.snncore
_Advance = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Any]], Sequence[Tensor]]


class Start(NamedTuple):
    """A state before the first step. `value` is a number, a constant or a `Signal`."""

    name: str
    value: Any
    shape: Sequence[int]
    dtype: torch.dtype


class Layer(NamedTuple):
    """`advance(inputs, states, others)` returns one step of each series, and then the next states.

    The inputs and those results have a time axis of 1.
    """

    inputs: Sequence[Any]
    starts: Sequence[Start]
    others: Sequence[Any]
    advance: _Advance
    series: int
    lead: int = 0  # The steps of input that come before its first result.
    draws: bool = False


def layer_of(node: Node, args: Any, kwargs: Any, whole: Any, names: Sequence[str]) -> Layer | None:
    """`whole` is the result for the example. `names` are the user's for the states, if known."""
    if node.target is run_steps:
        return _cycle(*args)
    if node.target is _OPS.delay_product.default:
        return _delays(*args[:4])
    if node.target not in (_OPS.scan_forward.default, _OPS.recurrent_forward.default):
        return None
    given = _torch.op_arguments(node.target, args, kwargs)
    if given["lengths"] is not None:
        raise Refusal("takes lengths. Leave them out, and reset each sample after its last step.")
    return _neuron(given, [each.dtype for each in whole], names)


def _whole(value: Any) -> Any:
    if isinstance(value, Refusal):
        raise value
    return value.whole if isinstance(value, Signal) else value


def _neuron(given: dict[str, Any], dtypes: Sequence[torch.dtype], names: Sequence[str]) -> Layer:
    program, weight = Program.load(given["text"]), given.get("weight")
    step, has_taps = program.step, given.get("has_taps", False)
    inputs, count = given["tensors"][: step.input_count], len(step.states)
    sources = {"t": iter(given["tensors"][step.input_count :]), "n": iter(given["numbers"])}
    operands = [next(sources[kind]) for kind in given["kinds"]]
    x, names = _whole(inputs[0]), names if len(names) == count else step.states
    real, shape = arithmetic_dtype(x.dtype), x.shape[1:]
    starts = [Start(*pair, shape, real) for pair in zip(names, operands, strict=False)]
    params = operands[count + (weight is not None) : len(operands) - has_taps]
    serials = [step.graph.constant_value(step.graph.nodes[at].args[-1]) or 0 for at in step.draws]
    if any(serial < 0 for serial in serials):
        raise Refusal("draws numbers that stay for the whole sequence. Make them a buffer.")
    params = params[: -len(SEEDS)] if step.draws else params

    def run(own: Program, inputs: Any, states: Any, params: Any) -> Results[Tensor]:
        seed = (
            torch.rand(len(SEEDS), dtype=torch.float32, device=x.device).unbind()
            if step.draws
            else ()
        )
        values = [each if isinstance(each, Tensor) else float(each) for each in (*params, *seed)]
        options = Options(True, given["backend"])
        return run_once(traced_step(own), Operands(inputs, None, states, values), options)

    def advance(inputs: Any, states: Any, params: Any) -> list[Tensor]:
        return run(program, inputs, states, params).flat()

    def advance_with_feedback(inputs: Any, states: Any, others: Any) -> list[Tensor]:
        (*states, history), (*params, weight, taps) = states, others
        sent = history if taps is None else (history * taps.flip(0).movedim(0, -1)).sum(-1)
        product = functional.linear(sent.to(weight.dtype), weight).to(real)
        if [*given["into"]] == [0] and x.dtype == real and taps is None:
            return run(program.derived(for_one_step), inputs, [*states, product], params).flat()
        summed = with_currents([each.to(real) for each in inputs], product, given["into"])
        output, traces, states, *_ = run(program, summed, states, params)
        series = [*map(Tensor.to, (output, *traces), dtypes)]
        last = series[0][0].to(real)
        return [*series, *states, last if taps is None else pushed(history, last)]

    if weight is None:
        return Layer(inputs, starts, params, advance, 1 + len(step.traces), 0, bool(step.draws))
    taps = operands[-1] if has_taps else None
    shape = (*shape, len(_whole(taps))) if has_taps else shape
    starts.append(Start(FEEDBACK, operands[count], shape, real))
    others = [*params, weight, taps]
    return Layer(
        inputs, starts, others, advance_with_feedback, 1 + len(step.traces), 0, bool(step.draws)
    )


def _delays(x: Any, kernel: Any, bias: Any, padding: int) -> Layer:
    """The kernel is `[taps, outputs, inputs]`. The history is `[batch, steps, inputs]`."""
    reach, (_, batch, size) = len(_whole(kernel)) - 1, _whole(x).shape

    def advance(inputs: Any, states: Any, others: Any) -> list[Tensor]:
        kernel, bias = others
        whole = torch.cat([*states, inputs[0].transpose(0, 1)], 1)
        weight = kernel.flip(0).transpose(0, 1).flatten(1)
        bias = None if bias is None else bias.to(weight.dtype)
        output = functional.linear(whole.flatten(1).to(weight.dtype), weight, bias)
        return [output[None], *[whole[:, 1:]] * len(states)]

    history = [Start("history", 0.0, (batch, reach, size), _whole(x).dtype)] * (reach > 0)
    return Layer([x], history, [kernel, bias], advance, 1, reach - padding)


def _cycle(step: Any, _: int, stacked: int, states: Any, series: Any, constants: Any) -> Layer:
    """The arguments are those of `run_steps`."""

    def advance(inputs: Any, states: Any, others: Any) -> list[Tensor]:
        results = step(*states, *(each[0] for each in inputs), *others)
        outputs = results[len(states) : len(states) + stacked]
        return [*(each[None] for each in outputs), *results[: len(states)]]

    starts = [Start(f"s{at}", s, _whole(s).shape, _whole(s).dtype) for at, s in enumerate(states)]
    return Layer(series, starts, constants, advance, stacked)

"""Runs terms on the symbols that kernels are made from. A term is elementwise if that works."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore import _torch
from snncore.backends.contract import DTYPES
from snncore.compiler.loops.lifting.calls import Body, Custom, NeuronStep, OnCopy
from snncore.compiler.loops.lifting.tensors import rounded
from snncore.compiler.loops.lifting.terms import FILL, GIVEN, Term, literal_key
from snncore.compiler.nodes import are_all_equal, is_symbolic, value_of
from snncore.program.binary import binary_nodes
from snncore.program.graph import Graph
from snncore.program.noise import without_time
from snncore.program.recorder import StepRecorder
from snncore.program.refusals import UntraceableError
from snncore.program.symbol import Symbol
from snncore.program.trace import symbolic_run

# They keep each value, and at most repeat it.
COPYING = (Tensor.expand, torch.ops.aten.alias, Tensor.clone, torch.clone)


def is_elementwise(term: Term) -> bool:
    if not term.is_tensor or term.has_effect or term.op is GIVEN:
        return False
    if not (term.value.dtype in DTYPES or term.value.dtype == torch.bool):
        return False
    is_real = [
        x.value.is_floating_point() or x.value.dtype == torch.bool
        for x in term.inputs
        if x.is_tensor
    ]
    if isinstance(term.op, OnCopy) or (term.value.dtype == torch.bool and not all(is_real)):
        return False  # float32 would not tell large integers apart.
    if isinstance(term.op, Custom) and not _draws_for_each_neuron(term.op, term):
        return False
    known = _torch.capture_attribute("snncore_elementwise", dict)
    if (key := (term.form, term.value.dtype, *map(_kind, term.arguments))) not in known:
        known[key] = _try(term)
    return bool(known[key])


def _draws_for_each_neuron(custom: Custom, term: Term) -> bool:
    """Neurons would share a smaller draw, which no kernel can make."""
    drawn = [each for each in (*custom.forward.terms, *custom.backward.terms) if each.draws]
    return all(x.is_tensor and are_all_equal(x.value.shape, term.value.shape) for x in drawn)


def _kind(argument: Any) -> object:
    if isinstance(argument, Term):
        return getattr(argument.value, "dtype", type(argument.value))
    return type(argument) if is_symbolic(argument) else literal_key(argument)


def _try(term: Term) -> bool:
    graph = StepRecorder()

    def symbol(argument: Any) -> Symbol:
        given = Symbol(graph, graph.input(f"x{id(argument)}"))
        value = argument.value if isinstance(argument, Term) else argument
        if not (is_symbolic(value) or isinstance(value, Tensor | float)) or _is_complex(value):
            raise UntraceableError("it takes several tensors in one")
        return as_typed(given, value)

    try:
        with symbolic_run(graph):
            evaluate(term, symbol, graph, is_double=False)
    except (UntraceableError, TypeError, AttributeError, RuntimeError, NotImplementedError):
        return False
    return True


def _is_complex(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_complex()


def as_typed(symbol: Symbol, like: Any) -> Symbol:
    """A kernel gets a tensor of booleans as real numbers."""
    return symbol != 0 if getattr(like, "dtype", None) == torch.bool else symbol


def evaluate(
    term: Term, symbol_of: Callable[[Any], Symbol], graph: Graph, *, is_double: bool
) -> Symbol:
    """`symbol_of` takes each input and symbolic number. `is_double` is the kernel's precision."""
    op = term.op
    if op is FILL:
        return as_typed(Symbol(graph, graph.constant(term.args[0])), term.value)
    if op in COPYING or (op is Tensor.to and len(term.args) == 2):
        result = symbol_of(term.args[0])
    elif op in (operator.getitem, Tensor.to, getattr):
        raise UntraceableError("it moves values")
    else:
        # torch rounds its operands first, which a wider kernel would not.
        dtype = term.operand_dtype
        is_single = is_double and dtype == torch.float32 and not isinstance(op, Custom | NeuronStep)

        def operand(each: Any) -> Any:
            if type(each) is float and (is_single or dtype != term.value.dtype):
                return rounded(each, dtype) or each
            if not (isinstance(each, Term) or is_symbolic(each)):
                return each
            is_wider = (
                is_single and getattr(getattr(each, "value", None), "dtype", None) == torch.float64
            )
            given = symbol_of(each)
            return given.lift(given.cast(torch.float32)) if is_wider else given

        args, kwargs = term.mapped(operand)
        result = _call(op, args, kwargs, graph, is_double)
    if not isinstance(result, Symbol) or result.selection is not None:
        raise UntraceableError("it gives no tensor")
    if term.value.dtype == torch.bool:
        return result.clone() if result.is_boolean else result != 0
    if not term.value.is_floating_point():
        raise UntraceableError("it computes with integers")
    real = result.lift(result)
    if op is Tensor.to and term.value.dtype.itemsize <= 2 and real.node not in binary_nodes(graph):
        return Symbol(
            graph, graph.round_to(str(term.value.dtype).removeprefix("torch."), real.node)
        )
    is_narrower = is_double and term.value.dtype != torch.float64 and not result.is_boolean
    if is_narrower and term.value.dtype != torch.float32:
        raise UntraceableError("it mixes float64 with 16 bits")
    return real.lift(real.cast(torch.float32)) if is_narrower else real


def _call(op: Any, args: Sequence[Any], kwargs: Any, graph: Graph, is_double: bool) -> Any:
    if isinstance(op, Custom):
        return _as_function(op, graph, is_double).apply(*args)
    if isinstance(op, NeuronStep):
        # Each step brings a new seed, and each result must get the same numbers wherever it runs.
        step = without_time(op.program.step)
        names = (*step.inputs, *step.states, *step.params)
        given = {name: args[0].real(each) for name, each in zip(names, args, strict=True)}
        return Symbol(graph, step.rebuilt_in(graph, given).roots[op.place])
    if getattr(Tensor, name := op.__name__, None) is op:
        return getattr(args[0], name)(*args[1:], **kwargs)
    return op(*args, **kwargs)


def _run(body: Body, arguments: Sequence[Any], graph: Graph, is_double: bool) -> list[Any]:
    pairs = zip(body.parameters, arguments, strict=True)
    known = {parameter: each for parameter, each in pairs if isinstance(parameter, Term)}

    def symbol_of(argument: Any) -> Any:
        if not isinstance(argument, Term) or argument not in known:
            raise UntraceableError("it computes with a size")
        return known[argument]

    for term in body.terms:
        if term not in known:
            known[term] = evaluate(term, symbol_of, graph, is_double=is_double)
    return [known[each] if isinstance(each, Term) else each for each in body.results]


def _as_function(custom: Custom, graph: Graph, is_double: bool) -> Any:
    count = len(value_of(custom.call))

    class Captured(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            results = _run(custom.forward, arguments, graph, is_double)
            ctx.kept = results[count:]
            return results[custom.place].clone()

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
            incoming = [gradient if at == custom.place else gradient.lift(0) for at in range(count)]
            return tuple(_run(custom.backward, [*incoming, *ctx.kept], graph, is_double))

    return Captured

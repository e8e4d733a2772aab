"""Makes one kernel of elementwise terms, with their cycles as its states."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Node

from snncore.backends.contract import Request
from snncore.backends.selection import Preference, first_accepting, preference_in_code
from snncore.compiler import nodes
from snncore.compiler.loops.lifting import batching, terms
from snncore.compiler.loops.lifting.calls import NeuronStep
from snncore.compiler.loops.lifting.cycles import Part
from snncore.compiler.loops.lifting.elementwise import as_typed, evaluate
from snncore.compiler.loops.lifting.products import as_product, sending
from snncore.compiler.loops.lifting.terms import CARRY, FILL, Term
from snncore.compiler.loops.record import Unliftable
from snncore.compiler.nodes import value_of
from snncore.errors import TraceError
from snncore.program import text
from snncore.program.binary import binary_nodes
from snncore.program.program import Program
from snncore.program.symbol import Symbol
from snncore.program.trace import trace

Getter = Callable[[], Node]


class Values(batching.Values, Protocol):
    following: dict[Term, Term]
    reached: set[Term]  # The terms that a gradient can come back to.

    def start(self, term: Term) -> Any:
        """The term's value at the first step, as a node or a number."""

    def is_rounded(self, term: Term) -> bool:
        """Whether each reader would round it to 16 bits."""


class Kernel:
    """`series` and `lasts` are the terms whose every value, or last value, is read outside."""

    def __init__(
        self, part: Part, series: Sequence[Term], lasts: Sequence[Term], values: Values
    ) -> None:
        self._part, self._values, self._members = part, values, {*part.terms}
        self._series, self._lasts = series, lasts
        self._like: Tensor = part.terms[0].value
        self._carries = [term for term in part.terms if term.op is CARRY]
        self._product = part.product and as_product(part.product)
        read = [x for term in part.terms for x in self._operands(term) if not self._is_inside(x)]
        outside = {_key(each): each for each in read if getattr(each, "op", None) is not FILL}
        self._inputs: list[Any] = [
            x for x in outside.values() if isinstance(x, Term) and x in values.own
        ]
        self._params = [x for x in outside.values() if not any(x is y for y in self._inputs)]
        typed = [each.value for each in (*part.terms, *read) if getattr(each, "is_tensor", False)]
        self._is_double = any(
            fake.dtype == torch.float64 for fake in typed if fake.dim() or not self._like.dim()
        )
        self._real = torch.float64 if self._is_double else torch.float32
        self._choose_first_input()

    def _is_inside(self, operand: Any) -> bool:
        return isinstance(operand, Term) and operand in self._members

    def _operands(self, term: Term) -> list[Any]:
        if term.op is CARRY:
            return [self._values.following[term]]
        if self._product and term is self._part.product:
            return [self._product.sent, *filter(None, [self._product.bias])]
        given = term.args[:1] if term.op is Tensor.expand else term.arguments
        return [each for each in given if isinstance(each, Term) or nodes.is_symbolic(each)]

    def _is_full(self, operand: Any) -> bool:
        is_tensor = isinstance(operand, Term) and operand.is_tensor
        return is_tensor and nodes.are_all_equal(operand.value.shape, self._like.shape)

    def _choose_first_input(self) -> None:
        """It gives the kernel its shape. None stands for an input of zeros."""
        inputs = self._inputs
        self._fed = self._fed_input() if self._product else None
        full = [*filter(self._is_full, inputs)]
        # The pass for BatchNorm looks only at the first input.
        full.sort(key=lambda x: (x is not self._fed, not _is_normalized(x), not x.needs_grad))
        if full:
            inputs.insert(0, inputs.pop(inputs.index(full[0])))
        elif steady := [*filter(self._is_full, self._params)]:
            inputs.insert(0, steady[0])
            self._params = [each for each in self._params if each is not steady[0]]
            self._fed = self._fed_input() if self._product else None
        else:
            inputs.insert(0, None)
        if self._product and self._fed is None and inputs[0] is not None:
            inputs.append(None)

    def _fed_input(self) -> Term | None:
        """An input that is only ever summed with the product. The kernel adds the two itself."""
        readers = collections.defaultdict(list)
        for term in self._part.terms:
            for each in self._operands(term):
                readers[_key(each)].append(term)

        def sum_of(term: Term) -> Term:
            """The outermost sum that the term is seen through alone."""
            while len(readers[term]) == 1 and term not in (*self._series, *self._lasts):
                reader = readers[term][0]
                if reader.op not in terms.ADDING or reader.kwargs:
                    break
                term = reader
            return term

        assert self._part.product is not None
        total = sum_of(self._part.product)
        return next((x for x in self._inputs if self._is_full(x) and sum_of(x) is total), None)

    def _trace(self, outputs: Sequence[Any], states: Sequence[Term]) -> Program:
        """An output of None is what the next step sends into the product."""
        following, count, product = self._values.following, len(self._inputs), self._product

        def step(*given: Symbol, params: Sequence[Symbol]) -> tuple[Any, ...]:
            graph = given[0].graph
            named = [*self._inputs, *self._carries], self._params
            pairs = [*zip(named[0], given, strict=False), *zip(named[1], params, strict=True)]
            known = {_key(x): as_typed(symbol, getattr(x, "value", x)) for x, symbol in pairs}

            def run(members: Collection[Term], found: dict[Any, Symbol]) -> Callable[[Any], Symbol]:
                def symbol_of(operand: Any) -> Symbol:
                    if _key(operand) not in found:
                        return evaluate(operand, symbol_of, graph, is_double=self._is_double)
                    return found[_key(operand)]

                for term in (each for each in members if each.op is not CARRY):
                    if product and term is self._part.product:
                        bias = symbol_of(product.bias) if product.bias else given[0].lift(0)
                        found[term] = bias if self._fed else found[None] + bias
                    else:
                        found[term] = evaluate(term, symbol_of, graph, is_double=self._is_double)
                return symbol_of

            symbol_of = run(self._part.terms, known)
            nexts = {carry: symbol_of(following[carry]) for carry in self._carries}
            results = [symbol_of(each) for each in outputs if each is not None]
            if product and outputs[0] is None:
                later = run(sending(product, self._values.own), known | nexts)
                results.insert(0, later(product.sent))
            extras = {f"r{place}": each for place, each in enumerate(results[1:])}
            return results[0], *nexts.values(), *map(symbol_of, states[len(nexts) :]), extras

        names = [f"s{place}" for place in range(len(states))]
        record = [f"r{place}" for place in range(len(outputs) - 1)]
        try:
            traced = trace(step, count, names, len(self._params), lambda x: {"params": x}, record)
        except TraceError as error:
            raise Unliftable(f"no kernel can do its arithmetic: {error.__cause__}") from error
        return traced.program

    def _outputs(self, states: Sequence[Term], dtype: torch.dtype) -> tuple[list[Any], Program]:
        """The first gets the dtype of the first input, and spikes there can be kept as bits."""
        series: list[Any] = [*self._series]
        if product := self._product:
            spikes: Any = self._values.following.get(product.sent)
            if spikes in series and (dtype == self._real or self._may_be_first(spikes, dtype)):
                series.insert(0, series.pop(series.index(spikes)))
                return series, self._trace(series, states)
            return [None, *series], self._trace([None, *series], states)
        series = series or [states[0]]
        step = (program := self._trace(series, states)).step
        roots = [step.output, *step.traces]
        binary = [root in binary_nodes(step.graph) for root in roots]
        exact = [at for at, x in enumerate(series) if binary[at] or self._may_be_first(x, dtype)]
        place = min(exact, key=lambda at: not binary[at], default=None)
        if place == 0 or not self._series:
            return series, program
        others = [at for at in range(len(series)) if at != place]
        traces = tuple(roots[at] for at in others)
        changed = dataclasses.replace(step, output=roots[place or 0], traces=traces)
        first = None if place is None else series[place]
        return [first, *(series[at] for at in others)], Program.load(text.dump(changed))

    def _may_be_first(self, term: Term, dtype: torch.dtype) -> bool:
        return dtype in (self._real, term.value.dtype) or self._values.is_rounded(term)

    def emit(self) -> tuple[dict[Term, Getter], dict[Term, Getter]]:
        """Returns a getter for each series and each last value, which may have another dtype."""
        values, emit = self._values, self._values.emit
        places = {values.following[carry]: at for at, carry in enumerate(self._carries)}
        extras = [term for term in self._lasts if term not in places]
        states = [*self._carries, *extras]
        places |= {term: len(self._carries) + at for at, term in enumerate(extras)}
        inputs = self._input_nodes()
        outputs, program = self._outputs(states, value_of(inputs[0]).dtype)
        constants = [
            *(self._constant(self._tracked(x, values.start(x))) for x in self._carries),
            *[0.0] * len(extras),
        ]
        feedback = None
        if product := self._product:
            first = values.start(product.sent)  # The op takes no number for it but 0.
            is_zero = not isinstance(first, Node) and first == 0
            constants.append(0.0 if is_zero else self._constant(emit.fitted(first, self._like)))
            weight = values.once(product.weight)
            weight = emit(Tensor.t, weight) if product.is_transposed else weight
            feedback = self._inputs.index(self._fed), weight
        constants += [self._constant(self._parameter(each)) for each in self._params]
        chosen = {term.op.backend for term in self._part.terms if isinstance(term.op, NeuronStep)}
        backend = preference_in_code(next(iter(chosen - {None}), None))
        x = value_of(inputs[0])
        if not first_accepting(
            Preference.resolve(backend), Request(x.device, x.dtype, program.operations)
        ):
            raise Unliftable("no backend accepts its kernel. Run `snncore info`")
        emit.origin = self.origin
        getters = emit.scan(program, inputs, constants, backend, feedback)
        series = dict(zip(outputs, getters, strict=False))
        lasts = {term: getters[len(outputs) + places[term]] for term in self._lasts}
        return {term: series[term] for term in self._series}, lasts

    @functools.cached_property
    def origin(self) -> Node:
        """The node that tells users best where the neuron is."""
        nexts = [self._values.following[carry] for carry in self._carries]
        return next(filter(self._is_inside, nexts), self._part.terms[-1]).origin

    def _input_nodes(self) -> list[Node]:
        values, emit, like = self._values, self._values.emit, self._like
        found: list[Node] = []
        for term in self._inputs:
            if term is None:
                zero = emit.full((), 0, like, self._real)
                found.append(emit.expand(zero, (values.count, *like.shape)))
                continue
            node, shape = self._tracked(term, values.series(term, is_exact=False)), term.value.shape
            dtype = value_of(node).dtype
            is_narrow = dtype.is_floating_point and dtype.itemsize == 2 and not self._is_double
            if not (is_narrow and (not found or dtype == value_of(found[0]).dtype)):
                node = emit.cast(node, self._real)
            if value_of(node).device != like.device:
                node = emit(Tensor.to, node, like.device)
            found.append(
                emit.reshape(node, (values.count, *[1] * (like.dim() - len(shape)), *shape))
            )
        return found

    @functools.cached_property
    def _reached(self) -> set[Term]:
        """The terms that a gradient of a result can come back to."""

        def sources(term: Term) -> list[Term]:
            given = self._operands(term) if self._is_inside(term) and term.needs_grad else ()
            return [each for each in given if isinstance(each, Term)]

        results = self._values.reached.intersection([*self._series, *self._lasts])
        return {*terms.cone(results, sources)}

    def _tracked(self, term: Term, node: Any) -> Any:
        """A kernel would give it a gradient of 0 where it has none, and weight decay can tell."""
        is_cut = getattr(value_of(node), "requires_grad", False) and term not in self._reached
        return self._values.emit(Tensor.detach, node) if is_cut else node

    def _parameter(self, operand: Any) -> Any:
        emit = self._values.emit
        node = self._values.once(operand) if isinstance(operand, Term) else operand
        if nodes.is_tensor(node):
            return self._tracked(operand, node)
        # A replay can change a number that only arithmetic reads.
        return emit(operator.mul, emit.full((), 1, self._like, self._real), node)

    def _constant(self, operand: Any) -> Any:
        if not isinstance(operand, Node):
            return operand
        emit, fake = self._values.emit, value_of(operand)
        if fake.device != self._like.device:
            operand = emit(Tensor.to, operand, self._like.device)
        return operand if fake.is_floating_point() else emit.cast(operand, self._real)


def _key(operand: Any) -> Any:
    return terms.literal_key(operand) if nodes.is_symbolic(operand) else operand


def _is_normalized(term: Term) -> bool:
    sources = [term, *term.inputs[:2]]
    return any(each.op is torch.nn.functional.batch_norm for each in sources)

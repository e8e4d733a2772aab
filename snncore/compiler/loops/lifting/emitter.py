"""Adds a loop's terms and kernels to a graph."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from snncore import _torch
from snncore.compiler import emitter, nodes
from snncore.compiler.loops.lifting.calls import Custom, NeuronStep
from snncore.compiler.loops.lifting.terms import FILL, Term
from snncore.compiler.loops.record import Unliftable
from snncore.compiler.nodes import value_of
from snncore.program.program import Program
from snncore.program.variables import SEEDS


class Emitter(emitter.Emitter):
    scalars_on: torch.device | None = None  # If set, CPU scalars are made there instead.

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Node:
        try:
            return super().__call__(function, *args, **kwargs)
        except RuntimeError as error:
            name, place = function.__name__, self.origin and nodes.place_of(self.origin)
            raise Unliftable(f"{name} at {place} cannot take all steps at once: {error}") from error

    def full(self, shape: Sequence[Any], number: Any, like: Tensor, dtype: Any = None) -> Node:
        device = self.scalars_on or like.device
        return self(torch.full, tuple(shape), number, dtype=dtype or like.dtype, device=device)

    def fitted(self, operand: Any, like: Tensor) -> Node:
        """A number or a node, as a tensor of that shape and dtype."""
        if not isinstance(operand, Node):
            return self.full(like.shape, operand, like)
        return self.expand(self.cast(operand, like.dtype), like.shape)

    def once(self, term: Term, node_of: Callable[[Term], Node]) -> Node:
        """Computes the term for one step, as the plain model does."""
        args, kwargs = term.with_inputs(node_of)
        self.origin, op = term.origin, term.op
        if op is FILL:
            return self.full(term.value.shape, term.args[0], term.value)
        if isinstance(op, Custom):
            passes = [self.attribute(each.target) for each in op.call.args[:2]]  # type: ignore[union-attr, arg-type]
            needs_grad = any(getattr(value_of(x), "requires_grad", False) for x in args)
            is_tracked = needs_grad and torch.is_grad_enabled()
            fakes = _torch.tree_map_only(
                Tensor,
                lambda x: torch.empty_like(x).requires_grad_(is_tracked and x.requires_grad),
                value_of(op.call),
            )
            results = self.add(op.call.target, (*passes, *args), op.call.kwargs, fakes)
            return self(operator.getitem, results, op.place)
        if isinstance(op, NeuronStep):
            count = op.program.step.input_count
            inputs = [self(Tensor.unsqueeze, each, 0) for each in args[:count]]
            node = self.scan(op.program, inputs, args[count:], op.backend)[op.place]()
            return self.reshape(node, term.value.shape)
        if not term.is_tensor and not isinstance(term.value, tuple | list):
            return self.add(op, args, kwargs, term.value)  # A number, which has its symbol already.
        node = self(op, *args, **kwargs)
        return self.cast(node, term.value.dtype) if term.is_tensor else node

    def scan(
        self,
        program: Program,
        inputs: Sequence[Node],
        constants: Sequence[Any],
        backend: str | None = None,
        feedback: tuple[int, Node] | None = None,
    ) -> list[Callable[[], Node]]:
        """Calls a neuron's op. Returns a getter for its output, each trace and each last state.

        `constants` has the first states and the parameters. `feedback` has the input that the
        output comes back to, and the weight. The last state is then the output ahead of the start.
        """
        if program.step.needs_seed:
            device = value_of(inputs[0]).device
            seed = self(torch.rand, len(SEEDS), dtype=torch.float32, device=device)
            halves = [self(torch.select, seed, 0, at) for at in range(len(SEEDS))]
            program, constants = program.with_seed(), [*constants, *halves]
        states = len(program.step.states) + bool(feedback)
        tensors = [*inputs, *(each for each in constants if isinstance(each, Node))]
        numbers = [float(each) for each in constants if not isinstance(each, Node)]
        kinds = "".join("t" if isinstance(each, Node) else "n" for each in constants)
        given = [*tensors, *(feedback or ())[1:]]
        training = torch.is_grad_enabled() and any(value_of(x).requires_grad for x in given)
        ops, count = torch.ops.snncore, 1 + len(program.step.traces)
        if feedback:
            settings = (program.text, kinds, numbers, [feedback[0]], backend, False, True, training)
            call = self(ops.recurrent_forward.default, tensors, feedback[1], None, *settings)
            first_state = len(value_of(call)) - states
        else:
            settings = (kinds, numbers, backend, True, training, None)  # type: ignore[assignment]
            call = self(ops.scan_forward.default, program.text, tensors, *settings)
            first_state = count
        places = [*range(count), *range(first_state, first_state + states)]
        return [
            functools.cache(functools.partial(self, operator.getitem, call, at)) for at in places
        ]

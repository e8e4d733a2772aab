"""Reads the nodes of each step as terms."""

import collections
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from snncore import _torch
from snncore.compiler import functions, nodes
from snncore.compiler.idioms.histories import new_leaf
from snncore.compiler.loops.lifting import elementwise, kinds, tensors
from snncore.compiler.loops.lifting.calls import Body, Custom, NeuronStep, OnCopy
from snncore.compiler.loops.lifting.gradients import is_linear
from snncore.compiler.loops.lifting.indexing import only_adds_axes, split_index
from snncore.compiler.loops.lifting.tensors import Tensors, storage_of
from snncore.compiler.loops.lifting.terms import DETACHING, FILL, GIVEN, PUT, Term, is_number
from snncore.compiler.loops.record import ROW, Loop, Unliftable, stacked
from snncore.compiler.nodes import first, function_of, value_of
from snncore.monitoring import probe
from snncore.ops.batch_norm import BatchNormCall
from snncore.program.program import Program

_LITERALS = (torch.SymInt, torch.SymBool, torch.Size, torch.dtype, torch.device, int, str)
# They read only the shape, dtype and device of their first argument.
_DRAWING_LIKE = functions.named("rand_like", "randn_like", "randint_like")
_JOINING = functions.named("stack", "cat")
_EXPANDING = functions.named("expand", "expand_as", "broadcast_to")


class Reader:
    """`loop` is None for a pass of an autograd.Function."""

    def __init__(self, module: GraphModule, before: Iterable[Node], loop: Loop | None) -> None:
        self.tensors, self.steps = Tensors(before), list[list[Term]]()
        self.counted = collections.Counter[Node]()  # What the current step adds to each counter.
        self.written_rows: dict[int, dict[tuple[int, int], Term]] = {}  # By the tensor's fake.
        self._module, self._loop = module, loop
        self._others: dict[Node, Any] = {}  # The nodes that are no tensors.
        self._rows_read: dict[int, list[tuple[tuple[int, int], Tensor]]] = {}
        self._grad_mode = self._ambient = bool(loop and loop.grad_mode)
        self._autocasts = 0

    def read(self, step: Sequence[Node]) -> None:
        self.steps.append([])
        self.counted.clear()
        for node in step:
            self._node = node
            self._read(node)
        if self._autocasts or self._grad_mode != self._ambient:
            raise Unliftable("autocast or the grad mode changes between steps. Split the loop")

    def has_met(self, node: Node) -> bool:
        """Whether the loop has made, read or changed that tensor."""
        return self.tensors.has_met(node) or id(value_of(node)) in self.written_rows

    def operand(self, node: Node) -> Any:
        """The term or the literal that the node stands for now."""
        value = value_of(node)
        if isinstance(value, Tensor):
            if id(value) in self.written_rows:
                raise Unliftable(
                    f"it reads {node.name} while it fills that row by row. Keep the last row in "
                    "a variable"
                )
            return self.tensors.term_of(node)
        if isinstance(value, _LITERALS):
            return tuple(value) if isinstance(value, torch.Size) else value
        needs_grad = any(getattr(x, "requires_grad", False) for x in _torch.tree_leaves(value))
        return self._others.setdefault(
            node, Term(GIVEN, (), {}, value, node, needs_grad=needs_grad)
        )

    def _add(self, op: Any, *args: Any, value: Any = None, **kwargs: Any) -> Term:
        value = value_of(self._node) if value is None else value
        term = Term(op, args, kwargs, value, self._node, len(self.steps) - 1)
        term.draws = kinds.draws(op, args, kwargs)
        if term.is_differentiable and op not in DETACHING:
            term.needs_grad = any(each.needs_grad for each in term.inputs)
        self.steps[-1].append(term)
        return term

    def _fill(self, number: Any, like: Tensor) -> Term:
        return self._add(FILL, tensors.rounded(number, like.dtype), value=like)

    def _refusal(self, node: Node) -> Unliftable:
        name = getattr(function_of(node), "__name__", node.target)
        if node.target is stacked:
            return Unliftable("it reads a list of another loop's results. Stack that ahead of it")
        return Unliftable(
            f"it calls {name} at {nodes.place_of(node)}, which must run at each step. Move that "
            "out of the loop"
        )

    def _read(self, node: Node) -> None:
        function, value = function_of(node), value_of(node)
        name = getattr(function, "__name__", "")
        if isinstance(value, _LITERALS) and function is not Tensor.item:
            return
        if name == "_set_grad_enabled":
            self._grad_mode = bool(first(node)) and self._loop is not None
            if self._grad_mode > self._ambient:
                raise self._refusal(node)
        elif name in ("_enter_autocast", "_exit_autocast"):
            self._autocasts += 1 if name == "_enter_autocast" else -1
        elif function is probe.OP:
            self._add(function, *self._operands(node)[0], value=()).has_effect = True
        elif name == "autograd_function_apply":
            self._others[node] = self._custom(node)
        elif function is torch.ops.snncore.scan_forward.default:
            self._others[node] = self._neuron(node)
        elif function is operator.getitem and isinstance(self._others.get(first(node)), list):
            results, place = self._others[first(node)], node.args[1]
            if isinstance(place, int) and place < len(results) and results[place]:
                self.tensors.bind(value, results[place])
        elif function is new_leaf:  # Nobody can ask for its gradient.
            self.tensors.bind(value, self._add(Tensor.detach, self.operand(first(node))))
        elif not kinds.is_plain_call(node):
            raise self._refusal(node)
        elif (changing := kinds.out_of_place(node)) is not None:
            self._change(node, changing)
        elif isinstance(value, Tensor):
            if not any(value is value_of(each) for each in node.all_input_nodes):
                self.tensors.bind(value, self._checked(self._computed(node)))
            elif not kinds.changes_nothing(node):
                raise self._refusal(node)
        elif isinstance(value, tuple | list | torch.SymFloat | float):
            args, kwargs = self._operands(node)
            self._others[node] = self._checked(self._add(function, *args, **kwargs))
        else:
            raise self._refusal(node)

    def _operands(self, node: Node, start: int = 0) -> tuple[Any, Any]:
        return torch.fx.map_arg((node.args[start:], node.kwargs), self.operand)

    def _checked(self, term: Term) -> Term:
        """Applies the modes that are on."""
        if self._autocasts and term.inputs and not elementwise.is_elementwise(term):
            raise Unliftable("it turns autocast on or off around a layer. Do that around the loop")
        if term.needs_grad and not self._grad_mode and self._ambient:
            if not term.is_tensor:
                raise self._refusal(self._node)
            return self._add(Tensor.detach, term, value=term.value)
        return term

    def _computed(self, node: Node) -> Term:
        function, value = function_of(node), value_of(node)
        if (number := tensors.filling(node)) is not None:
            return self._fill(number, value)
        if function is torch.as_tensor and nodes.is_tensor(first(node)):
            return self._cast(self.operand(first(node)), value)
        if function in _DRAWING_LIKE and node.args:
            args, kwargs = self._operands(node, 1)
            return self._add(function, self._fill(0, value_of(first(node))), *args, **kwargs)
        if function is operator.getitem and nodes.is_tensor(first(node)):
            return self._indexed(node)
        if function in tensors.CASTS and nodes.is_tensor(first(node)):
            return self._cast(self.operand(first(node)), value)
        if nodes.is_rearranging(node) and not nodes.is_permuting(node):
            return self._reshaped(self.operand(first(node)), value)
        if function in _JOINING and len(node.all_input_nodes) == len(first(node) or ()) == 1:
            return self._reshaped(self.operand(first(node)[0]), value)
        if function in _EXPANDING:
            return self._add(Tensor.expand, self.operand(first(node)), tuple(value.shape))
        args, kwargs = self._operands(node)
        if kinds.is_data(node):
            return self._add(Tensor.detach, args[0])
        if function is functional.batch_norm:
            call = BatchNormCall(*args, **kwargs)
            term = self._add(function, *call)
            term.has_effect = bool(call.training) and call.running_mean is not None
            return term
        return self._add(function, *args, **kwargs)

    def _cast(self, term: Term, like: Tensor) -> Term:
        if term.op is FILL and tensors.rounded(term.args[0], like.dtype) is not None:
            return self._fill(term.args[0], like)
        if term.value.device != like.device:
            return self._add(Tensor.to, term, like.device, like.dtype, value=like)
        return self._add(Tensor.to, term, like.dtype, value=like)

    def _reshaped(self, term: Term, like: Tensor) -> Term:
        """A view that undoes another would hide that a cycle is elementwise."""
        source = term.args[0] if term.op is Tensor.reshape else term
        if nodes.are_all_equal(source.value.shape, like.shape):
            return self._add(torch.ops.aten.alias, source, value=like)
        return self._add(Tensor.reshape, source, tuple(like.shape), value=like)

    def _fitted(self, operand: Any, like: Tensor) -> Term:
        """What a tensor holds after the operand has been copied into it."""
        if tensors.rounded(operand, like.dtype) is not None:
            return self._fill(operand, like)
        if (
            not (isinstance(operand, Term) and operand.is_tensor)
            or operand.value.dim() > like.dim()
        ):
            raise self._refusal(self._node)
        fake = operand.value.new_empty(operand.value.shape, dtype=like.dtype, device=like.device)
        return self._add(Tensor.expand, self._cast(operand, fake), tuple(like.shape), value=like)

    def _row(self, node: Node) -> tuple[tuple[int, int], Any, bool] | None:
        """For a subscript: an axis and its index, the rest, and whether the counter gave that."""
        place = node.meta.get(ROW, {}).get(self._loop)
        index = torch.fx.map_arg(node.args[1], self.operand)
        found = split_index(index, value_of(first(node)).dim(), place)
        if found is None and place is not None:
            raise Unliftable("it indexes with the step and a tensor at once. Write x[t][index]")
        return found and (*found, place is not None)

    def _indexed(self, node: Node) -> Term:
        base, value = first(node), value_of(node)
        if not (found := self._row(node)):
            term, index = self._operands(node)[0]
            if only_adds_axes(index):
                return self._reshaped(term, value)
            return self._add(operator.getitem, term, index)
        (axis, at), rest, is_row = found
        fake = value_of(base)
        like = value if rest is None else fake.select(axis, at)
        if not is_row and at < 0:
            at += int(fake.shape[axis])
        self._rows_read.setdefault(id(fake), []).append(((axis, at), value))
        if id(fake) in self.written_rows:
            row = self._written_row(base, (axis, at), like)
        elif (term := self.operand(base)).op is FILL and not is_row:
            row = self._fill(term.args[0], like)
        elif not is_row and nodes.are_equal(fake.shape[axis], 1):
            row = self._reshaped(term, like)
        else:
            row = self._add(torch.select, term, axis, at, value=like)
            row.is_row = is_row
        return row if rest is None else self._add(operator.getitem, row, rest)

    def _written_row(self, base: Node, place: tuple[int, int], like: Tensor) -> Term:
        rows = self.written_rows[id(value_of(base))]
        if (
            (self._loop and self._loop.has_skipped)
            or place[1] < 0
            or next(iter(rows))[0] != place[0]
        ):
            raise Unliftable(
                f"it reads {base.name} while it fills that row by row, so each step is traced. "
                "Keep the last row in a variable"
            )
        if place in rows:
            return self._add(torch.ops.aten.alias, rows[place], value=like)
        if (term := self.tensors.given(base)).op is FILL:
            return self._fill(term.args[0], like)
        return self._add(torch.select, term, *place, value=like)

    def _put(self, node: Node, source: Node) -> bool:
        """`out[t] = y`, for a tensor from outside. Returns false for any other assignment."""
        found, fake = self._row(node), value_of(source)
        if not found or found[1] is not None or found[0][1] < 0 or id(fake) in self.tensors.changed:
            return False
        (place, _, is_row), rows = found, self.written_rows.get(id(fake), {})
        if place in rows or any(axis != place[0] for axis, _ in rows):
            raise Unliftable(f"it writes a row of {source.name} twice. Write each row once")
        row = self._checked(self._fitted(self._operands(node, 2)[0][0], fake.select(*place)))
        put = self._add(PUT, self.tensors.given(source), *place, row, value=())
        put.has_effect, put.is_row = True, is_row
        self.written_rows[id(fake)] = rows | {place: row}
        reads = self._rows_read.get(id(fake), [])
        self.tensors.outdate(
            fake, [fake, *(x for (a, at), x in reads if a == place[0] and at != place[1])]
        )
        return True

    def _change(self, node: Node, function: Any) -> None:
        """`function` is the out-of-place form."""
        target = first(node)
        if not nodes.is_tensor(target):
            raise self._refusal(node)
        fake = value_of(target)
        if kinds.is_counting(node) and self._loop:
            self.counted[target] += value_of(node.args[1])
            return
        if fake.requires_grad and self._ambient and not self._grad_mode:
            raise Unliftable(f"it changes {target.name} in place under no_grad. Use detach()")
        source = self.tensors.source_of(target)
        if function is operator.setitem and source and self._put(node, source):
            return
        if self._loop in node.meta.get(ROW, {}):
            raise Unliftable(
                "it assigns to a part of a row, or to a tensor that the loop has made. Append to "
                "a list, and stack that"
            )
        old, (args, kwargs) = self.operand(target), self._operands(node, 1)
        kwargs = {key: each for key, each in kwargs.items() if key != "inplace"}
        if function in (Tensor.copy_, Tensor.fill_, Tensor.zero_):
            new = self._fitted(args[0] if args else 0, fake)
        elif function is operator.setitem and _is_mask(args[0], fake) and _is_scalar(args[1]):
            new = self._add(Tensor.masked_fill, old, *args, value=fake)
        elif function in (operator.setitem, function_of(node)) and "inplace" not in node.kwargs:
            new = self._add(OnCopy(function), old, *args, value=fake, **kwargs)
        else:
            new = self._add(function, old, *args, value=fake, **kwargs)
        self.tensors.change(target, self._checked(new))

    def _custom(self, node: Node) -> list[Term | None]:
        """A term for each result of an autograd.Function that is read."""
        passes: Any = node.args[:2]
        forward, backward = (_body(self._module.get_submodule(each.target)) for each in passes)
        used = {user.args[1] for user in node.users if user.users}
        draws, terms = any(x.draws for x in (*forward.terms, *backward.terms)), list[Term | None]()
        if node.kwargs.get("dirty_idx") or (draws and len(used) > 1):
            raise self._refusal(node)
        for place, value in enumerate(value_of(node)):
            if place not in used:
                terms.append(None)
                continue
            custom = Custom((forward.key, backward.key), place, forward, backward, node)
            term = self._add(custom, *self._operands(node, 2)[0], value=value)
            term.draws = draws
            if not (elementwise.is_elementwise(term) or is_linear(custom, len(value_of(node)))):
                raise Unliftable(
                    f"the backward of the autograd.Function at {nodes.place_of(node)} may do more "
                    "than scale its gradient. Call that Function outside the loop"
                )
            if place in node.kwargs["non_differentiable_idx"]:  # type: ignore[operator]
                term = self._add(Tensor.detach, term, value=value)
            terms.append(self._checked(term))
        return terms

    def _neuron(self, node: Node) -> list[Term]:
        """A call of one of our own neurons, on one step."""
        given = _torch.op_arguments(node.target, *self._operands(node))
        program, operands = Program.load(given["text"]), given["tensors"]
        step, results = program.step, value_of(node)
        if not nodes.are_equal(results[0].shape[0], 1):
            raise Unliftable("a neuron in it takes a whole sequence. It needs no change")
        if given["lengths"] is not None or any(step.formats):
            raise Unliftable("a neuron in it has lengths or a Precision. Give it the sequence")
        inputs = [self._reshaped(x, x.value[0]) for x in operands[: step.input_count]]
        sources = {"t": iter(operands[step.input_count :]), "n": iter(given["numbers"])}
        operands = [*inputs, *(next(sources[kind]) for kind in given["kinds"])]
        count, terms = 1 + len(step.traces), []
        for place in range(count + len(step.states) * given["final_state"]):
            call, like = NeuronStep(program, given["backend"], place), results[place]
            term = self._add(call, *operands, value=like[0] if place < count else like)
            terms.append(self._reshaped(self._checked(term), like))
        return terms


def _body(module: Any) -> Body:
    graph = module.graph
    given, reader = graph.find_nodes(op="placeholder"), Reader(module, [], None)
    parameters = [reader.operand(node) for node in given]
    reader.read([node for node in graph.nodes if node.op not in ("placeholder", "output")])
    if any(term.has_effect for term in reader.steps[0]):
        raise Unliftable("an autograd.Function in it changes a buffer. Move that out of it")
    results = _torch.tree_leaves(torch.fx.map_arg(first(graph.output_node()), reader.operand))
    return Body(parameters, results)


def _is_mask(index: Any, fake: Tensor) -> bool:
    is_boolean = isinstance(index, Term) and getattr(index.value, "dtype", None) == torch.bool
    return is_boolean and nodes.are_all_equal(index.value.shape, fake.shape)


def _is_scalar(value: Any) -> bool:
    return is_number(value) or (
        isinstance(value, Term) and value.is_tensor and not value.value.dim()
    )


def check_statistics(steps: Sequence[Sequence[Term]]) -> None:
    """All steps of one BatchNorm update its running statistics together."""
    norms = [term for step in steps for term in step if term.op is functional.batch_norm]
    updated = {storage_of(x.value) for term in norms if term.has_effect for x in term.args[1:3]}
    for step in steps if updated else ():
        uses = collections.Counter(
            (storage_of(each.value), term.has_effect)
            for term in step
            for each in term.inputs
            if each.is_tensor and storage_of(each.value) in updated
        )
        if any(count > 1 or not is_update for (_, is_update), count in uses.items()):
            raise Unliftable(
                "a step calls one BatchNorm twice, or reads its running statistics. Give each "
                "call its own BatchNorm"
            )

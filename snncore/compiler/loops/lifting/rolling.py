"""Finds the one step that stands for many, and takes in as many earlier steps as it can."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snncore.compiler import nodes
from snncore.compiler.loops.lifting import terms
from snncore.compiler.loops.lifting.calls import Custom
from snncore.compiler.loops.lifting.elementwise import COPYING
from snncore.compiler.loops.lifting.numbering import Number, Numbering
from snncore.compiler.loops.lifting.terms import BEFORE, CARRY, EACH, FILL, PUT, ROWS, Term
from snncore.compiler.loops.record import Unliftable

DIFFERENT = "its steps compute different things. Let only tensors' values differ between steps"
_TRANSPARENT = (*COPYING, *terms.DETACHING, Tensor.to)


@dataclasses.dataclass(eq=False)
class Run:
    """Steps that are alike. Its own terms are those that differ from step to step."""

    index: int  # Of the traced step that it was made from.
    traced: Sequence[Term]  # The terms of that step.
    count: Any
    own: dict[Term, Term] = dataclasses.field(default_factory=dict)  # For each of that step's.
    following: dict[Term, Term] = dataclasses.field(default_factory=dict)  # For each carry.
    initial: dict[Term, Any] = dataclasses.field(default_factory=dict)  # A term or a number.
    each: dict[Term, list[Term]] = dataclasses.field(default_factory=dict)
    # The numbers of its terms at each step that it has taken in, in the order of time.
    earlier: list[dict[Term, Number]] = dataclasses.field(default_factory=list)
    taken_effects: set[Term] = dataclasses.field(default_factory=set)

    @property
    def terms(self) -> list[Term]:
        return terms.in_order({*self.own.values(), *self.initial, *self.each})

    @property
    def start(self) -> int:
        """The index of its first step among the traced ones."""
        return self.index - len(self.earlier)

    def holds(self, term: Term) -> bool:
        """Whether only the run can compute that term of a traced step."""
        return term in self.taken_effects or (term in self.own and self.own[term].op is not EACH)

    def first_row(self, term: Term) -> int:
        """For `ROWS` and `PUT`, the index at the first step."""
        return int(term.args[2]) - len(self.earlier)

    def carry(self, before: Term) -> Term:
        self.initial[carry := _leaf(before, CARRY)] = before
        return carry

    def adopt(self, term: Term, args: Any, kwargs: Any, *, is_row: bool) -> None:
        """Makes a term of the traced step its own, if that differs from step to step."""
        new = term.changed(ROWS if is_row and term.op is not PUT else term.op, *args, **kwargs)
        if term.op is PUT and not is_row:
            raise Unliftable("each step writes the same row of a tensor. Use a variable")
        if is_row and (args[0] is not term.args[0] or args[2] < 0):
            raise Unliftable(
                "it indexes from the end with the step's number, or indexes a tensor that "
                "changes. Index one that was made ahead of the loop, from the start"
            )
        if is_row or term.draws or term.has_effect or new.inputs != term.inputs:
            self.own[term] = new


def _leaf(like: Term, op: Any) -> Term:
    return Term(op, (), {}, like.value, like.origin, needs_grad=like.needs_grad)


def repeated(step: Sequence[Term], index: int, count: Any, carried: Mapping[Term, Term]) -> Run:
    """For a step that Dynamo has skipped from. `carried` maps what it reads to what it leaves."""
    run, read = Run(index, step, count), {each for term in step for each in term.inputs}
    carries = {before: run.carry(before) for before in carried if before in read}
    for term in step:
        given = term.with_inputs(lambda each: carries.get(each) or run.own.get(each, each))
        run.adopt(term, *given, is_row=term.is_row)
    for before, carry in carries.items():
        run.following[carry] = run.own.get(carried[before], carried[before])
    return run


def compared(previous: Sequence[Term], step: Sequence[Term], index: int) -> Run:
    """For an unrolled loop. The last step shows by the one before it what changes."""
    if [term.form for term in previous] != [term.form for term in step]:
        raise Unliftable(DIFFERENT)
    run, later = Run(index, step, 1), dict(zip(previous, step, strict=True))
    leaves: dict[Any, Term] = {}

    def varying(term: Term) -> Term:
        run.each[leaf := _leaf(term, EACH)] = [term]
        return leaf

    def operand(old: Any, new: Any) -> Any:
        if not isinstance(new, Term) or old is new:
            return new
        if new.step == index:
            return run.own.get(new, new)
        if new not in later and not (new.step == BEFORE and new.is_tensor):
            raise Unliftable(
                "a step reads a value from several steps ago. Pass it on in a variable"
            )
        if (key := new if new in later else (old, new)) not in leaves:
            leaves[key] = run.carry(new) if new in later else varying(new)
        return leaves[key]

    for old, new in zip(previous, step, strict=True):
        pairs = [*zip(old.arguments, new.arguments, strict=True)]
        operands = iter([operand(*pair) for pair in pairs])
        args, kwargs = new.mapped(lambda _, rest=operands: next(rest))  # type: ignore[misc]
        literals = [pair for pair in pairs if not isinstance(pair[1], Term)]
        is_same = all(terms.literal_key(a) == terms.literal_key(b) for a, b in literals)
        is_row = new.op in (torch.select, PUT) and args[0] is new.args[0]
        is_row = is_row and old.args[1:3] == (new.args[1], new.args[2] - 1)
        if is_same or is_row:
            run.adopt(new, args, kwargs, is_row=is_row)
        elif new.inputs and new.is_tensor and all(each.step == BEFORE for each in new.inputs):
            run.own[new] = varying(new)
        else:
            raise Unliftable(
                f"a Python number at {nodes.place_of(new.origin)} changes from step to step. Keep "
                "it in a tensor"
            )
    for carry, before in run.initial.items():
        run.following[carry] = run.own.get(later[before], later[before])
    return run


def merge_equal(run: Run, numbering: Numbering) -> None:
    """Computes once what a step computes twice, as snnTorch does with a recurrent product."""
    kept, moved = dict[Hashable, Term](), dict[Term, Term]()

    def key_of(argument: Any) -> Hashable:
        if not isinstance(argument, Term):
            return terms.literal_key(argument)
        if argument in moved or not argument.is_tensor:
            return moved.get(argument, argument)
        return numbering.of(argument), str(argument.value.shape), argument.value.dtype

    def canonical(term: Term) -> Term:
        return moved.get(term) or kept.setdefault(key_of(term), term)

    for term in run.terms:
        moved[term] = term
        if term.op not in (CARRY, EACH):
            args, kwargs = term.with_inputs(canonical)
            moved[term] = new = term.changed(term.op, *args, **kwargs)
            if term.is_tensor and not (term.draws or term.has_effect):
                key = term.form, term.value.dtype, *map(key_of, term.arguments)
                moved[term] = kept.setdefault(key, new)
    run.own = {old: moved[term] for old, term in run.own.items()}
    run.following = {carry: moved.get(term, term) for carry, term in run.following.items()}


def track_gradients(run: Run) -> None:
    """A first state may need a gradient where the traced step's did not."""
    own = run.terms
    while pending := [term for term in own if not term.needs_grad and _gets_a_gradient(run, term)]:
        for term in pending:
            term.needs_grad = True


def _gets_a_gradient(run: Run, term: Term) -> bool:
    starts = (run.initial.get(term), run.following.get(term), *run.each.get(term, ()))
    is_reached = any(getattr(each, "needs_grad", False) for each in (*starts, *term.inputs))
    return is_reached and term.is_differentiable and term.op not in terms.DETACHING


def take_in(run: Run, step: Sequence[Term], numbering: Numbering) -> bool:
    """Makes the run start one step earlier, if that computes exactly what `step` does."""
    proposed = _proposals(run, step)
    if not all(leaf in proposed and _is_item(proposed[leaf], leaf) for leaf in run.each):
        return False
    if any(term.op in (ROWS, PUT) and run.first_row(term) < 1 for term in run.terms):
        return False
    guess = {x: proposed[x] if _can_start(proposed.get(x), x) else 0.0 for x in run.initial}
    items = {leaf: proposed[leaf] for leaf in run.each}
    return any(
        _try(run, step, numbering, initial, items)
        for initial in (guess, dict.fromkeys(run.initial, 0.0))
    )


def _try(
    run: Run,
    step: Sequence[Term],
    numbering: Numbering,
    initial: dict[Term, Any],
    items: dict[Term, Term],
) -> bool:
    back, own = len(run.earlier) + 1, run.terms
    index = run.index - back
    leaves = {leaf: numbering.of(each) for leaf, each in (initial | items).items()}
    found = numbering.evaluate(own, leaves, index, back)

    def number_of(term: Term) -> Number:
        return found[term] if term in found else numbering.of(term)

    if any(number_of(run.following[x]) != numbering.of(run.initial[x]) for x in run.initial):
        return False
    # Anything else that it would compute there might be infinite, and spoil the gradients.
    outside = [each for term in own for each in term.inputs if each not in found]
    known = {*map(numbering.of, [*step, *outside]), *leaves.values()}
    if not all(number in known or number.constant is not None for number in found.values()):
        return False
    effects = collections.Counter(found[term] for term in own if term.has_effect)
    if effects != collections.Counter(numbering.of(term) for term in step if term.has_effect):
        return False
    drawn = {found[term] for term in own if term.draws}
    taken = {term for term in step if term.has_effect or numbering.of(term) in drawn}
    # What the run starts from is computed ahead of it, and so can need none of those.
    starts = [x for x in (*initial.values(), *items.values(), *outside) if isinstance(x, Term)]
    needed = terms.cone(starts, lambda term: term.inputs if term.step >= index else ())
    if not (taken | run.taken_effects).isdisjoint(needed):
        return False
    run.initial, run.count = initial, run.count + 1
    run.earlier.insert(0, found)
    run.taken_effects |= taken
    for leaf, item in items.items():
        run.each[leaf].insert(0, item)
    return True


def _is_item(item: Any, leaf: Term) -> bool:
    return isinstance(item, Term) and item.is_tensor and nodes.are_alike(item.value, leaf.value)


def _can_start(value: Any, carry: Term) -> bool:
    if not isinstance(value, Term):
        return terms.is_number(value)
    if not value.is_tensor or value.value.dim() > carry.value.dim():
        return False
    given, fake = value.value, carry.value
    sizes = zip(reversed(given.shape), reversed(fake.shape), strict=False)
    fits = all(nodes.are_equal(a, b) or nodes.are_equal(a, 1) for a, b in sizes)
    is_precise = given.dtype == fake.dtype or fake.dtype != torch.float64 or value.op is FILL
    is_real = given.is_floating_point() == fake.is_floating_point() or value.op is FILL
    return fits and is_precise and is_real and (given.device == fake.device or not given.dim())


def _proposals(run: Run, step: Sequence[Term]) -> dict[Term, Any]:
    """Guesses the value of each leaf at that step, by laying the run's terms over the step's."""
    own, found, seen = {*run.terms}, dict[Term, Any](), set[tuple[Term, int]]()
    pending = [(run.following[carry], run.initial[carry]) for carry in run.initial]
    pending += zip(*([x for x in each if x.has_effect] for each in (run.terms, step)), strict=False)
    pending += [(run.own[new], old) for new, old in _aligned(run, step) if new in run.own]
    pending.reverse()
    while pending:
        ours, theirs = pending.pop()
        if not isinstance(ours, Term) or ours not in own or (ours, id(theirs)) in seen:
            continue
        seen.add((ours, id(theirs)))
        if ours.op in (CARRY, EACH):
            found.setdefault(ours, theirs)
        elif isinstance(theirs, Term):
            pending += reversed([*_matching_operands(ours, theirs)])
    return found


def _aligned(run: Run, step: Sequence[Term]) -> Iterator[tuple[Term, Term]]:
    """Pairs the steps' terms from their ends, for as long as they have the same form."""
    for new, old in zip(reversed(run.traced), reversed(step), strict=False):
        if new.form != old.form:
            return
        yield new, old


def _matching_operands(ours: Term, theirs: Term) -> Iterator[tuple[Any, Any]]:
    if ours.form == theirs.form:
        yield from zip(ours.arguments, theirs.arguments, strict=True)
    elif isinstance(ours.op, Custom):  # Where nothing needs a gradient, it is only its forward.
        body = ours.op.forward
        given = {id(name): each for name, each in zip(body.parameters, ours.args, strict=True)}
        pending = [(ours.op.result, theirs)]
        while pending:
            inner, other = pending.pop()
            if id(inner) in given:
                yield given[id(inner)], other
            elif isinstance(inner, Term) and isinstance(other, Term):
                pending += _matching_operands(inner, other)
    elif ours.op in _TRANSPARENT:
        yield ours.args[0], theirs
    elif theirs.op in _TRANSPARENT:
        yield ours, theirs.args[0]
    elif ours.name in ("add", "sub"):  # The first step may lack the term that holds the state.
        yield from ((each, theirs) for each in ours.inputs if each.op not in (CARRY, EACH))

"""All that Python holds between two steps. If a step leaves it alike, so will the next one."""

import dataclasses
import enum
from typing import Any, NamedTuple

import torch

from snncore import _torch
from snncore._torch import kind_of
from snncore.compiler import frames
from snncore.compiler.loops.capturing import variables
from snncore.compiler.loops.capturing.counters import Clock, Counter
from snncore.compiler.loops.capturing.lists import Growing

_PLAIN = (bool, int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
# The fields of a variable that say where it came from, and not what it holds.
_ORIGINS = {"mutation_type", "source", "source_location", "user_stack", "original_items"}
# These keep a position or a state where no walk can see it.
_OPAQUE = ("Generator", "Random", "DictIterator", "DictKeysIter", "DictValuesIter", "DictItemsIter")


class Slot(NamedTuple):
    """A place that holds a tensor."""

    holder: Any
    key: Any
    variable: Any


@dataclasses.dataclass(frozen=True)
class _Same:
    """Equal only for the same object, which it keeps alive."""

    identity: int
    value: Any = dataclasses.field(compare=False)


class Snapshot:
    def __init__(self, frame: Any, clock: Clock) -> None:
        self.facts: list[tuple[str, Any]] = []  # Each after the name of what holds it.
        self.slots: list[Slot] = []
        self.counters: list[Counter] = []
        self.lists: dict[Any, int] = {}  # The length of each, by its variable.
        self.reads: dict[Any, int] = {}  # How often each growing one has been read.
        self.iterated: list[Any] = []  # The items of the lists that iterators go through.
        self._clock, self._seen, self._name = clock, dict[int, tuple[int, Any]](), ""
        graph = frame.output
        effects = graph.side_effects
        for caller in frames.callers(frame):
            self._walk_names(caller.symbolic_locals)
            self._name = "a value on Python's stack"
            for at, each in enumerate(caller.stack):
                if frames.is_iterator(each.unwrap()):  # A loop around ours, which stands still.
                    self._add(_Same(id(each.unwrap()), each))
                    self.iterated += [vars(it).get("items") for it in frames.iterators_in(each)]
                else:
                    self._walk(caller.stack, at)
        for owner, attributes in effects.store_attr_mutations.items():
            if not _is_new(owner):
                self._add(_Same(id(owner), owner))
                self._walk_names(attributes)
        for key, each in effects.id_to_variable.items():
            if not _is_new(each) and effects.is_modified(each):
                self._name = getattr(each.source, "member", "a list or a dict")
                self._walk(effects.id_to_variable, key)
        self._name = "a hook, a print or Python's random numbers"
        self._add([*map(len, (effects.tensor_hooks, graph.random_calls, frame.debug_locals))])
        self._add((torch.is_grad_enabled(), len(graph.backward_state)))

    def difference(self, other: "Snapshot") -> str | None:
        """The name of something that is not alike."""
        if self.facts == other.facts:
            return None
        pairs = zip(self.facts, other.facts, strict=False)
        return next((theirs[0] for ours, theirs in pairs if ours != theirs), "a variable")

    def _add(self, fact: Any) -> None:
        self.facts.append((self._name, fact))

    def _walk_names(self, named: dict[str, Any]) -> None:
        for name in sorted(named):
            self._name = name
            self._walk(named, name)

    def _walk(self, holder: Any, key: Any) -> None:
        value = holder[key]
        if isinstance(value, _PLAIN):
            self._add((type(value), repr(value)))
        elif isinstance(value, _torch.dynamo("variables.base:VariableTracker")):
            self._walk_variable(holder, key)
        elif type(value) in (list, tuple):
            self._add(len(value))
            for place in range(len(value)):
                self._walk(value, place)
        elif isinstance(value, dict):
            self._add(len(value))
            for each in value:
                self._walk((getattr(each, "vt", each),), 0)
                self._walk(value, each)
        elif isinstance(value, set | frozenset):
            self._add(frozenset(value))
        else:
            self._add(_Same(id(value), value))

    def _walk_variable(self, holder: Any, key: Any) -> None:
        variable = holder[key].unwrap()
        kind, deferred = kind_of(variable), variables.deferred_of(variable)
        if isinstance(deferred, Counter) and deferred.clock is self._clock:
            self.counters.append(deferred)
            self._add(("counter", deferred.value - self._clock.index))
        elif isinstance(deferred, Counter):
            self._add(str(deferred.value))
        elif deferred:
            self._add(_Same(id(deferred), deferred))
        elif kind == "Tensor":
            self.slots.append(Slot(holder, key, variable))
            fake = variables.fake_of(variable)
            self._add(
                (fake.dtype, fake.device, fake.requires_grad, str(fake.shape), str(fake.stride()))
            )
            if variable in (
                attributes := frames.current().output.side_effects.store_attr_mutations
            ):
                self._walk(attributes, variable)
        elif kind == "Constant":
            self._walk((variable.value,), 0)
        elif kind == "SymNode":
            self._add(str(variable.sym_num))
        elif not variable.is_realized():
            self._add(variable.source or _Same(id(variable), variable))
        elif "proxy" in vars(variable):  # Another value of the graph, such as NumPy's array.
            proxy = variable.proxy
            node = getattr(proxy, "node", proxy)  # Autocast holds the node itself.
            self._add(_Same(id(node), node))
        elif id(variable) in self._seen and variable.mutation_type:
            self._add(("again", self._seen[id(variable)][0]))
        else:
            if variable.mutation_type:
                self._seen[id(variable)] = len(self._seen), variable
            self._walk_fields(variable, kind)

    def _walk_fields(self, variable: Any, kind: str) -> None:
        fields, effects = vars(variable), frames.current().output.side_effects
        self._add(kind)
        if any(name in kind for name in _OPAQUE):
            self._add(object())
        if frames.is_iterator(variable):
            self.iterated.append(fields.get("items"))
        if kind == "List":
            items = variable.items
            self.lists[variable] = len(items.traced if type(items) is Growing else items)
            if type(items) is Growing:
                self.reads[variable], items.settled = items.reads, len(items.traced)
                if items.is_carried:
                    self._walk(items.traced, len(items.traced) - 1)
                return self._add(_Same(id(items), items))
        if variable.source and not _is_new(variable) and not effects.is_modified(variable):
            return self._add(variable.source)
        is_new = _is_new(variable)  # Its `value` is then a new, empty instance at each step.
        for name in sorted(fields.keys() - _ORIGINS - ({"value"} if is_new else set())):
            if name not in _torch.bookkeeping_fields(variable) or name in ("index", "value", "fn"):
                self._walk(fields, name)
            elif isinstance(fields[name], _PLAIN):
                self._add(fields[name])
        if is_new and variable in effects.store_attr_mutations:
            self._walk(effects.store_attr_mutations, variable)
        return None


def _is_new(variable: Any) -> bool:
    """Whether the traced code has made it."""
    return type(variable.mutation_type).__name__.endswith("New")

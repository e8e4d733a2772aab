"""Chooses what a backward kernel holds for each step of a chunk, so that it repeats less work.

A plan holds the states, and computes each step again from them. Later values are often as few. A
LIF neuron needs just its distance from the threshold.
"""

import dataclasses
from collections import Counter
from collections.abc import Collection

from snncore.program.plan import Plan, Statement, needed_statements


def keeping_later_values(plan: Plan, reads: Collection[str]) -> tuple[Plan, tuple[str, ...]]:
    """Returns a plan whose `replay` also sets the variables that its `step` starts from, and those.

    That replay must run for every step of a chunk. `reads` names the series.
    """
    late = {line.target for line in plan.step if line.op == "copy" or line.target in reads}
    known, early = list(plan.states), list[Statement]()
    best, count = known, 0
    uses = Counter(arg for line in plan.step for arg in line.args)
    for line in plan.step:
        if line.target in late or not late.isdisjoint(line.args):
            late.add(line.target)
        elif any(arg in known for arg in line.args):
            known, early = [*known, line.target], [*early, line]
            uses.subtract(line.args)
            wanted = +uses
            live = [name for name in known if name in wanted]
            has_truth = any(each.is_boolean for each in early if each.target in wanted)
            if len(live) <= len(plan.states) and not has_truth:
                best, count = live, len(early)

    names = {name: f"kept_{name}" for name in best}
    first = needed_statements(tuple(x for x in plan.step if x.target not in late), best)
    copies = (Statement(kept, "copy", (name,)) for name, kept in names.items())
    replay = (*first, *copies, *(line for line in plan.replay if line not in first))
    step = tuple(
        line._replace(args=tuple(names.get(arg, arg) for arg in line.args))
        for line in plan.step
        if line not in early[:count]
    )
    return dataclasses.replace(plan, replay=replay, step=step), tuple(names.values())

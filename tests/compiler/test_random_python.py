"""Random Python with graph breaks in it gives the same values and side effects when compiled.

Dynamo resumes in the middle of nested functions and loops, so every variable must come through.
"""

import importlib
import random
import textwrap

import pytest
import torch
from torch import nn

import snncore

pytestmark = pytest.mark.filterwarnings("ignore:no neuron of this")
STATEMENTS = [
    "x = x * 0.5 + y",
    "y = torch.sin(y + n)",
    "n = (2 * n + len(items)) % 7",
    "items.append(x + n)",
    "x = x - items[-1]",
    "table['a'] = table['a'] + x",
    "y = y + table['a'].cos()",
    "net.log.append(n)",
    "net.total = net.total + y.detach()",
    "x, y = y, x",
]
BREAKS = [
    "print(end='')",
    "n = n + int(x.sum().tolist() > 0)",
    "x = x + 1 if y.sum() > 0 else x - 1",
    "y = y + len(str(x.tolist())[:2])",
]
CALLS = [
    "x = {f}(net, x, n)",
    "y = y + {f}(net, y, n + 1) * x.cos()",
    "items.append({f}(net, x, n))",
    "x = sum([{f}(net, x, k) for k in range(2)])",
    "x = (lambda z: {f}(net, z, n) + y)(x)",
    "y = torch.add(x, other={f}(net, y, n=n))",
]
BLOCKS = [
    "for i in range(2):\n{body}\n    n = n + i",
    "for i, item in enumerate((x, y)):\n{body}\n    x = x + item * i",
    "for key in table:\n{body}\n    y = y + table[key]",
    "for item, i in zip(items[:2], (3, 4)):\n{body}\n    x = x - item / i",
    "for i in reversed([1, 2, 3]):\n{body}\n    if i == 2:\n        break",
    "for i in [5, 6]:\n    if i == n:\n        continue\n{body}\nelse:\n    n = n + 1",
    "for part in net.parts:\n{body}\n    part.total = part.total * 0.5 + x.detach()",
    "for part in tuple(net.parts):\n    part.total = part.total - y.detach()\n{body}",
    "if x.sum() > y.sum():\n{body}\nelse:\n    y = -y",
    "if n % 2:\n{body}",
    "with torch.no_grad():\n{body}",
    "with contextlib.nullcontext():\n{body}",
    "try:\n{body}\nfinally:\n    net.log.append(-n)",
    "try:\n{body}\n    if n % 3 == 0:\n        raise ValueError\nexcept ValueError:\n    x = x + 2",
]


def random_body(dice, callees, depth):
    lines = []
    for _ in range(dice.randint(1, 3)):
        kind = dice.choices("sbcn", [3, 1, 2 * bool(callees), 2 * bool(depth)])[0]
        if kind == "n":
            inner = textwrap.indent(random_body(dice, callees, depth - 1), "    ")
            lines.append(dice.choice(BLOCKS).format(body=inner))
        elif kind == "c":
            lines.append(dice.choice(CALLS).format(f=dice.choice(callees)))
        else:
            lines.append(dice.choice(STATEMENTS if kind == "s" else BREAKS))
    return "\n".join(lines)


def random_source(dice):
    """Functions `f0` to `f2`, each of which may call the one before it."""
    source = "import contextlib\nimport torch\n"
    for level in range(3):
        callees = [f"f{level - 1}"] * bool(level)
        start = "y = x.cos()\nitems, table = [x, y], {'a': x, 'b': y}"
        parts = [start, random_body(dice, callees, 2)]
        parts.append(dice.choice(CALLS).format(f=callees[0]) if callees else dice.choice(BREAKS))
        parts.append("return torch.tanh(x + y + items[-1] + table['a']) + n")
        source += f"def f{level}(net, x, n):\n" + textwrap.indent("\n".join(parts), "    ") + "\n"
    return source


class Program(nn.Module):
    def __init__(self, function, parts=3):
        super().__init__()
        self.function, self.log, self.total = function, [], torch.zeros(3, dtype=torch.float64)
        self.parts = nn.ModuleList(Program(None, 0) for _ in range(parts))

    def forward(self, x):
        return self.function(self, x, 1) + x


def run(model, x):
    x = x.clone().requires_grad_()
    model.log.clear()
    output = model(x)
    totals = [part.total for part in (model, *model.parts)]
    return output, torch.autograd.grad(output.sum(), x), list(model.log), totals


QUICK = (0, 1, 2, 196)  # In the last, a list is shorter when a function is captured again.


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=() if seed in QUICK else pytest.mark.long) for seed in range(200)],
)
@pytest.mark.thinned
def test_a_random_program_gives_the_plain_result(seed, tmp_path, monkeypatch):
    (tmp_path / f"random_{seed}.py").write_text(source := random_source(random.Random(seed)))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(f"random_{seed}")
    plain, compiled = Program(module.f2), snncore.compile(Program(module.f2))
    for x in torch.randn(2, 3, dtype=torch.float64):
        torch.testing.assert_close(run(compiled, x), run(plain, x), msg=lambda m: f"{m}\n{source}")

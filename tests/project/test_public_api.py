"""Pins the public surface, which is what the manual shows.

A line of stored/public_api.txt may gain arguments, and may never go. Run this file to write what
the package has now.
"""

import argparse
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import snncore

ROOT = Path(__file__).parents[2]
PINNED = ROOT / "tests" / "stored" / "public_api.txt"
SPIKINGJELLY = "snncore.compat.spikingjelly"
# Each public module, with the members of its classes that the manual shows. A record's fields are
# in its signature. test_released_plugins.py covers the methods of the kernel writers.
MODULES = {
    "snncore": """
        backend batch_first carried_state delay derivative detach forward forward_step neuron params
        reset reset_parameters scan state stateful taps to_onnx width
    """,
    "snncore.surrogate": "",
    "snncore.registry": "",
    "snncore.plugin": """
        api_version arguments barrier build build_task devices dtypes operation operations priority
        problems recurrent_refusals refusals source source_suffix
    """,
    "snncore.testing": "run",
    f"{SPIKINGJELLY}.neuron": """
        backend detach forward multi_step_forward neuronal_charge neuronal_fire neuronal_reset
        register_memory reset set_reset_value single_step_forward step_mode store_v_seq v v_reset
        v_seq v_threshold
    """,
    f"{SPIKINGJELLY}.surrogate": "",
    f"{SPIKINGJELLY}.functional": "",
    f"{SPIKINGJELLY}.layer": "",
}


def members(cls):
    """The public ones that it does not take from torch, Python or another public class."""
    exported = [value for _, value in public_names() if inspect.isclass(value) and value is not cls]
    inherited = {base for other in exported if issubclass(cls, other) for base in other.__mro__}
    own = [c for c in cls.__mro__ if c.__module__.startswith("snncore") and c not in inherited]
    names = {name for c in own for name in (*vars(c), *inspect.get_annotations(c))}
    return {
        name: inspect.getattr_static(cls, name, None) for name in sorted(names) if name[0] != "_"
    }


def public_names():
    for path in MODULES:
        module = importlib.import_module(path)
        yield from ((f"{path}.{name}", getattr(module, name)) for name in sorted(module.__all__))


def shown(value):
    if inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, Exception)):
        arguments = inspect.signature(value).parameters.values()
        return str(inspect.Signature([a.replace(annotation=a.empty) for a in arguments]))
    if inspect.isclass(value):
        return f" is a {value.__base__.__name__}"
    if isinstance(value, frozenset | dict):
        return f" has {' '.join(sorted(value))}"
    return f" = {value!r}" if isinstance(value, int | str) else ""


def described():
    for path, value in public_names():
        yield path + shown(value)
        in_the_manual = MODULES[path.rpartition(".")[0]].split()
        for name, member in members(value).items() if inspect.isclass(value) else ():
            if name in in_the_manual:
                yield f"{path}.{name}{shown(getattr(member, '__func__', member))}"
    yield f"options of a built-in neuron: {' '.join(snncore.nn.built_ins._Options.__annotations__)}"
    for command in ("info", "bench", "check", "dump"):
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"snncore.cli.{command}").add_arguments(parser)
        flags = (" ".join(action.option_strings) or action.dest for action in parser._actions)
        yield f"snncore {command}: {' '.join(flags)}".rstrip()
    # A pickle that holds a class itself, and not an instance, names the module that defines it.
    for name in snncore.__all__:
        if inspect.isclass(cls := getattr(snncore, name)):
            pinned = re.findall(rf"^{name} can be imported from (.*)", PINNED.read_text(), re.M)
            for module in sorted({cls.__module__, *pinned}):
                assert pkgutil.resolve_name(f"{module}:{name}") is cls
                yield f"{name} can be imported from {module}"
    for op in ("scan_forward", "scan_backward", "recurrent_forward", "recurrent_backward"):
        yield str(getattr(torch.ops.snncore, op).default._schema)
    sources = "".join(path.read_text() for path in source_files())
    yield from sorted(set(re.findall(r'"(SNN_[A-Z_]+)"', sources)))


def source_files():
    return [*ROOT.glob("snncore/**/*.py"), *ROOT.glob("plugins/*/snn_*/*.py")]


def test_names_and_signatures_are_as_pinned():
    assert list(described()) == PINNED.read_text().splitlines()


def test_each_public_name_has_a_docstring():
    def is_documented(value):
        text = inspect.getdoc(value)
        is_made_up = inspect.isclass(value) and str(text).startswith(f"{value.__name__}(")
        return text and not is_made_up and (not inspect.isclass(value) or value.__doc__)

    bare = []
    for path, value in public_names():
        named = {path: value}
        if inspect.isclass(value):
            named |= {f"{path}.{name}": getattr(value, name, None) for name in members(value)}
        kinds = (
            inspect.isroutine,
            inspect.isclass,
            inspect.ismodule,
            lambda v: isinstance(v, property),
        )
        bare += [
            p for p, v in named.items() if any(kind(v) for kind in kinds) and not is_documented(v)
        ]
    assert not bare, " ".join(bare)


@pytest.mark.parametrize("name", snncore.__all__)
def test_source_can_be_inspected(name):
    value = getattr(snncore, name)
    assert inspect.ismodule(value) or re.search(rf"(class|def) {name}\b", inspect.getsource(value))


def test_few_modules_lie_loose():
    assert len([path for path in ROOT.glob("snncore/*.py") if path.stem != "__init__"]) <= 8


if __name__ == "__main__":
    PINNED.write_text("\n".join(described()) + "\n")

"""Each public name has a docstring that names its arguments, and whose example runs."""

import doctest
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import snncore

REFERENCE = Path(__file__).parents[2] / "docs" / "reference"
LISTED = [
    path
    for page in sorted(REFERENCE.glob("*.md"))
    for path in re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE)
]
MODULES = [
    *("snncore", "snncore.surrogate", "snncore.registry", "snncore.plugin", "snncore.testing"),
    *(f"snncore.compat.spikingjelly.{m}" for m in ("neuron", "surrogate", "functional", "layer")),
]


@functools.cache
def public_names(module):
    """Returns the module's public functions and classes, by name."""
    values = vars(importlib.import_module(module))
    named = {name: values[name] for name in values["__all__"]}
    return {n: v for n, v in named.items() if inspect.isfunction(v) or inspect.isclass(v)}


def docstring(module, name):
    """A class that a function has made, such as `layer.Conv2d`, is described by its module."""
    own, shared = public_names(module)[name].__doc__ or "", importlib.import_module(module).__doc__
    is_made = re.search(rf"^{name} = ", inspect.getsource(importlib.import_module(module)), re.M)
    return own + shared if is_made and f"`{name}`" in shared else own


def undocumented_arguments(value):
    """An argument has an entry, is named in backticks, or is described by a base class of ours."""
    is_class = inspect.isclass(value)
    owners = (
        [c for c in value.__mro__ if c.__module__.startswith("snncore")] if is_class else [value]
    )
    if is_class and not any({"__init__", "__new__"} & {*vars(owner)} for owner in owners):
        return []
    text = "\n".join(owner.__doc__ or "" for owner in owners)
    entries = re.findall(r"^ +([\w*, ]+?)(?: \(.*\))?: ", text, re.MULTILINE)
    known = {*re.findall(r"\w+", " ".join(entries)), *re.findall(r"`\**(\w+)`", text)}
    return [
        name
        for name in inspect.signature(value).parameters
        if name not in known | {"args", "kwargs"}
    ]


@pytest.mark.parametrize("module", MODULES)
def test_each_name_has_an_example(module):
    assert [name for name in public_names(module) if ">>> " not in docstring(module, name)] == []


@pytest.mark.parametrize("module", MODULES)
def test_each_argument_is_described(module):
    missing = {name: undocumented_arguments(v) for name, v in public_names(module).items()}
    assert {name: arguments for name, arguments in missing.items() if arguments} == {}


def test_a_missing_argument_is_noticed():
    def function(x, size, *, rate, mode):
        """Scale `x`, at some rate.

        Args:
            size: How many.
        """

    assert undocumented_arguments(function) == ["rate", "mode"]


def test_the_reference_has_each_name():
    wanted = {*MODULES[1:], *(f"snncore.{name}" for name in public_names("snncore"))}
    assert wanted - {*LISTED} == set()


def examples(module):
    """Yields the doctests of the module, of its public names, and of their methods."""
    owners = {module: importlib.import_module(module)}
    for name, value in public_names(module).items():
        owners[name] = value
        for cls in value.__mro__ if inspect.isclass(value) else ():
            if cls.__module__.startswith("snncore"):
                owners |= {f"{cls.__name__}.{n}": v for n, v in vars(cls).items() if n[0] != "_"}
    given = {"torch": torch, "nn": torch.nn, "snncore": snncore, "__name__": "__main__"}
    for name, owner in owners.items():
        if ">>> " in (text := getattr(owner, "__doc__", None) or ""):
            yield doctest.DocTestParser().get_doctest(text, given, name, module, 0)


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_run(module, monkeypatch, tmp_path):
    monkeypatch.setenv("SNN_BACKEND", "reference")  # Kernels would take a second each to compile.
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for example in examples(module):
        torch.manual_seed(0)
        runner.run(example, out=report.append)
    assert not runner.failures, "".join(report)

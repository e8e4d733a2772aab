"""Runs Triton's compiler stage by stage, through parts of it that it does not promise to keep.

A job's kernel is compiled as Gluon, in which a kernel states its own layout. Triton's search for a
layout takes time that grows with the square of a kernel's loads, and `triton.compile` first hashes
Triton's own 400 MB. Each would cost more than the rest together.
"""

from collections.abc import Callable
from typing import Any

from triton._C.libtriton import ir
from triton.compiler.compiler import make_backend
from triton.experimental import gluon
from triton.experimental.gluon import language
from triton.experimental.gluon._runtime import GluonASTSource

from snn_triton import helpers, public
from snn_triton.public import Stages
from snn_triton.recurrent import as_persistent
from snn_triton.writer import Signature
from snncore.plugin import Source, python_function


def compile_job(source: Source, signature: Signature, threads: int, architecture: int) -> Stages:
    names = helpers.names_for(language, gluon.jit, architecture)
    with python_function(source, names) as function:
        parsed = public.parse(gluon.jit(function), signature, {}, GluonASTSource)
    return compile_parsed(parsed, threads, architecture)


def compile_for_threads(
    source: Source, signature: Signature, threads: int, architecture: int
) -> Stages:
    with public.generated(source, signature) as parsed:
        return compile_parsed(parsed, threads, architecture, as_persistent)


def compile_parsed(
    parsed: Any, threads: int, architecture: int, edit_ptx: Callable[[str], str] = str
) -> Stages:
    target = public.target_of(architecture)
    backend = make_backend(target)
    options = backend.parse_options(public.options_for(threads))
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(options)
    module = parsed.make_ir(target, options, generators, backend.get_module_map(), context)
    stages: dict[str, Any] = {}
    metadata = {"target": target, **vars(options)}
    backend.add_stages(stages, options, parsed.language)
    for name, stage in stages.items():
        module = stage(module, metadata)
        module = stages[name] = edit_ptx(module) if name == "ptx" else module
    return Stages(stages["ptx"], stages["cubin"], metadata["name"], metadata["shared"])

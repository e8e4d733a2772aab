"""Compiles a job's kernel as Gluon, the form of Triton in which a kernel states its own layout.

Triton's search for a layout takes time that grows with the square of a kernel's loads, and
`triton.compile` first hashes Triton's own 400 MB. Each would cost more than the rest together.
"""

from collections.abc import Callable
from typing import Any

from triton import jit, language
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.experimental import gluon
from triton.experimental.gluon._runtime import GluonASTSource
from triton.language import constexpr
from triton.language.extra import libdevice

from snn_triton import helpers
from snn_triton.recurrent import SHARED_MEMORY
from snn_triton.writer import WARP, Signature
from snncore.plugin import Cubin, Source, Tiling, python_function

_HELPERS = ("tl", "to_single", "rounded", "convert", "approximate")
_NAMES = {name: getattr(helpers, name) for name in _HELPERS}
_NAMES |= {"jit": gluon.jit, "libdevice": libdevice}
# The result of each stage, such as "ptx" and "cubin", and Triton's metadata.
Stages = tuple[dict[str, Any], dict[str, Any]]


def compile_stages(
    source: Source, signature: Signature, tiling: Tiling, architecture: int
) -> Stages:
    with python_function(source, _NAMES) as function:
        parsed = _parse(GluonASTSource, gluon.jit(function), signature, {})
    return _run_stages(parsed, tiling.threads, architecture)


def compile_written(
    kernel: Any, signature: Signature, constants: dict[str, Any], threads: int, architecture: int
) -> Stages:
    """The same for a kernel in Triton's own language, whose last parameters are `constants`."""
    constants = {  # Or an element of a tuple could not bound a static loop.
        name: tuple(map(constexpr, value)) if isinstance(value, tuple) else value
        for name, value in constants.items()
    }
    return _run_stages(_parse(ASTSource, kernel, signature, constants), threads, architecture)


def compile_for_threads(
    source: Source, signature: Signature, threads: int, architecture: int
) -> Stages:
    """The same for a kernel of scalars, which has no layouts to state."""
    names = {"tl": language, "libdevice": libdevice, "approximate": helpers.approximate_scalar}
    with python_function(source, names) as function:
        parsed = _parse(ASTSource, jit(function), signature, {})
    return _run_stages(parsed, threads, architecture, _as_persistent)


def _as_persistent(ptx: str) -> str:
    """Unless ptxas knows that one block will do, it saves registers by running products in turn."""
    ptx = ptx.replace(".visible .entry", f"{SHARED_MEMORY}\n.visible .entry", 1)
    return ptx.replace(".reqntid", ".minnctapersm 1\n.reqntid", 1)


def compile_cubin(source: Source, signature: Signature, tiling: Tiling, architecture: int) -> Cubin:
    return as_cubin(compile_stages(source, signature, tiling, architecture))


def as_cubin(compiled: Stages) -> Cubin:
    stages, metadata = compiled
    return Cubin(stages["cubin"], metadata["name"], metadata["shared"])


def _parse(kind: Any, kernel: Any, signature: Signature, constants: dict[str, Any]) -> Any:
    kinds, multiples = zip(*signature, *[("constexpr", 1)] * len(constants), strict=True)
    hints = {(i,): [["tt.divisibility", m]] for i, m in enumerate(multiples) if m > 1}
    return kind(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants, hints)


def _run_stages(
    parsed: Any, threads: int, architecture: int, edit_ptx: Callable[[str], str] = str
) -> Stages:
    target = GPUTarget("cuda", architecture, WARP)
    backend = make_backend(target)
    # A fused multiply-add rounds once where torch rounds twice, which flips spikes.
    options = backend.parse_options(
        {"num_warps": threads // WARP, "enable_fp_fusion": False, "sanitize_overflow": False}
    )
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
    return {name: stages[name] for name in ("ptx", "cubin")}, metadata

"""Compiles a job's kernel as Gluon, the form of Triton in which a kernel states its own layout.

Triton's search for a layout takes time that grows with the square of a kernel's loads, and
`triton.compile` first hashes Triton's own 400 MB. Each would cost more than the rest together.
"""

from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.experimental import gluon
from triton.experimental.gluon._runtime import GluonASTSource
from triton.language.extra import libdevice

from snn_triton import helpers
from snn_triton.writer import WARP, Signature
from snncore.plugin import Cubin, Source, Tiling, python_function

_NAMES = {name: getattr(helpers, name) for name in ("tl", "rounded", "convert", "approximate")}
_NAMES |= {"jit": gluon.jit, "libdevice": libdevice}


def compile_stages(
    source: Source, signature: Signature, tiling: Tiling, architecture: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The result of each stage, such as "ptx" and "cubin", and Triton's metadata."""
    target = GPUTarget("cuda", architecture, WARP)
    backend = make_backend(target)
    # A fused multiply-add rounds once where torch rounds twice, which flips spikes.
    options = backend.parse_options(
        {"num_warps": tiling.threads // WARP, "enable_fp_fusion": False, "sanitize_overflow": False}
    )
    with python_function(source, _NAMES) as function:
        kinds, multiples = zip(*signature, strict=True)
        parsed = GluonASTSource(
            gluon.jit(function),
            dict(zip(source.parameters, kinds, strict=True)),
            attrs={(i,): [["tt.divisibility", m]] for i, m in enumerate(multiples) if m > 1},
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
        module = stages[name] = stage(module, metadata)
    return {name: stages[name] for name in ("ptx", "cubin")}, metadata


def compile_cubin(source: Source, signature: Signature, tiling: Tiling, architecture: int) -> Cubin:
    stages, metadata = compile_stages(source, signature, tiling, architecture)
    return Cubin(stages["cubin"], metadata["name"], metadata["shared"])

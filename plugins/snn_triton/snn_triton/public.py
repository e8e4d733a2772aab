"""Compiles through `triton.compile`. That takes longer than `stages`, and is meant to last."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from snn_triton import helpers
from snn_triton.recurrent import DYNAMIC, as_persistent
from snn_triton.toolchain import ptxas
from snn_triton.writer import WARP, Signature, without_layouts
from snncore.plugin import Cubin, Source, python_function

_STAND_IN = "0x5EED00"  # For the address of the shared memory, until the PTX declares that.


class Stages(NamedTuple):
    ptx: str
    cubin: bytes
    name: str
    shared_bytes: int

    def as_cubin(self) -> Cubin:
        return Cubin(self.cubin, self.name, self.shared_bytes)


def target_of(architecture: int) -> Any:
    return GPUTarget("cuda", architecture, WARP)


def options_for(threads: int) -> dict[str, Any]:
    # A fused multiply-add rounds once where torch rounds twice, which flips spikes.
    return {"num_warps": threads // WARP, "enable_fp_fusion": False, "sanitize_overflow": False}


def parse(
    kernel: Any, signature: Signature, constants: dict[str, Any], kind: Any = ASTSource
) -> Any:
    """Wraps a kernel for Triton's compiler. The kernel's last parameters are `constants`."""
    constants = {  # A tuple's element can bound a static loop only as a constexpr.
        name: tuple(map(triton.language.constexpr, value)) if isinstance(value, tuple) else value
        for name, value in constants.items()
    }
    kinds, multiples = zip(*signature, *[("constexpr", 1)] * len(constants), strict=True)
    hints = {(i,): [["tt.divisibility", m]] for i, m in enumerate(multiples) if m > 1}
    return kind(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants, hints)


@contextlib.contextmanager
def generated(source: Source, signature: Signature) -> Iterator[Any]:
    """The parsed kernel. Triton 3.4 reads its source again while it compiles."""
    with python_function(source, helpers.names_for(triton.language, triton.jit)) as function:
        yield parse(triton.jit(function), signature, {})


def compile_parsed(parsed: Any, threads: int, architecture: int) -> Stages:
    kernel = triton.compile(parsed, target_of(architecture), options_for(threads))
    return Stages(kernel.asm["ptx"], kernel.asm["cubin"], kernel.name, kernel.metadata.shared)


def compile_job(source: Source, signature: Signature, threads: int, architecture: int) -> Stages:
    with generated(without_layouts(source), signature) as parsed:
        return compile_parsed(parsed, threads, architecture)


def compile_for_threads(
    source: Source, signature: Signature, threads: int, architecture: int
) -> Stages:
    """Compiles a persistent kernel. Its PTX needs an edit, and so is assembled a second time."""
    text = source.text.replace(f", {DYNAMIC};", f", {_STAND_IN};")
    with generated(source._replace(text=text), signature) as parsed:
        first = compile_parsed(parsed, threads, architecture)
    ptx = as_persistent(first.ptx.replace(f", {_STAND_IN};", f", {DYNAMIC};"))
    (gpu,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        given, built = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        given.write_text(ptx)
        command = [
            ptxas(architecture).path,
            "--fmad=false",
            f"--gpu-name={gpu}",
            given,
            "-o",
            built,
        ]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return first._replace(ptx=ptx, cubin=built.read_bytes())

"""All that a backend plugin may import. docs/writing-a-plugin.md describes the contract."""

from snncore.backends.contract import (
    API_VERSION,
    CONVERSIONS,
    OPERATIONS,
    Backend,
    Job,
    Kernel,
    Number,
    Request,
    Series,
    Spread,
    hookimpl,
)
from snncore.backends.formats import narrow
from snncore.codegen.cache import cached_kernel
from snncore.codegen.cuda import Cubin, cuda_launcher
from snncore.codegen.divisors import with_inverted_divisors
from snncore.codegen.gpu import architecture, current_stream, gpu_problems, raw_arguments
from snncore.codegen.gpu_writer import GpuWriter
from snncore.codegen.printer import Printer
from snncore.codegen.python_source import python_function
from snncore.codegen.tiling import Tiling, tile_for_gpu
from snncore.codegen.writer import KernelWriter, Source
from snncore.program.plan import CHUNK, Block, Plan, Statement

__all__ = [
    "API_VERSION",
    "CHUNK",
    "CONVERSIONS",
    "OPERATIONS",
    "Backend",
    "Block",
    "Cubin",
    "GpuWriter",
    "Job",
    "Kernel",
    "KernelWriter",
    "Number",
    "Plan",
    "Printer",
    "Request",
    "Series",
    "Source",
    "Spread",
    "Statement",
    "Tiling",
    "architecture",
    "cached_kernel",
    "cuda_launcher",
    "current_stream",
    "gpu_problems",
    "hookimpl",
    "narrow",
    "python_function",
    "raw_arguments",
    "tile_for_gpu",
    "with_inverted_divisors",
]

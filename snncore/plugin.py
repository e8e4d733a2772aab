"""All that a backend plugin may import. The manual's page on writing a plugin has the contract.

The examples of these names assume `import torch, snncore.plugin`.
"""

from snncore.backends.advice import (
    cuda_major,
    driver_problems,
    gpu_problems,
    install_command,
    platform_problems,
)
from snncore.backends.cache import cached_kernel
from snncore.backends.contract import (
    BITS,
    CONVERSIONS,
    FOLD,
    INPUTS,
    MEMBERS,
    NOISE,
    OPERATIONS,
    PACKED,
    STEPS,
    STRIDES,
    TAPS,
    Axis,
    Backend,
    Bits,
    Broadcast,
    Job,
    Kernel,
    Matrix,
    Number,
    RecurrentJob,
    Request,
    Series,
    Spread,
    Taps,
    arithmetic_dtype,
    hookimpl,
)
from snncore.backends.count_tasks import PackCounts, UnpackCounts
from snncore.backends.discovery import describe
from snncore.backends.formats import narrow
from snncore.backends.product_tasks import SpikeProduct, Staging
from snncore.backends.tasks import (
    ColumnSums,
    MatMul,
    MaxPool,
    MaxPoolBits,
    MaxUnpool,
    Moments,
    Normalize,
    NormGradient,
    Pack,
    PoolBits,
    Task,
    Unpack,
)
from snncore.codegen.divisors import with_inverted_divisors
from snncore.codegen.gpu import architecture, current_stream, raw_arguments
from snncore.codegen.gpu_writer import GpuWriter
from snncore.codegen.launchers import Cubin, Grid, cuda_launcher, cuda_task_launcher
from snncore.codegen.printer import Printer
from snncore.codegen.python_source import python_function
from snncore.codegen.recurrent.launcher import persistent_launcher
from snncore.codegen.recurrent.ptx import Assembly
from snncore.codegen.recurrent.ptx_writer import PtxWriter
from snncore.codegen.recurrent.tiling import persistent_refusals
from snncore.codegen.recurrent.writer import RecurrentWriter
from snncore.codegen.source import Source
from snncore.codegen.tiling import Tiling, tile_for_gpu
from snncore.codegen.writer import KernelWriter
from snncore.program.plan import CHUNK, Block, Plan, Statement

__all__ = [
    "BITS",
    "CHUNK",
    "CONVERSIONS",
    "FOLD",
    "INPUTS",
    "MEMBERS",
    "NOISE",
    "OPERATIONS",
    "PACKED",
    "STEPS",
    "STRIDES",
    "TAPS",
    "Assembly",
    "Axis",
    "Backend",
    "Bits",
    "Block",
    "Broadcast",
    "ColumnSums",
    "Cubin",
    "GpuWriter",
    "Grid",
    "Job",
    "Kernel",
    "KernelWriter",
    "MatMul",
    "Matrix",
    "MaxPool",
    "MaxPoolBits",
    "MaxUnpool",
    "Moments",
    "NormGradient",
    "Normalize",
    "Number",
    "Pack",
    "PackCounts",
    "Plan",
    "PoolBits",
    "Printer",
    "PtxWriter",
    "RecurrentJob",
    "RecurrentWriter",
    "Request",
    "Series",
    "Source",
    "SpikeProduct",
    "Spread",
    "Staging",
    "Statement",
    "Taps",
    "Task",
    "Tiling",
    "Unpack",
    "UnpackCounts",
    "architecture",
    "arithmetic_dtype",
    "cached_kernel",
    "cuda_launcher",
    "cuda_major",
    "cuda_task_launcher",
    "current_stream",
    "describe",
    "driver_problems",
    "gpu_problems",
    "hookimpl",
    "install_command",
    "narrow",
    "persistent_launcher",
    "persistent_refusals",
    "platform_problems",
    "python_function",
    "raw_arguments",
    "tile_for_gpu",
    "with_inverted_divisors",
]

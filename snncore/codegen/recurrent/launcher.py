"""Launches a persistent kernel, and only if its blocks cannot wait for each other in vain."""

from collections.abc import Callable, Hashable

import torch

from snncore.backends.contract import Number, RecurrentJob
from snncore.backends.cuda_driver import KernelLaunch
from snncore.codegen.launchers import Cubin, load_cubin
from snncore.codegen.recurrent.ptx_writer import PtxWriter
from snncore.codegen.recurrent.tiling import limits_of
from snncore.codegen.source import Source


def persistent_launcher(
    job: RecurrentJob,
    writer: PtxWriter,
    source: Source,
    options: Hashable,
    compile: Callable[[], Cubin],
) -> Callable[..., object]:
    """Return a `Kernel.run` for the `source` that `writer` wrote for a recurrent `job`.

    `options` and `compile` are as in `cached_kernel`. The driver starts the blocks of a cluster, or
    of a cooperative launch, only all together, whatever else the GPU is running. This raises if it
    never could.

    Example:
        >>> snncore.plugin.persistent_launcher(job, writer, source, key, build)  # doctest: +SKIP
    """
    tiling = writer.tiling
    is_grid = tiling.exchange == "grid"
    kernel = load_cubin(
        job,
        source.text,
        (options, tiling.shared_bytes),
        lambda: compile()._replace(shared_bytes=tiling.shared_bytes),
    )
    numbers = [isinstance(argument, Number) for argument in job.arguments] + [False] * is_grid
    cluster = tiling.ranks if tiling.exchange == "cluster" else 1
    shape = (tiling.blocks, tiling.threads, numbers, source.sizes)
    launch = KernelLaunch(job.device, kernel, *shape, cluster=cluster, cooperative=is_grid)
    room = launch.resident_blocks() * limits_of(job.device).processors
    if room < (tiling.blocks if is_grid else 1) or (cluster > 1 and not launch.resident_clusters()):
        raise RuntimeError("the GPU cannot hold all the blocks that would wait for each other")
    if not is_grid:
        return launch.function
    size = tiling.groups * tiling.group_bytes
    # Each launch gets a new workspace, since two streams may run this kernel at once.
    return lambda *given: launch(*given, torch.zeros(size, dtype=torch.uint8, device=job.device))

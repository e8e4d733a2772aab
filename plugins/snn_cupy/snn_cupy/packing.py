"""The source and the grid of the kernels that pack and unpack spikes."""

from importlib import resources

from snncore.plugin import Grid, Pack, Unpack

_KERNELS = resources.files("snn_cupy").joinpath("packing.cuh").read_text()
_WORDS = {1: "signed char", 2: "short", 4: "int", 8: "long long"}
_THREADS = 256


def _share(task: Pack | Unpack) -> int:
    """The spikes of one thread."""
    return 8 if isinstance(task, Pack) else min(8, 16 // task.word.itemsize)


def packing_source(task: Pack | Unpack) -> str:
    magnitude, checked = (task.magnitude, task.checked) if isinstance(task, Pack) else (0, False)
    return "\n".join(
        [
            f"typedef {_WORDS[task.word.itemsize]} word_t;",
            f"constexpr word_t ONE = {task.one}LL, MAGNITUDE = {magnitude}LL;",
            f"constexpr int CHECKED = {checked:d}, THREADS = {_THREADS}, SHARE = {_share(task)};",
            _KERNELS,
        ]
    )


def packing_grid(task: Pack | Unpack) -> Grid:
    tensors = 3 if isinstance(task, Pack) else 2
    return Grid(-(-task.count // (_share(task) * _THREADS)), _THREADS, tensors, 0, (task.count,))

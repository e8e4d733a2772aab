"""What would give this machine kernels, or the plain statement that nothing does."""

import sys
from importlib import metadata

import torch

from snncore.backends import cuda_driver

_OTHER_GPUS = {"mps": "Apple's GPUs", "xpu": "Intel's GPUs"}
_NEWEST_CUDA = 13
_PLUGINS = ("triton", "cupy", "numba")


def cuda_major() -> int:
    """Return the CUDA major version to advise: this torch's, unless the driver's is older.

    Example:
        >>> extra = f"cupy-cuda{snncore.plugin.cuda_major()}"
    """
    of_torch = int((torch.version.cuda or str(_NEWEST_CUDA)).partition(".")[0])
    return min(of_torch, cuda_driver.major_version() or of_torch)


def install_command(extra: str) -> str:
    """Return the pip command for an `extra` of snncore.

    The command pins the installed torch, so that pip cannot replace it.

    Example:
        >>> snncore.plugin.install_command("numba-cpu")
        'pip install ...[numba-cpu]... torch==...'
    """
    plugin, pin = extra.partition("-")[0], f"torch=={torch.__version__.partition('+')[0]}"
    if plugin in _PLUGINS and not _is_installed(f"snn-{plugin}"):  # PyPI does not have it.
        return f'pip install ".[{extra}]" ./plugins/snn_{plugin} {pin} (in a clone of snncore)'
    return f'pip install "snncore[{extra}]" {pin}'


def gpu_problems() -> list[str]:
    """Return why torch cannot use a GPU here, with the cure, for `Backend.problems`.

    Example:
        >>> (snncore.plugin.gpu_problems() == []) == torch.cuda.is_available()
        True
    """
    if torch.cuda.is_available():
        return []
    cure = "it needs a CUDA build of torch and a driver"
    if driver := cuda_driver.major_version():
        if torch.version.cuda is None:
            cure = f"install a build for CUDA {cuda_major()}, by the command on pytorch.org"
        elif driver < int(torch.version.cuda.partition(".")[0]):
            cure = f"it is built for CUDA {torch.version.cuda}, and the driver has {driver}. "
            cure += "Update the driver, or "
            is_on_pypi = sys.platform == "linux" and driver == 12
            cure += 'run pip install "torch<2.11"' if is_on_pypi else "see pytorch.org for a build"
    return [f"torch {torch.__version__} sees no GPU: {cure}"]


def platform_problems() -> list[str]:
    """Return why no package could give this machine NVIDIA's kernels, as on ROCm or macOS.

    Example:
        >>> problems = snncore.plugin.platform_problems() or snncore.plugin.gpu_problems()
    """
    if torch.version.hip:
        return ["its kernels are for NVIDIA GPUs, and this torch is for ROCm"]
    return ["its kernels are for NVIDIA GPUs, which macOS lacks"] * (sys.platform == "darwin")


def driver_problems(tool: str, major: int, cure: str) -> list[str]:
    """Return a reason, with that `cure`, if the driver cannot load what a compiler makes.

    That is so if the compiler, named `tool`, is of a later `major` version of CUDA.

    Example:
        >>> snncore.plugin.driver_problems("nvcc", 11, "install an older one")
        []
    """
    driver = cuda_driver.major_version()
    is_older = driver is not None and driver < major
    return [f"{tool} is of CUDA {major}, and the driver of CUDA {driver}: {cure}"] * is_older


def advice_for(device_type: str) -> str:
    """Says how to get kernels for a device on which only the reference backend runs."""
    if device_type == "cpu":
        return _to_install("numba-cpu")
    if device_type != "cuda" or torch.version.hip:
        name = "ROCm" if device_type == "cuda" else _OTHER_GPUS.get(device_type, device_type)
        return f"snncore has no kernels for {name}, so only the loop runs there."
    # Advises CuPy where Triton is missing, or where its plugin has refused already.
    brings_triton = sys.platform == "linux" and _is_installed("triton")
    if brings_triton and not _is_installed("snn-triton"):
        return _to_install("triton")
    if _is_installed("snn-cupy"):
        return "Each reason names its cure."
    return _to_install(f"cupy-cuda{cuda_major()}")


def advice_for_backend(name: str) -> str:
    """Says how to get a backend that the user has named but not installed."""
    if name not in _PLUGINS:
        return "A backend comes with its plugin, which pip installs."
    extras = {"cupy": f"cupy-cuda{cuda_major()}", "numba": "numba-cpu"}
    return f"To get it, run {install_command(extras.get(name, name))}"


def _to_install(extra: str) -> str:
    return f"For kernels, run {install_command(extra)}"


def _is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))

"""Why CuPy cannot compile on this machine, and the cure."""

from importlib import metadata

import torch

from snn_cupy.settings import Settings
from snncore.plugin import architecture, cuda_major, describe, driver_problems, install_command

_BUILDS = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
_FIRST_OF_13 = 75  # The oldest architecture that CUDA 13 knows.


def _is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))


def installation_problems(settings: Settings) -> list[str]:
    install = install_command(f"cupy-cuda{cuda_major()}")
    builds = [build for build in _BUILDS if _is_installed(build)]
    if len(builds) > 1:
        return [
            f"{' and '.join(builds)} are both installed, and overwrite each other's files: run "
            f"pip uninstall {' '.join(builds)}, then {install}"
        ]
    try:
        from snn_cupy.compiler import compiler_version
    except Exception as error:
        return [f"CuPy does not import ({describe(error)}): run {install}"]
    try:
        version = compiler_version(settings.compiler)
    except Exception as error:
        cure = f"run {install}, or set SNN_CUPY_COMPILER=nvcc"
        if settings.compiler == "nvcc":
            cure = "put a CUDA toolkit's nvcc on PATH, or unset SNN_CUPY_COMPILER"
        cause = describe(error).partition("\n")[0]
        return [f"CuPy finds no {settings.compiler.upper()} ({cause}): {cure}"]
    if settings.compiler != "nvrtc" or not version.startswith("(13,"):
        return []
    cure = f"run pip uninstall cupy-cuda13x, then {install_command('cupy-cuda12')}"
    if torch.cuda.is_available() and (found := architecture(torch.device("cuda"))) < _FIRST_OF_13:
        return [f"NVRTC 13 cannot compile for sm_{found}: {cure}"]
    return driver_problems("NVRTC", 13, cure)

"""List versions and backends, and why any is unusable."""

import argparse
import os
import platform

import torch

import snncore
from snncore.backends.cache import cache_folder
from snncore.backends.contract import OPERATIONS, Request
from snncore.backends.discovery import installed
from snncore.backends.selection import Preference, first_accepting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(options: argparse.Namespace) -> int:
    python = platform.python_version()
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print(f"snncore {snncore.__version__}, torch {torch.__version__}, Python {python}")
    print(f"GPUs: {', '.join(gpus) or 'none'}")
    print(f"SNN_BACKEND: {os.environ.get('SNN_BACKEND') or 'not set (auto)'}")
    print(f"Kernel cache: {cache_folder()}")
    for name, entry in installed().items():
        print(f"\n{name} ({entry.origin}): {'usable' if entry.is_usable() else 'unusable'}")
        if backend := entry.backend:
            print(f"  priority: {backend.priority}")
            print(f"  dtypes: {', '.join(map(str, backend.dtypes)).replace('torch.', '')}")
        for device, problems in entry.problems().items():
            for line in [f"no, {problem}" for problem in problems] or ["yes"]:
                print(f"  runs on {device}: {line}")
    for device in ("cuda", "cpu") if gpus else ("cpu",):
        request = Request(torch.device(device), torch.float32, OPERATIONS)
        best = first_accepting(Preference("auto", "info"), request)
        is_slow = best is None or best.name == "reference"
        hint = ", a plain torch loop. The README says how to install kernels." * is_slow
        print(f"\nOn {device}, auto chooses {best and best.name}{hint}")
    return 0

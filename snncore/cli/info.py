"""List versions and backends, and why any is unusable."""

import argparse
import os
import platform

import torch

import snncore
from snncore.backends import cuda_driver
from snncore.backends.advice import advice_for, gpu_problems
from snncore.backends.cache import cache_folder
from snncore.backends.contract import OPERATIONS, Request
from snncore.backends.discovery import installed
from snncore.backends.selection import Preference, first_accepting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, since this command has no arguments."""


def run(options: argparse.Namespace) -> int:
    python = platform.python_version()
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_name(index) for index in range(count)]
    others = {"mps": torch.backends.mps.is_available(), "xpu": torch.xpu.is_available()}
    accelerators = [kind for kind, is_there in ({"cuda": gpus} | others).items() if is_there]
    gpus += [kind for kind, is_there in others.items() if is_there]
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
    if not torch.cuda.is_available() and cuda_driver.major_version():
        print(f"\nThere is an NVIDIA driver, but {gpu_problems()[0]}")
    for device in (*accelerators, "cpu"):
        request = Request(torch.device(device), torch.float32, OPERATIONS)
        best = first_accepting(Preference("auto", "info"), request)
        is_slow = best is None or best.name == "reference"
        hint = f", a plain torch loop. {advice_for(device)}" * is_slow
        print(f"\nOn {device}, auto chooses {best and best.name}{hint}")
    return 0

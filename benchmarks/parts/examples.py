"""The programs in examples/, run from start to end on a CPU, with a cold cache."""

import functools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from part import OURS, Job, Part, Setting, Subject

_FOLDER = Path(__file__).parents[2] / "examples"
COMMANDS = [
    "spoken_digits.py",
    "spoken_digits.py --recurrent",
    "spoken_digits.py --delays",
    "streaming_digits.py",
    "snntorch_loop.py",
    "mnist_conv.py",
    "mnist_conv.py --no-optimize",
]
_PRINTED = {"accuracy_percent": r"accuracy:? ([\d.]+)%", "epoch_s": r"per epoch: ([\d.]+) s"}


def _build(command: str, backend: str, setting: Setting) -> Subject:
    script, *options = command.split() + ["--epochs", "1"] * setting.is_smoke
    with tempfile.TemporaryDirectory() as folder:
        choices = {"SNN_BACKEND": backend, "SNN_CACHE_DIR": folder, "CUDA_VISIBLE_DEVICES": ""}
        started = time.perf_counter()
        printed = subprocess.check_output(
            [sys.executable, _FOLDER / script, *options],
            cwd=folder,
            env=os.environ | choices,
            text=True,
        )
        figures = {"total_s": time.perf_counter() - started}
    found = {field: re.findall(pattern, printed) for field, pattern in _PRINTED.items()}
    return Subject(None, figures=figures | {k: float(v[-1]) for k, v in found.items() if v})


_JOBS = [
    Job(command, name, functools.partial(_build, command, backend), is_peer=name != OURS)
    for command in COMMANDS
    for name, backend in {OURS: "numba", "reference": "reference"}.items()
    if name == OURS or command.startswith("spoken")
]
EXAMPLES = Part(_JOBS, lambda _: (), COMMANDS[-1:], ["numba"], device="cpu")

"""Write the forward and backward source that a backend generates. Needs no GPU."""

import argparse
from pathlib import Path

import torch

from snncore.backends.contract import RecurrentJob
from snncore.backends.discovery import missing_capabilities
from snncore.backends.general_path import step_job
from snncore.backends.selection import find
from snncore.cli import layers
from snncore.errors import BackendError
from snncore.nn.neuron import program_of
from snncore.tools.jobs import training_jobs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend")
    layers.add_arguments(parser, default_neuron="every built-in")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: the backend's first")
    parser.add_argument("--output", type=Path, help="a folder for one file a pass (default: print)")


def run(options: argparse.Namespace) -> int:
    entry = find(options.backend)
    if entry.backend is None:
        raise BackendError(f"{entry.name} is broken: {'; '.join(entry.failures)}")
    devices = entry.backend.devices or ("cpu", "cuda")
    if options.device not in (None, *devices):
        raise ValueError(f"--device is {options.device}, but {entry.name} runs on {list(devices)}")
    x, device = layers.meta_input(options), torch.device(options.device or devices[0])
    # All the layers first, so that a bad argument leaves no partial output.
    names = [options.neuron] if options.neuron else layers.BUILT_INS
    made = {name: layers.make_layer(name, options) for name in names}
    for layer in made.values():
        if missing := missing_capabilities(entry.backend, program_of(layer, x.dtype).operations):
            raise BackendError(f"{entry.name} cannot write this kernel: {missing[0]}. Try triton.")
    for name, layer in made.items():
        jobs = training_jobs(layers.as_asked(layer, options), x, device)
        for title, job in zip(("forward", "backward"), jobs, strict=True):
            if isinstance(job, RecurrentJob) and entry.backend.recurrent_refusals(job):
                job, title = step_job(job), f"{title}_step"  # The general path's kernel.
            if (source := entry.backend.source(job)) is None:
                raise BackendError(f"{entry.name} generates no source. Try triton, cupy or numba.")
            kind = "_recurrent" * options.recurrent
            stem = f"{name.rpartition(':')[2]}{kind}_{options.dtype}_{title}"
            if options.output is None:
                print(f"===== {stem} =====\n{source}")
            else:
                options.output.mkdir(parents=True, exist_ok=True)
                path = options.output / f"{stem}{entry.backend.source_suffix}"
                path.write_text(source)
                print(path)
    return 0

"""Chooses between a backend's persistent kernel and the general path, and builds that kernel."""

import dataclasses
import functools
from collections.abc import Iterator

import torch

from snncore.backends import selection
from snncore.backends.contract import MEMBERS, TAPS, Backend, Kernel, RecurrentJob, Request
from snncore.backends.cuda_driver import LaunchRefused
from snncore.backends.failures import summarize, warn_of_fallback
from snncore.backends.general_path import GeneralPath
from snncore.backends.lock import one_at_a_time
from snncore.backends.selection import Preference
from snncore.runtime.launch import build_kernel
from snncore.runtime.launch_spec import allows_tf32
from snncore.runtime.members import in_turn


def _candidates(preference: Preference, request: Request) -> Iterator[Backend]:
    """A backend that the user names keeps the call. `auto` looks on for a persistent kernel."""
    yield selection.choose(preference, request)
    if preference.names == ["auto"]:
        yield from list(selection.accepting(preference, request))[1:]


def find_persistent(
    job: RecurrentJob, preference: Preference, request: Request
) -> tuple[Backend | None, dict[str, list[str]]]:
    """The backend whose persistent kernel gets the job, and why those before it have none."""
    refused: dict[str, list[str]] = {}
    for backend in _candidates(preference, request):
        if job.taps and TAPS not in backend.operations:
            reasons = [f"it lacks the capability {TAPS!r}, for delays in a persistent kernel"]
        elif job.member_strides and MEMBERS not in backend.operations:
            reasons = [f"it lacks the capability {MEMBERS!r}, for several layers in one kernel"]
        elif not (reasons := backend.recurrent_refusals(job)):
            return backend, refused
        refused[backend.name] = reasons
    return None, refused


def build_recurrent(job: RecurrentJob, preference: Preference, request: Request) -> Kernel:
    """As `build_kernel`. Each run obeys torch's setting for TF32 at that time, as a matmul does."""
    if job.neurons == 0:
        return Kernel(lambda *_: None)

    @functools.cache
    def built(is_allowed: bool) -> Kernel:
        return _build(dataclasses.replace(job, allows_tf32=is_allowed), preference, request)

    def run(*arguments: object) -> None:
        built(allows_tf32(job.device)).run(*arguments)

    return Kernel(run, empty=built(allows_tf32(job.device)).empty)


def _build(job: RecurrentJob, preference: Preference, request: Request) -> Kernel:
    backend, _ = find_persistent(job, preference, request)
    build = functools.partial(build_kernel, preference=preference, request=request)

    @functools.cache
    def general_path() -> Kernel:
        if job.member_strides:
            return in_turn(job, functools.partial(_build, preference=preference, request=request))
        return Kernel(GeneralPath(job, build))

    if backend is None:
        return general_path()
    try:
        with one_at_a_time, torch.cuda.device(job.device if job.device.type == "cuda" else -1):
            persistent = backend.build(job)
    except Exception as error:
        _warn_of_general_path(backend, error)
        return general_path()

    def run(*arguments: object) -> None:
        try:
            persistent.run(*arguments)
        except LaunchRefused as error:  # This stream has only a part of the GPU. Another may not.
            _warn_of_general_path(backend, error)
            general_path().run(*arguments)

    return Kernel(run, empty=persistent.empty)


def _warn_of_general_path(backend: Backend, error: Exception) -> None:
    failure = {backend.name: [f"its persistent kernel cannot run: {summarize(error)}"]}
    warn_of_fallback("the general path for a recurrent layer", failure)

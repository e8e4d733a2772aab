"""Tells which jobs a test's calls give to their backend."""

from snncore.runtime import passes
from snncore.runtime.call_cache import CallCache


def note_jobs(monkeypatch):
    """Returns a list that gets each job. No call reuses the kernels of an earlier one."""
    found, build = [], passes.build_kernel

    def noting(job, *others):
        found.append(job)
        return build(job, *others)

    monkeypatch.setattr(passes, "build_kernel", noting)
    monkeypatch.setattr(CallCache, "get", lambda *_: None)
    return found

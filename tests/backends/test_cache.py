import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import snncore
from snncore.backends.cache import cache_folder
from snncore.plugin import cached_kernel
from snncore.testing import training_jobs

JOB, _ = training_jobs(snncore.IF(), torch.empty(2, 3, device="meta"), torch.device("cpu"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(source="source", options=(), binary=b"new", job=None):
    """With a plan of its own it finds nothing in memory, as in a new process."""
    job = job or replace(JOB, plan=replace(JOB.plan))
    return cached_kernel(job, source, options, lambda: binary, lambda stored: stored)


def test_keyed_by_source_and_options(folder):
    assert fetch(binary=b"first") == fetch() == b"first"
    assert fetch(source="other") == fetch(options=("-O0",)) == b"new"
    assert {path.read_text() for path in folder.glob("*.txt")} == {"source", "other"}


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"],
    ids=["empty", "cut", "changed"],
)
def test_corrupt_entry_is_rebuilt(folder, damage):
    fetch(binary=b"first")
    (entry,) = folder.glob("*.bin")
    entry.write_bytes(damage(entry.read_bytes()))
    assert fetch(binary=b"second") == fetch() == b"second"


def test_folder_that_cannot_be_made(folder):
    folder.write_text("a file in the way")
    assert fetch() == b"new"


def test_read_only_folder_is_still_read(folder, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError("read-only")

    fetch(binary=b"first")
    monkeypatch.setattr(os, "open", refuse)  # File modes would not stop a test run as root.
    assert (fetch(), fetch(source="other")) == (b"first", b"new")
    assert len(list(folder.iterdir())) == 2


def test_threads_compile_once(folder):
    job = replace(JOB, plan=replace(JOB.plan))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda i: fetch(binary=bytes([i]), job=job), range(8)))) == 1


def test_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("SNN_CACHE_DIR")
    for variable in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert cache_folder() == tmp_path / "snncore"

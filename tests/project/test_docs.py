"""Every link in the manual leads somewhere, and every block of code runs, as do released ones.

Run this file to store a release's blocks.
"""

import re
import runpy
import shlex
import subprocess
import sys
import textwrap
import tomllib
import types
from pathlib import Path, PureWindowsPath

import pytest
import torch

import pairwise
import real_peers
import snncore
from distributed_ranks import torchrun
from snncore import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
TORCHRUN_LINES = [line for page in PAGES for line in re.findall("torchrun --.*", page.read_text())]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert page == PAGES[0] or f"({page.relative_to(ROOT).as_posix()}" in PAGES[0].read_text()


def run_command(line):
    """Those that would install, or start this suite, only resolve what they would do."""
    program, *arguments = shlex.split(line, comments=True)
    if program == "snncore":
        assert cli.main(arguments) == 0
    elif program == "make":
        subprocess.run([program, "--dry-run", *arguments], cwd=ROOT, check=True)
    elif program == "pip":
        offline = ["--dry-run", "--no-index", "--no-deps", "--no-build-isolation"]
        subprocess.run([sys.executable, "-m", "pip", *arguments, *offline], cwd=ROOT, check=True)
    else:
        assert line in TORCHRUN_LINES


def check_windows_commands(block):
    """They name files that exist, and snncore's own command runs."""
    files = re.findall(r"\S+\.(?:txt|py)\b", block)
    assert files
    assert all((ROOT / PureWindowsPath(file).as_posix()).is_file() for file in files)
    for command in re.findall(r"-m (snncore .*)", block):
        run_command(command)


@pytest.mark.parametrize("line", [pytest.param(t, marks=pairwise.marks()) for t in TORCHRUN_LINES])
def test_torchrun(line, fast_auto):
    _, _, _, wanted, script, *arguments = shlex.split(line)
    processes = min(int(wanted), torch.cuda.device_count() or 2)
    printed = torchrun(processes, ROOT / script, *arguments)
    ((accuracy, count),) = re.findall(r"accuracy ([0-9.]+)%.* (\d) process", printed)
    assert (float(accuracy) > 80, int(count)) == (True, processes)


def run_diff(block, namespace):
    def side(left_out):
        return "\n".join(line[1:] for line in block.splitlines() if not line.startswith(left_out))

    is_old = "clock_driven" in block
    with real_peers.spikingjelly(*real_peers.EVERY_API[0 if is_old else -1]):
        exec(side("+"), dict(namespace))
        exec(side("-"), namespace)


def blocks_of(text):
    """Returns the language and the code of each block."""
    return [
        (language, block if language == "diff" else textwrap.dedent(block))
        for _, language, block in BLOCK.findall(text)
    ]


def examples():
    """Yields the blocks of each page, and those of released pages that have changed since.

    A block may use the names of those before it, so a released page runs up to its last change.
    """
    current = {page.relative_to(ROOT).as_posix(): blocks_of(page.read_text()) for page in PAGES}
    yield from (pytest.param(blocks, id=name) for name, blocks in current.items() if blocks)
    tested = {block for blocks in current.values() for block in blocks}
    for manual in sorted(ROOT.glob("tests/stored/*/manual.md")):
        for page in manual.read_text().split("\n## ")[1:]:
            blocks = blocks_of(page)
            while blocks and blocks[-1] in tested:
                blocks.pop()
            if blocks:
                yield pytest.param(blocks, id=f"{manual.parent.name}/{page.split()[0]}")


@pytest.mark.parametrize("blocks", [*examples()])
@pytest.mark.parametrize("first", ["planned", pytest.param("numba", marks=pytest.mark.long)])
def test_blocks(blocks, first, quick_kernels, monkeypatch, tmp_path):
    if not torch.cuda.is_available():  # A user gets Numba there, never Triton's slow interpreter.
        monkeypatch.setenv("SNN_BACKEND", f"{first},reference")
    monkeypatch.chdir(tmp_path)
    # Dynamo imports the module of each function that it meets, and remembers it by its name.
    page = types.ModuleType(f"manual_{tmp_path.name}")
    monkeypatch.setitem(sys.modules, page.__name__, page)
    namespace = vars(page)
    runners = {
        "python": lambda block: exec(block, namespace),
        "diff": lambda block: run_diff(block, namespace),
        "sh": lambda block: list(map(run_command, block.splitlines())),
        "bat": check_windows_commands,
        "toml": tomllib.loads,
        "text": str,  # A diagram or an outline.
    }
    for language, block in blocks:
        runners[language](block)


def test_the_plots_are_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["plots.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "docs" / "plots.py"), run_name="__main__")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["neurons.png", "surrogates.png"]


def write(path):
    lines = ["The code of this release's manual, page by page."]
    for page in PAGES:
        blocks = [f"```{kind}\n{code}```" for kind, code in blocks_of(page.read_text())]
        blocks = [each for each in blocks if re.match("```(python|diff|sh\nsnncore )", each)]
        lines += [f"## {page.name}", *blocks] if blocks and page.stem != "contributing" else []
    with path.open("x") as file:
        print(*lines, sep="\n\n", file=file)


if __name__ == "__main__":
    write(ROOT / "tests" / "stored" / snncore.__version__ / "manual.md")

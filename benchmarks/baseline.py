"""Makes another checkout of snncore importable beside this one, under another name."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

NAME = "snnother"
SUFFIX = " (baseline)"  # Of its contenders' names.


def _renamed(text: str) -> str:
    return text.replace("snncore", NAME).replace("snn_", f"{NAME}_")


@contextlib.contextmanager
def importable(checkout: Path) -> Iterator[None]:
    """Puts a renamed copy of the library and its plugins on the path, which workers inherit."""
    plugins = [folder / folder.name for folder in checkout.glob("plugins/snn_*")]
    with tempfile.TemporaryDirectory() as folder:
        for package in (checkout / "snncore", *plugins):
            for path in (*package.rglob("*.py"), *package.rglob("*.cuh")):
                copy = Path(folder, _renamed(str(path.relative_to(package.parent))))
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(_renamed(path.read_text()))
        (info := Path(folder, f"{NAME}-0.dist-info")).mkdir()
        (info / "METADATA").write_text(f"Name: {NAME}\nVersion: 0\n")
        points = [f"{each.name.removeprefix('snn_')} = {_renamed(each.name)}" for each in plugins]
        (info / "entry_points.txt").write_text("\n".join([f"[{NAME}]", *points, ""]))
        sys.path.append(folder)
        try:
            yield
        finally:
            sys.path.remove(folder)

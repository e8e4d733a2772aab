import shutil
from pathlib import Path

from snn_triton import toolchain


def test_a_change_to_any_file_changes_the_cache_key(tmp_path, monkeypatch):
    """A kernel's own source lacks the functions that it calls."""
    copy = shutil.copytree(Path(toolchain.__file__).parent, tmp_path / "copy")
    monkeypatch.setattr(toolchain, "__file__", str(copy / "toolchain.py"))
    files, digests = [*copy.glob("*.py")], {toolchain._digest.__wrapped__()}
    for file in files:
        file.write_text(file.read_text() + "\n")
        digests.add(toolchain._digest.__wrapped__())
    assert len(digests) == 1 + len(files) > 1

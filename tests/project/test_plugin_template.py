"""The template as an outsider ships it: built into a wheel, installed, and checked."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from compiled_models import slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    shutil.copytree(ROOT / "examples" / "plugin_template", folder / "source")
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-index", "--no-deps"]
    build = ["wheel", *offline, "--no-build-isolation", "-w", folder, folder / "source"]
    subprocess.run(pip + build, check=True)
    (wheel,) = folder.glob("snn_numpy-*.whl")
    subprocess.run([*pip, "install", *offline, "--target", folder / "site", wheel], check=True)
    return folder / "site"


def python(site, *arguments, **variables):
    path = os.pathsep.join([str(site), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, **variables}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_is_selected_through_the_environment(site):
    program = """
import torch, snncore
layer, x = snncore.IF(), torch.ones(2, 3)
print(snncore.explain(layer, x).backend, layer(x).sum().item())
"""
    assert python(site, "-c", program, SNN_BACKEND="numpy").stdout == "numpy 6.0\n"


@slow
def test_passes_the_suite(site):
    result = python(site, "-m", "snncore", "check", "numpy")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"numpy on cpu: 3\d\d passed, 0 failed", result.stdout)
    declined = [line for line in result.stdout.splitlines() if line.startswith("declined")]
    assert all("bfloat16" in line for line in declined)


@pytest.mark.parametrize(
    ("right", "wrong", "match"),
    [
        ('"le": np.less_equal', '"le": np.less', "surrogate[ATan"),
        ("load(job.checkpoints if first else ()", "load(()", "odd_sizes[17]"),
        ("rows * series.row_stride", "rows * job.row", "input_layout"),
    ],
)
@pytest.mark.thinned
def test_a_wrong_backend_fails_the_suite(site, tmp_path, right, wrong, match):
    broken = shutil.copytree(site, tmp_path / "site", ignore=shutil.ignore_patterns("*.pyc"))
    module = broken / "snn_numpy.py"
    module.write_text(module.read_text().replace(right, wrong))
    result = python(broken, "-m", "snncore", "check", "numpy", "--match", match)
    assert result.returncode == 1
    assert "failed   " + match in result.stdout


def test_plugins_import_only_the_contract():
    sources = [*ROOT.glob("plugins/*/snn_*/*.py"), *ROOT.glob("examples/plugin_template/*.py")]
    pattern = re.compile(r"^\s*(?:from|import) (snncore\S*)", re.MULTILINE)
    assert {name for path in sources for name in pattern.findall(path.read_text())} == {
        "snncore.plugin"
    }

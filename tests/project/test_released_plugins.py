"""The plugins and the template of each release, as stored/ has them, still work on this core.

Run this file to add a release's.
"""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import snncore

ROOT = Path(__file__).parents[2]
ARCHIVES = sorted(ROOT.glob("tests/stored/*/plugins.tar.gz"))
PROGRAM = """
import json, re, sys, torch, snncore, snncore.testing
from snncore.backends.discovery import installed
from snncore.testing.inputs import gated, gated_params

site, pattern, devices = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
layer = snncore.Neuron(gated, gated_params(device="cpu", dtype=torch.float32), inputs=3)
x, report = torch.empty(20, 8, device="meta"), {}
for name, device in devices.items():
    backend = installed()[name].backend
    assert sys.modules[type(backend).__module__].__file__.startswith(site)
    cases = [case for case in snncore.testing.cases() if device and re.search(pattern, case.name)]
    cases = [case for case in cases if name != "numpy" or "bfloat16" not in case.name]
    for case in cases:
        case.run(name, device)
    jobs = snncore.testing.training_jobs(snncore.PLIF(), x, torch.device("cuda"))
    refused = snncore.explain(layer, torch.empty(2, 3, device=device or "cpu")).refused
    report[name] = len(cases), all(map(backend.source, jobs)), refused.get(name, [])
print(json.dumps(report))
"""
QUICK = r"user_neuron\[float32, \(35|^lengths\[float32, 5|strict|recurrent_states\[float32"
WIDER = r"built_in\[(LIF|Izh).*32|user_neuron|odd_sizes|input_layout|^lengths|strict|gradient_of"
WIDER += r"|recurrent_(states|lengths)"
DEVICES = [{"triton": "cpu", "cupy": None, "numba": "cpu", "numpy": "cpu"}]
if torch.cuda.is_available():  # Each compiles for minutes, so they run side by side.
    DEVICES = [{"triton": "cuda", "numpy": "cpu"}, {"cupy": "cuda"}, {"numba": "cuda"}]


def is_todays(path):
    """The rest of the suite then tests the same code."""
    with tarfile.open(path) as archive:
        files = {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}
    today = {name: ROOT / "plugins" / name.split("/")[0] / name for name in files if "/" in name}
    return all(file.is_file() and file.read_bytes() == files[name] for name, file in today.items())


@pytest.mark.parametrize("devices", DEVICES, ids=" ".join)
@pytest.mark.parametrize(
    "archive",
    [pytest.param(x, marks=[pytest.mark.long] * is_todays(x), id=x.parent.name) for x in ARCHIVES],
)
@pytest.mark.parametrize(
    "pattern", [QUICK, pytest.param("", marks=pytest.mark.long)], ids=["some", "all"]
)
def test_they_run_what_they_ran_and_refuse_the_rest_by_name(archive, pattern, devices, tmp_path):
    subprocess.run(["tar", "-xzf", archive, "-C", tmp_path], check=True)
    # The other three take the place of today's, whose entry points then lead to them.
    (info := tmp_path / "snn_numpy-0.1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: snn-numpy\nVersion: 0.1\n")
    (info / "entry_points.txt").write_text("[snncore]\nnumpy = snn_numpy\n")
    if torch.cuda.is_available():
        pattern = pattern and WIDER
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-c", PROGRAM, str(tmp_path), pattern, json.dumps(devices)]
    report = json.loads(subprocess.check_output(command, env=environment))
    has_one_input = archive.parent.name == "0.4.0"
    for name, (passed, has_source, refused) in report.items():
        assert passed >= 3 or devices[name] is None
        assert has_source == (name != "numpy")
        assert any("lacks the capability 'inputs'" in reason for reason in refused) == has_one_input
    assert list(report) == list(devices)


def write(path):
    def without_caches(member):
        return None if "__pycache__" in member.name else member

    with tarfile.open(path, "x:gz") as archive:
        for part in (
            *ROOT.glob("plugins/*/snn_*/"),
            ROOT / "examples/plugin_template/snn_numpy.py",
        ):
            if part.suffix != ".egg-info":
                archive.add(part, part.name, filter=without_caches)


if __name__ == "__main__":
    write(ROOT / "tests" / "stored" / snncore.__version__ / "plugins.tar.gz")

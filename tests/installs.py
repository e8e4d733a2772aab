"""Installs snncore in each documented way, into a new environment outside the checkout, and trains.

`make test-installs` runs it. It needs the network, and about a minute and a gigabyte for each.
"""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PLUGINS = ("triton", "cupy", "numba")
JOB = """
import importlib.util, os, sys, torch
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
import snncore
from torch import nn
from snncore.backends.discovery import installed
from snncore.compat.spikingjelly import neuron

assert snncore.__file__.startswith(sys.prefix)
name = sys.argv[1]
assert set(installed()) == {name, "reference"}, installed()
if not torch.cuda.is_available() and name == "cupy":  # It has kernels only for a GPU.
    from snncore.testing import training_jobs
    jobs = training_jobs(snncore.LIF(), torch.empty(4, 8, device="meta"), torch.device("cuda"))
    assert all("__global__" in installed()[name].backend.source(job) for job in jobs)
    name = "reference"
device = "cuda" if torch.cuda.is_available() and name != "reference" else "cpu"
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), snncore.PLIF(), nn.Linear(16, 16), neuron.MultiStepIFNode())
net.to(device)
x, losses = 4 * torch.randn(4, 8, 8, device=device), []
optimizer = torch.optim.Adam(net.parameters(), 0.05)
assert snncore.explain(net[1], x).backend == name, snncore.explain(net[1], x)
for _ in range(15):
    optimizer.zero_grad()
    losses.append((net(x) - 1).square().mean())
    losses[-1].backward()
    optimizer.step()
    snncore.reset(net)
assert losses[-1] < losses[0] / 2, losses
print(f"trained on {name}")
if importlib.util.find_spec("nir"):
    snncore.from_nir(snncore.to_nir(net, x, dt=1e-3), dt=1e-3)(x.cpu())
if importlib.util.find_spec("onnxscript"):
    torch.onnx.export(net[:3].eval(), (x,), "net.onnx")
if importlib.util.find_spec("matplotlib"):
    with snncore.monitor(net, record=True) as monitor:
        net(x)
    monitor.plot()
"""


def ways():
    """The arguments of pip, and the backend that they bring. A CPU torch brings no Triton."""
    wheels, git = ["--find-links", str(ROOT / "dist")], f"git+{ROOT.as_uri()}"
    yield [*wheels, "snncore"], "reference"
    for extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]:
        name = extra.partition("-")[0]
        given = [*wheels, f"snncore[{extra}]", *["triton"] * (name == "triton")]
        yield given, name if name in PLUGINS else "reference"
    yield [git, f"{git}#subdirectory=plugins/snn_triton", "triton"], "triton"
    for plugin in PLUGINS:
        sources = [*ROOT.glob("dist/snncore-*.tar.gz"), *ROOT.glob(f"dist/snn_{plugin}-*.tar.gz")]
        yield [*map(str, sources), *["triton"] * (plugin == "triton")], plugin


def main():
    for arguments, backend in ways():
        print("pip install", *arguments, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            programs = Path(folder, "bin")
            constraints = ["-c", ROOT / "requirements" / "constraints.txt"]
            for command in (
                [sys.executable, "-m", "venv", folder],
                [programs / "pip", "install", "-q", *constraints, *arguments],
                [programs / "pip", "check"],
                [programs / "snncore", "info"],
                [programs / "python", "-c", JOB, backend],
            ):
                subprocess.run(command, cwd=folder, check=True)


if __name__ == "__main__":
    main()

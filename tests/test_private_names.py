"""torch's private names are all in `_torch.py`, and snncore outlives the loss of any one."""

import ast
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pairwise

ROOT = Path(__file__).parents[1]
SOURCES = [*ROOT.glob("snncore/**/*.py"), *ROOT.glob("plugins/*/snn_*/*.py")]
HOME = ROOT / "snncore" / "_torch.py"
OF_PYTHON = {"_make", "_replace", "_fields", "_reconstructor", "_reconstruct", "_getframe"}
IN_2_8 = "cuda_cudaCachingAllocator_set_allocator_settings"


def test_no_other_file_uses_one():
    used, own = set(), set()
    for path in set(SOURCES) - {HOME}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                (own if isinstance(node.ctx, ast.Store) else used).add(node.attr)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                own.add(node.id)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
                assert not any(re.match(r"\.?torch\b.*\._", found) for found in paths), path
    assert {name for name in used - own if re.match("_[^_]", name)} <= OF_PYTHON


def test_no_function_replaces_a_global():
    """Compiled code would not notice, since `drop_guards_on_own_code` trusts them all."""
    nodes = ((path, node) for path in SOURCES for node in ast.walk(ast.parse(path.read_text())))
    assert not [path for path, node in nodes if isinstance(node, ast.Global)]


# It imports torch once, and then snncore in a new process for each set of names to hide.
PROGRAM = """
import copy, os, pkgutil, sys, warnings
import torch, torch._dynamo

def work():
    import snncore
    from snncore.compat.spikingjelly import layer, neuron
    from snncore.backends import discovery, reference

    class Planned(reference.ReferenceBackend):
        name = "planned"

    discovery.installed()["planned"] = discovery.Installed("planned", "a test", Planned())
    os.environ["SNN_BACKEND"] = "planned"
    norm = layer.SeqToANNContainer(torch.nn.BatchNorm1d(8))
    node, last = neuron.MultiStepLIFNode(v_threshold=0.3), snncore.PLIF(stateful=True)
    model = torch.nn.Sequential(norm, node, torch.nn.Linear(8, 8), last).double()
    x = torch.randn(3, 4, 8, dtype=torch.float64, requires_grad=True)

    def trained(model):
        with snncore.packed_spikes():
            loss = model(x).sum() + model[1].v_seq.sum()
        return torch.autograd.grad(loss + model[3].carried_state["v"].sgn().sum(), x)[0]

    fused = trained(snncore.optimize(copy.deepcopy(model), x))
    with snncore.use_backend("reference"):
        torch.testing.assert_close(fused, trained(model))
    assert torch.equal(snncore.unpack(snncore.pack(x > 0)), x > 0)

for hidden in sys.argv[1:]:
    if not os.fork():
        resolve = pkgutil.resolve_name
        pkgutil.resolve_name = lambda path: resolve("absent" if path in hidden.split() else path)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            work()
        print([str(w.message) for w in caught if w.category is RuntimeWarning], flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, hidden
"""
TEXT = HOME.read_text()
NEEDED = re.findall(r'(?:_needed|_attribute|_or_assumed)\(\s*"(torch[\w.:]+)"', TEXT)
REPLACEABLE = re.findall(r'(?:_or_public|_find)\(\s*"(torch[\w.:]+)"', TEXT)
REPLACEABLE.append("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
ONE_FOR_EACH_FEATURE = ["_is_fwd_grad_enabled", "_has_storage", "_modes", "_dispatch_stack"]


def warnings_without(*groups):
    command = [sys.executable, "-c", PROGRAM, *groups]
    return map(ast.literal_eval, subprocess.check_output(command, text=True).splitlines())


@pytest.mark.parametrize(
    "endings",
    [
        ONE_FOR_EACH_FEATURE[:1],
        pytest.param(ONE_FOR_EACH_FEATURE[1:], marks=pairwise.marks()),
        pytest.param([""], marks=pytest.mark.long),
    ],
)
def test_a_missing_name_is_replaced_in_silence_or_named_once_for_each_feature(endings):
    needed = [path for path in NEEDED if path.endswith(tuple(endings))]
    assert len(needed) >= len(endings)
    silent, *others = warnings_without(" ".join(REPLACEABLE), *needed)
    assert silent == []
    for path, messages in zip(needed, others, strict=True):
        assert 0 < len(messages) == len(set(messages)), path
        assert all(f"lacks {path.replace(':', '.')}, so" in message for message in messages)


def test_this_torch_has_each_name():
    """A misspelt one would give way to its fallback in silence."""
    for path in (*NEEDED, *REPLACEABLE):
        if torch.__version__ < "2.9":
            path = path.replace("is_fx_symbolic_tracing", "is_fx_tracing")
            path = path.replace("accelerator_setAllocatorSettings", IN_2_8)
        assert "cuda" in path.lower() or pkgutil.resolve_name(path) is not None


def test_a_name_that_is_really_gone():
    program = "import torch; del torch._C._is_alias_of; import snncore; x = torch.ones(2)\n"
    program += (
        "assert snncore._torch.share_memory(x, x[1:]) > snncore._torch.share_memory(x, x + 0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

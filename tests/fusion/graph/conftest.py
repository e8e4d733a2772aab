import pytest
import torch

from snncore.fusion import layouts


@pytest.fixture(autouse=True)
def _fresh_compiler(quick_kernels):
    """The tests' models share their code, and Dynamo limits the graphs of one function."""
    torch.compiler.reset()


@pytest.fixture
def channels_last(monkeypatch):
    monkeypatch.setattr(layouts, "channels_last_pays", lambda x: True)

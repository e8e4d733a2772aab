import pytest
import snntorch


@pytest.fixture(autouse=True)
def _own_instances(monkeypatch):
    """snnTorch's `utils.reset` would reach the neurons of every earlier test."""
    monkeypatch.setattr(snntorch.SpikingNeuron, "instances", [])

import pytest
import torch


@pytest.fixture
def float64():
    """Two ways to round an equation then flip no spike."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)

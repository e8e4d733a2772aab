"""Marks for tests of what only some versions of torch have."""

import pytest
import torch

LIFTS_LOOPS = torch.__version__ >= "2.11"
has_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch has dropped jit.trace")

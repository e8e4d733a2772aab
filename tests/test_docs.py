import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere_and_examples_run(page, monkeypatch):
    if not torch.cuda.is_available():  # What a user gets there, and not Triton's slow interpreter.
        monkeypatch.setenv("SNN_BACKEND", "numba,reference")
    text = page.read_text()
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / link).exists(), link
    namespace = {"__name__": page.stem}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(block, namespace)

"""An extension for mkdocstrings, which shows doctests as code only under the title "Examples"."""

import re
from typing import Any

import griffe


class DoctestExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)

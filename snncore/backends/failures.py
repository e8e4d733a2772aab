"""Reports a compiler's failure in one line. Its whole output goes to the log."""

import logging
import re
import traceback

from snncore.backends.selection import list_reasons, warn_once

_CAUSE = re.compile(r"\b(fatal|error)\s*:", re.IGNORECASE)
_WHERE = "The whole output is in the log of 'snncore', at the level INFO."
_PATHS_AND_NUMBERS = re.compile(r"\S*[/\\]\S*|\d+")
_first_of_its_kind: dict[str, str] = {}


def summarize(error: Exception) -> str:
    logging.getLogger("snncore").info("%s", "".join(traceback.format_exception(error)))
    lines = str(error).strip().splitlines() or [""]
    cause = next((line for line in lines[1:] if _CAUSE.search(line)), lines[0])
    return f"{type(error).__name__}: {cause.strip():.200}"


def warn_of_fallback(fallback: str, failures: dict[str, list[str]]) -> None:
    """Warns once for each cause, though a compiler names another file and line for each kernel."""
    message = f"snncore fell back to {fallback}:{list_reasons(failures)}\n{_WHERE}"
    warn_once(_first_of_its_kind.setdefault(_PATHS_AND_NUMBERS.sub("", message), message))

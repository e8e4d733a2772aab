"""Writes the kernels that pack and unpack spikes, for a CUDA thread or a CPU's range of bytes."""

import textwrap

from snncore.plugin import Pack, Source, Unpack

_PACK = """\
byte, is_wrong = 0, False
for place in range(8):
    word = words[at * 8 + place] if at * 8 + place < count else 0
    fired = (word & {magnitude}) != 0
    byte |= fired << place
    is_wrong |= fired & (word != {one})
bits[at] = byte
if {checked} and is_wrong:
    invalid[0] = 1
"""
_UNPACK = """\
byte = bits[at]
for place in range(8):
    if at * 8 + place < count:
        words[at * 8 + place] = (byte >> place & 1) * {one}
"""


def byte_count(task: Pack | Unpack) -> int:
    return (task.count + 7) // 8


def packing_source(task: Pack | Unpack) -> Source:
    is_pack = isinstance(task, Pack)
    parameters: tuple[str, ...] = ("words", "bits", "invalid") if is_pack else ("bits", "words")
    parameters += ("count",)
    header = "at = cuda.grid(1)\nif at * 8 < count:\n"
    if task.device.type == "cpu":
        parameters, header = (*parameters, "first", "last"), "for at in range(first, last):\n"
    body = header + textwrap.indent((_PACK if is_pack else _UNPACK).format(**vars(task)), "    ")
    text = f"def {task.operation}({', '.join(parameters)}):\n{textwrap.indent(body, '    ')}"
    return Source(text, task.operation, parameters, (task.count,), wide=True)

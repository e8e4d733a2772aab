"""Writes the kernels that pack and unpack spikes, for a CUDA thread or a CPU's range of bytes."""

import textwrap

from snncore.plugin import Pack, Source, Unpack

THREADS = 256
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
# On a GPU, neighbouring threads must write neighbouring words.
_UNPACK_ON_A_GPU = f"""\
first = cuda.blockIdx.x * {8 * THREADS} + cuda.threadIdx.x
for turn in range(8):
    at = first + turn * {THREADS}
    if at < count:
        words[at] = (bits[at >> 3] >> (at & 7) & 1) * {{one}}
"""


def byte_count(task: Pack | Unpack) -> int:
    return (task.count + 7) // 8


def packing_source(task: Pack | Unpack) -> Source:
    is_pack = isinstance(task, Pack)
    parameters = [*(("words", "bits", "invalid") if is_pack else ("bits", "words")), "count"]
    if task.device.type == "cpu":
        parameters += ["first", "last"]
        body = "for at in range(first, last):\n" + _indent(_PACK if is_pack else _UNPACK)
    elif is_pack:
        body = "at = cuda.grid(1)\nif at * 8 < count:\n" + _indent(_PACK)
    else:
        body = _UNPACK_ON_A_GPU
    text = f"def {task.operation}({', '.join(parameters)}):\n{_indent(body.format(**vars(task)))}"
    return Source(text, task.operation, tuple(parameters), (task.count,), wide=True)


def _indent(lines: str) -> str:
    return textwrap.indent(lines, "    ")

"""Tells a step's matrix products from its other kernels, and prints profiles."""

import math
import re

from part import RATIOS, Figures, Row

_SHOWN = 30
# The products of cuBLAS, cuDNN, torch's depthwise convolutions, Inductor's templates and snncore.
_PRODUCT = re.compile(
    r"gemm|gemv|nvjet|xmma|splitKreduce|fprop|dgrad|wgrad|winograd|convolve|conv\dd|convFwd|convBwd"
    r"|conv_depthwise|^triton_tem_|^\w*(matmul|product)\w*$",
    re.IGNORECASE,
)
# These only move or prepare data, though they may be named after the product that they serve.
_HELPER = re.compile(
    r"nchwToNhwc|nhwcToNchw|AddPadding|convertTensor|tensorTransform|transpose_|init_device_workspace"
    r"|^triton_(poi|red|per|for)_",
    re.IGNORECASE,
)


def is_product(kernel: str) -> bool:
    return bool(_PRODUCT.search(kernel)) and not _HELPER.search(kernel)


def _profile(title: str, row: Row) -> list[str]:
    times = {"wall": "us", "GPU": "gpu_us", "products": "products_us"}
    facts = [f"{name} {row.get(field, math.nan) / 1000:.2f} ms" for name, field in times.items()]
    facts += [f"{field} {row[field]:.1f}" for field in row if field.endswith(("_s", "_gib"))]
    lines = [f"## {title}", ", ".join(facts), row.get("failed", ""), row.get("traceback", "")]
    kernels = {name: each for name, each in row.get("kernels", {}).items() if each[1]}
    for name, (calls, us) in [*kernels.items()][:_SHOWN]:
        lines.append(f"{us:8.0f} us {calls:4} x {'P' if is_product(name) else ' '} {name[:170]}")
    if rest := [*kernels.values()][_SHOWN:]:
        lines.append(
            f"{sum(us for _, us in rest):8.0f} us {sum(n for n, _ in rest):4} x   the rest"
        )
    return [*filter(None, lines + row.get("log", [])), ""]


def as_text(figures: Figures) -> str:
    """Gives each job's times, longest kernels and log, or its traceback. P marks a product."""
    return "\n".join(
        line
        for case, rows in figures.rows.items()
        for name, row in rows.items()
        if name != RATIOS
        for line in _profile(f"{case}, {name}", row)
    )

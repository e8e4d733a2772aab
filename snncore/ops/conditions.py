"""What rules fusion out."""

from torch.compiler import is_compiling

from snncore import _torch


def must_run_plain() -> bool:
    """Whether a compiler, a tracer or a transform must see the model as it is."""
    return is_compiling() or bool(
        _torch.FUSION.is_off()
        or _torch.is_tracing()
        or _torch.is_fx_tracing()
        or _torch.dispatch_mode_count() > 0
        or _torch.is_transformed()
    )

"""The passes in their order."""

from collections.abc import Callable

from torch.fx import Graph

from snncore.compiler.passes import (
    attention,
    biases,
    gradient_layout,
    in_place,
    kept_tensors,
    layout,
    norms,
    numbers,
    pooled_spikes,
    pools,
    repeats,
    scans,
    shortcuts,
    spike_products,
    stems,
)
from snncore.compiler.passes.monitors import Monitors


def passes(monitors: Monitors, channels_last: bool) -> dict[str, Callable[[Graph], int]]:
    """Each name says what the pass counts, as the log shows it."""
    return {
        # These prepare the graph.
        "in-place operations made out of place": in_place.rewrite,
        "unread final states dropped": scans.rewrite,
        "changing numbers made tensors": numbers.rewrite,
        "returned spikes measured after the run": monitors.leave_returned_spikes,
        "repeated images convolved once": repeats.rewrite,
        # These add parts to a neuron's block.
        "biases left to BatchNorm": biases.rewrite,
        "BatchNorms fused": norms.rewrite,
        "neurons that count their spikes": monitors.count_in_kernels,
        "shortcuts added by their neuron": shortcuts.rewrite,
        "neurons that pool their spikes": pooled_spikes.rewrite,
        # These choose kernels and layouts for the rest.
        "other max-poolings with no indices": pools.rewrite,
        "products of attention with no copies": attention.rewrite,
        "products with spikes on tensor cores": spike_products.rewrite,
        **({"first convolutions on patches": stems.rewrite} if channels_last else {}),
        "convolutions channels-last": layout.rewrite if channels_last else layout.restore,
        # These hide the rewrites from the user's code.
        "gradients given their tensor's layout": gradient_layout.rewrite,
        "copies for a neuron to keep": kept_tensors.rewrite,
        "measurements returned": monitors.add_outputs,
    }

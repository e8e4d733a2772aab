"""The passes in their order."""

from collections.abc import Callable

from torch.fx import Graph

from snncore.compiler.passes import (
    attention,
    biases,
    counts,
    filters,
    gradient_layout,
    hidden_work,
    in_place,
    kept_tensors,
    layout,
    norms,
    numbers,
    other_norms,
    pooled_spikes,
    pools,
    repeats,
    scans,
    shortcuts,
    sizes,
    spike_products,
    stems,
)
from snncore.compiler.passes.joining import inputs, outputs
from snncore.compiler.passes.monitors import Monitors
from snncore.compiler.passes.regions import finding


def passes(monitors: Monitors, channels_last: bool) -> dict[str, Callable[[Graph], int]]:
    """Each name says what the pass counts, as the log shows it."""
    return {
        # These prepare the graph.
        "idle casts and dropouts removed": hidden_work.remove_idle,
        "sizes read from the inputs": sizes.rewrite,
        "in-place operations made out of place": in_place.rewrite,
        "unread final states dropped": scans.rewrite,
        "changing numbers made tensors": numbers.rewrite,
        "returned spikes measured after the run": monitors.leave_returned_spikes,
        "repeated images convolved once": repeats.rewrite,
        # These add parts to a neuron's block.
        "filters that share a neuron's kernel": filters.rewrite,
        "biases left to BatchNorm": biases.rewrite,
        "nodes for the work inside layers": hidden_work.rewrite,
        "operations joined to a neuron's input": inputs.rewrite_ahead_of_norms,
        "counts of batches added at once": counts.rewrite,
        "BatchNorms fused": norms.rewrite,
        "other norms written out": other_norms.rewrite,
        "neurons that count their spikes": monitors.count_in_kernels,
        "further operations joined to an input": inputs.rewrite,
        "operations joined to a neuron's output": outputs.rewrite,
        "shortcuts added by their neuron": shortcuts.rewrite,
        "neurons that pool their spikes": pooled_spikes.rewrite,
        "outputs stored in 16 bits": outputs.store_narrower,
        # These choose kernels and layouts for the rest.
        "other max-poolings with no indices": pools.rewrite,
        "products of attention with no copies": attention.rewrite,
        "products with spikes on tensor cores": spike_products.rewrite,
        **({"first convolutions on patches": stems.rewrite} if channels_last else {}),
        "convolutions channels-last": layout.rewrite if channels_last else layout.restore,
        # These hide the rewrites from the user's code.
        "gradients given their tensor's layout": gradient_layout.rewrite,
        "copies for a neuron to keep": kept_tensors.rewrite,
        # What is left goes to Inductor.
        "regions compiled": finding.rewrite,
        "measurements returned": monitors.add_outputs,
    }

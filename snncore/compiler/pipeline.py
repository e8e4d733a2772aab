"""The passes in their order."""

import functools
from collections.abc import Callable

import torch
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
    recomputation,
    repeats,
    scans,
    shortcuts,
    sizes,
    small_counts,
    spike_products,
    stems,
)
from snncore.compiler.passes.joining import inputs, outputs
from snncore.compiler.passes.monitors import Monitors
from snncore.compiler.passes.regions import finding
from snncore.compiler.passes.stretches import grouping

_Passes = dict[str, Callable[[Graph], int]]


def works_in_parts(recompute: bool) -> bool:
    """Whether layers may run in slices and stretches, which changes the order of some sums.

    In deterministic mode, a graph has the same parts with and without `recompute`, and so gives
    the same bits.
    """
    return recompute or torch.are_deterministic_algorithms_enabled()


def passes(monitors: Monitors, channels_last: bool, recompute: bool) -> _Passes:
    """Each name says what the pass counts, as the log shows it."""
    in_parts = works_in_parts(recompute)

    def optimize(stretch: Graph) -> None:
        for run in _later_passes(Monitors(stretch), channels_last, in_parts, False).values():
            run(stretch)
        biases.sum_by_products(stretch)

    in_stretches = functools.partial(grouping.rewrite, optimize=optimize, recompute=recompute)
    return {
        "idle casts and dropouts removed": hidden_work.remove_idle,
        "sizes read from the inputs": sizes.rewrite,
        "in-place operations made out of place": in_place.rewrite,
        "unread final states dropped": scans.rewrite,
        "changing numbers made tensors": numbers.rewrite,
        "returned spikes measured after the run": monitors.leave_returned_spikes,
        "repeated images convolved once": repeats.rewrite,
        **({"groups of layers that run in stretches": in_stretches} if in_parts else {}),
        **_later_passes(monitors, channels_last, in_parts, recompute),
    }


def _later_passes(
    monitors: Monitors, channels_last: bool, in_parts: bool, recompute: bool
) -> _Passes:
    convolve_patches = functools.partial(stems.rewrite, in_slices=in_parts)
    return {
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
        **({"first convolutions on patches": convolve_patches} if channels_last else {}),
        "convolutions channels-last": layout.rewrite if channels_last else layout.restore,
        # These hide the rewrites from the user's code.
        "gradients given their tensor's layout": gradient_layout.rewrite,
        "copies for a neuron to keep": kept_tensors.rewrite,
        # What is left goes to Inductor.
        "tensors proved to hold small counts": small_counts.label,
        "regions compiled": finding.rewrite,
        # These choose what is kept for backward.
        **({"products that backward may run again": recomputation.rewrite} if recompute else {}),
        "tensors marked for packing": small_counts.rewrite,
        "measurements returned": monitors.add_outputs,
    }

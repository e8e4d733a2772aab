"""The measurements that a compiled graph takes."""

import functools

from torch import Tensor

from snncore.monitoring import measures
from snncore.monitoring.columns import count_from_spikes
from snncore.monitoring.measures import Firing, Inputs, Settings


def inputs_from_spikes(
    settings: Settings, x: Tensor, result: Tensor, spikes: Tensor, firing: Firing
) -> Inputs:
    count = functools.partial(count_from_spikes, spikes=spikes, per_neuron=firing.activity)
    return measures.measure_inputs(settings, x, result, count)

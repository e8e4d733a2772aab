"""Models that loop over time, as their users write them, and the same models a layer at a time.

Each takes `[T, batch, ...]`, except the MLP, and returns outputs for each step.
"""

from typing import Any

import torch
from peers import Fire
from torch import Tensor, nn
from torch.nn.functional import max_pool2d


class Mlp(nn.Module):
    """Gets the same input at each step."""

    def __init__(self, steps: int) -> None:
        import snntorch

        super().__init__()
        self.steps = steps
        self.fc1, self.lif1 = nn.Linear(784, 1000), snntorch.Leaky(beta=0.95)
        self.fc2, self.lif2 = nn.Linear(1000, 10), snntorch.Leaky(beta=0.95)

    def forward(self, x: Tensor) -> Tensor:
        mem1, mem2, voltages = self.lif1.init_leaky(), self.lif2.init_leaky(), []
        for _ in range(self.steps):
            spk1, mem1 = self.lif1(self.fc1(x), mem1)
            _, mem2 = self.lif2(self.fc2(spk1), mem2)
            voltages.append(mem2)
        return torch.stack(voltages)


class MlpByHand(Mlp):
    def forward(self, x: Tensor) -> Tensor:
        hidden = self.lif1.scan(self.fc1(x).expand(self.steps, -1, -1)).spikes
        voltages: Tensor = self.lif2.scan(self.fc2(hidden), record=["mem"]).traces["mem"]
        return voltages


class Speech(nn.Module):
    def __init__(self) -> None:
        import snntorch

        super().__init__()
        self.fc1, self.lif1 = nn.Linear(700, 256), snntorch.RLeaky(beta=0.9, linear_features=256)
        self.fc2, self.lif2 = nn.Linear(256, 256), snntorch.RLeaky(beta=0.9, linear_features=256)
        self.fc3, self.lif3 = nn.Linear(256, 20), snntorch.Leaky(beta=0.9, reset_mechanism="none")

    def forward(self, x: Tensor) -> Tensor:
        (spk1, mem1), (spk2, mem2) = self.lif1.init_rleaky(), self.lif2.init_rleaky()
        mem3, voltages = self.lif3.init_leaky(), []
        for t in range(x.shape[0]):
            spk1, mem1 = self.lif1(self.fc1(x[t]), spk1, mem1)
            spk2, mem2 = self.lif2(self.fc2(spk1), spk2, mem2)
            _, mem3 = self.lif3(self.fc3(spk2), mem3)
            voltages.append(mem3)
        return torch.stack(voltages)


class SpeechByHand(Speech):
    def forward(self, x: Tensor) -> Tensor:
        spikes = self.lif1.scan(self.fc1(x)).spikes
        spikes = self.lif2.scan(self.fc2(spikes)).spikes
        voltages: Tensor = self.lif3.scan(self.fc3(spikes), record=["mem"]).traces["mem"]
        return voltages


class Events(nn.Module):
    """For frames of 2 x 34 x 34."""

    def __init__(self) -> None:
        import snntorch

        super().__init__()
        self.conv1, self.lif1 = nn.Conv2d(2, 12, 5), snntorch.Leaky(beta=0.5)
        self.conv2, self.lif2 = nn.Conv2d(12, 32, 5), snntorch.Leaky(beta=0.5)
        self.fc, self.lif3 = nn.Linear(800, 10), snntorch.Leaky(beta=0.5)

    def forward(self, x: Tensor) -> Tensor:
        mem1, mem2, mem3 = self.lif1.init_leaky(), self.lif2.init_leaky(), self.lif3.init_leaky()
        spikes = []
        for t in range(x.shape[0]):
            spk1, mem1 = self.lif1(max_pool2d(self.conv1(x[t]), 2), mem1)
            spk2, mem2 = self.lif2(max_pool2d(self.conv2(spk1), 2), mem2)
            spk3, mem3 = self.lif3(self.fc(spk2.flatten(1)), mem3)
            spikes.append(spk3)
        return torch.stack(spikes)


class EventsByHand(Events):
    def forward(self, x: Tensor) -> Tensor:
        for conv, lif in ((self.conv1, self.lif1), (self.conv2, self.lif2)):
            pooled = max_pool2d(conv(x.flatten(0, 1)), 2)
            x = lif.scan(pooled.unflatten(0, x.shape[:2])).spikes
        spikes: Tensor = self.lif3.scan(self.fc(x.flatten(2))).spikes
        return spikes


class LoopedLif(nn.Module):
    """Computes what `LIF(surrogate=ATan(), detach_reset=True)` does."""

    def forward(self, x: Tensor) -> Tensor:
        v: Tensor | float = 0
        spikes = []
        for t in range(x.shape[0]):
            v = v + (x[t] - v) / 2
            spike = Fire.apply(v - 1)
            v = v * (1 - spike.detach())
            spikes.append(spike)
        return torch.stack(spikes)


class SingleSteps(nn.Module):
    """SpikingJelly's layers and neurons, for frames of 2 x 32 x 32. Its caller resets it."""

    def __init__(self) -> None:
        from spikingjelly.activation_based import layer, neuron, surrogate

        def lif() -> Any:
            return neuron.LIFNode(surrogate_function=surrogate.ATan(), detach_reset=True)

        def block(inputs: int) -> list[nn.Module]:
            conv = layer.Conv2d(inputs, 128, 3, padding=1, bias=False)
            return [conv, layer.BatchNorm2d(128), lif(), layer.MaxPool2d(2, 2)]

        super().__init__()
        head = [layer.Flatten(), layer.Linear(128 * 4 * 4, 512), lif(), layer.Linear(512, 10)]
        self.net = nn.Sequential(*block(2), *block(128), *block(128), *head)

    def forward(self, x: Tensor) -> Tensor:
        outputs = []
        for t in range(x.shape[0]):
            outputs.append(self.net(x[t]))
        return torch.stack(outputs)


class MultiStep(SingleSteps):
    """Its BatchNorms take their statistics over all steps, so its results differ."""

    def __init__(self) -> None:
        from spikingjelly.activation_based import functional

        super().__init__()
        functional.set_step_mode(self.net, "m")

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.net(x)
        return outputs


class NorseCells(nn.Module):
    def __init__(self) -> None:
        import norse.torch as norse

        super().__init__()
        constants = norse.LIFParameters(v_th=torch.tensor(0.2))
        self.fc1, self.lif1 = nn.Linear(128, 512), norse.LIFCell(constants)
        self.fc2, self.lif2 = nn.Linear(512, 384), norse.LIFCell(constants)
        self.fc3, self.readout = nn.Linear(384, 11), norse.LICell()

    def forward(self, x: Tensor) -> Tensor:
        state1 = state2 = state3 = None
        voltages = []
        for x_t in x:
            spikes, state1 = self.lif1(self.fc1(x_t), state1)
            spikes, state2 = self.lif2(self.fc2(spikes), state2)
            voltage, state3 = self.readout(self.fc3(spikes), state3)
            voltages.append(voltage)
        return torch.stack(voltages)


class AdaptiveStep(nn.Module):
    """One step of a recurrent layer whose thresholds rise with each spike, and of its readout."""

    def __init__(self) -> None:
        super().__init__()
        self.fc, self.back = nn.Linear(40, 192), nn.Linear(192, 192, bias=False)
        self.readout = nn.Linear(192, 12)
        self.tau_v = nn.Parameter(torch.empty(192).uniform_(5, 25))
        self.tau_fatigue = nn.Parameter(torch.empty(192).uniform_(50, 150))

    def at_rest(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.new_zeros(x.shape[1], size) for size in (192, 192, 192, 12))

    def forward(self, x_t: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        v, fatigue, spikes, level = state
        keep, recover = torch.exp(-1 / self.tau_v), torch.exp(-1 / self.tau_fatigue)
        fatigue = recover * fatigue + (1 - recover) * spikes
        threshold = 0.05 + 1.8 * fatigue
        v = keep * v + (1 - keep) * (self.fc(x_t) + self.back(spikes)) - threshold * spikes.detach()
        spikes = Fire.apply(10 * (v - threshold))
        level = 0.9 * level + 0.1 * self.readout(spikes)
        return level, (v, fatigue, spikes, level)

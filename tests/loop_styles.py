"""Small models, each with a loop over time in a style that public code uses.

`STYLES[name]()` builds the same model each time. After `.to(device, torch.float64)`,
`model.example(steps)` gives its inputs, and `snncore.reset(model)` readies it for another call.
A model with `fixed_steps` takes only that many. Sizes are 3 to 8, and only T is 7.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

STYLES: dict[str, Callable[[], nn.Module]] = {}
BATCH, INPUTS, OUTPUTS, HIDDEN, FIXED_STEPS, SIDE = 3, 4, 5, 6, 7, 8
IMAGE = (INPUTS, SIDE, SIDE)
DECAY = 0.75


def style(name):
    def register(cls):
        STYLES[name] = functools.partial(build, cls)
        return cls

    return register


def build(cls):
    """A model whose weights are seeded, and large enough for each layer to fire."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = cls()
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.weight *= model.gain
                if module.bias is not None:
                    module.bias.uniform_(0.1 * model.gain, 0.2 * model.gain)
    return model


class Style(nn.Module):
    """Two linear layers, and an input of `shape`, in which "T" stands for the steps."""

    shape = ("T", BATCH, INPUTS)
    gain = 2.0
    fixed_steps = None

    def __init__(self):
        super().__init__()
        self.add_weights()

    def add_weights(self):
        self.fc1 = nn.Linear(INPUTS, HIDDEN)
        self.fc2 = nn.Linear(HIDDEN, OUTPUTS)

    def example(self, steps):
        assert self.fixed_steps in (None, steps)
        if hasattr(self, "T"):
            self.T = steps
        shape = [steps if size == "T" else size for size in self.shape]
        x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
        return (x.to(next(self.parameters()).device),)


class ConvStyle(Style):
    """A convolution, and a linear layer for its output after a pooling by 2."""

    shape = ("T", BATCH, *IMAGE)

    def add_weights(self):
        self.conv = nn.Conv2d(INPUTS, HIDDEN, 3, padding=1)
        self.fc = nn.Linear(HIDDEN * (SIDE // 2) ** 2, OUTPUTS)


def labels_for(x):
    return torch.arange(BATCH, device=x.device)


# Spike functions. Public code casts with `.float()`, where these follow the input.


class Boxcar(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return v.gt(0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        (v,) = ctx.saved_tensors
        near = abs(v) < 0.5
        return grad.clone() * near.to(grad.dtype)


class Triangle(torch.autograd.Function):
    """Its width travels to backward in a tensor, as in TET and the code that follows it."""

    @staticmethod
    def forward(ctx, v, width):
        spikes = (v > 0).to(v.dtype)
        ctx.save_for_backward(v, spikes, torch.tensor([width]))
        return spikes

    @staticmethod
    def backward(ctx, grad):
        v, _, widths = ctx.saved_tensors
        width = widths[0].item()
        return grad * (width - v.abs()).clamp(min=0) / width**2, None


class FastSigmoid(torch.autograd.Function):
    steepness = 5.0

    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        spikes = torch.zeros_like(v)
        spikes[v > 0] = 1.0
        return spikes

    @staticmethod
    def backward(ctx, grad):
        (v,) = ctx.saved_tensors
        return grad / (1.0 + FastSigmoid.steepness * torch.abs(v)) ** 2


class Count(torch.autograd.Function):
    """Up to four spikes in a step."""

    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return v.clamp(0, 4).round()

    @staticmethod
    def backward(ctx, grad):
        (v,) = ctx.saved_tensors
        passed = grad.clone()
        passed[v < 0] = 0
        passed[v > 4] = 0
        return passed


def bell(v, width):
    return torch.exp(-(v**2) / (2 * width**2)) / torch.sqrt(2 * torch.tensor(math.pi)) / width


class Bells(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return v.gt(0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        (v,) = ctx.saved_tensors
        return grad * (1.2 * bell(v, 0.5) - 0.2 * bell(v, 2.0))


fire = Boxcar.apply


def straight_through(v):
    smooth = torch.sigmoid(4 * v)
    return ((v > 0).to(v.dtype) - smooth).detach() + smooth


def lif(current, v):
    v = DECAY * v + current
    spikes = fire(v - 1.0)
    return spikes, v - spikes


# A loop around a whole network, with no library.


def integrate(layer, x, v, spikes):
    v = v * DECAY * (1.0 - spikes) + layer(x)
    return v, fire(v - 0.5)


@style("stbp")
class Stbp(ConvStyle):
    """The same image at each step, states that start as one tensor, and `+=` for the rate."""

    shape = (BATCH, *IMAGE)
    T = 4

    def forward(self, x):
        v1 = s1 = torch.zeros(BATCH, HIDDEN, SIDE, SIDE, device=x.device, dtype=x.dtype)
        v2 = s2 = torch.zeros(BATCH, OUTPUTS, device=x.device, dtype=x.dtype)
        count = torch.zeros_like(v2)
        for _ in range(self.T):
            v1, s1 = integrate(self.conv, x, v1, s1)
            hidden = F.avg_pool2d(s1, 2)
            hidden = hidden.view(BATCH, -1)
            v2, s2 = integrate(self.fc, hidden, v2, s2)
            count += s2
        return count / self.T


@style("bntt")
class Bntt(ConvStyle):
    """A BatchNorm for each step, a reset through a mask, and a last layer that only adds."""

    shape = (BATCH, *IMAGE)
    fixed_steps = FIXED_STEPS

    def __init__(self):
        super().__init__()
        self.bn = nn.ModuleList(nn.BatchNorm2d(HIDDEN) for _ in range(FIXED_STEPS))
        self.pool = nn.AvgPool2d(2)
        self.conv.bias = None
        for norm in self.bn:
            nn.init.uniform_(norm.weight, 0.8, 1.6)

    def forward(self, x):
        v = x.new_zeros(x.size(0), HIDDEN, SIDE, SIDE)
        logits = x.new_zeros(x.size(0), OUTPUTS)
        for t in range(self.fixed_steps):
            v = 0.95 * v + self.bn[t](self.conv(x))
            excess = v / 0.8 - 1.0
            spikes = fire(excess)
            drop = torch.zeros_like(v)
            drop[excess > 0] = 0.8
            v = v - drop
            logits = logits + self.fc(self.pool(spikes.clone()).reshape(x.size(0), -1))
        return logits / self.fixed_steps


@style("norm_in_loop")
class NormInLoop(ConvStyle):
    """`for x_t in x`, with two BatchNorms that each step shares."""

    def __init__(self):
        super().__init__()
        self.bn1, self.bn2 = nn.BatchNorm2d(HIDDEN), nn.BatchNorm1d(OUTPUTS, momentum=0.3)
        self.conv.bias = self.fc.bias = None

    def forward(self, x):
        v1, v2, outputs = 0.0, 0.0, []
        for frame in x:
            spikes, v1 = lif(self.bn1(self.conv(frame)), v1)
            spikes, v2 = lif(self.bn2(self.fc(F.max_pool2d(spikes, 2).flatten(1))), v2)
            outputs.append(spikes)
        return torch.stack(outputs)


@style("spytorch")
class Spytorch(Style):
    """Two loops with `einsum`. States are recorded before they change, and one list starts full."""

    shape = (BATCH, "T", INPUTS)

    def add_weights(self):
        self.w_in = nn.Parameter(0.7 * torch.randn(INPUTS, HIDDEN))
        self.w_back = nn.Parameter(0.3 * torch.randn(HIDDEN, HIDDEN))
        self.w_out = nn.Parameter(0.5 * torch.randn(HIDDEN, OUTPUTS))

    def forward(self, x):
        batch, steps, _ = x.shape
        drive = torch.einsum("bti,ih->bth", (x, self.w_in))
        current, v, spikes = (x.new_zeros((batch, HIDDEN)) for _ in range(3))
        voltages, trains = [], []
        for t in range(steps):
            arriving = drive[:, t] + torch.einsum("bh,hk->bk", (spikes, self.w_back))
            spikes = FastSigmoid.apply(v - 1.0)
            next_current = 0.6 * current + arriving
            next_v = (0.9 * v + current) * (1.0 - spikes.detach())
            voltages.append(v)
            trains.append(spikes)
            current, v = next_current, next_v
        voltages, trains = torch.stack(voltages, dim=1), torch.stack(trains, dim=1)

        drive = torch.einsum("bth,ho->bto", (trains, self.w_out))
        current, level = x.new_zeros((batch, OUTPUTS)), x.new_zeros((batch, OUTPUTS))
        levels = [level]
        for t in range(steps):
            current, level = 0.6 * current + drive[:, t], 0.9 * level + current
            levels.append(level)
        return torch.stack(levels, dim=1), [voltages, trains]


@style("adaptive_srnn")
class AdaptiveSrnn(Style):
    """Learned time constants, a threshold kept on `self`, and votes after the first steps."""

    shape = (BATCH, "T", INPUTS)

    def __init__(self):
        super().__init__()
        self.back = nn.Linear(HIDDEN, HIDDEN)
        self.tau_v = nn.Parameter(2 + torch.rand(HIDDEN))
        self.tau_fatigue = nn.Parameter(8 + torch.rand(HIDDEN))
        self.tau_out = nn.Parameter(3 + torch.rand(OUTPUTS))

    def adapt(self, current, v, spikes, fatigue, dt=1):
        keep, recover = torch.exp(-dt / self.tau_v), torch.exp(-dt / self.tau_fatigue)
        fatigue = recover * fatigue + (1 - recover) * spikes
        threshold = 0.1 + 1.8 * fatigue
        v = keep * v + (1 - keep) * current - threshold * spikes * dt
        return v, Bells.apply(v - threshold), threshold, fatigue

    def forward(self, x):
        batch, steps, _ = x.shape
        self.fatigue = 0.1
        v = spikes = x.new_zeros(batch, HIDDEN)
        level, votes = x.new_zeros(batch, OUTPUTS), 0
        for t in range(steps):
            current = self.fc1(x[:, t, :]) + self.back(spikes)
            v, spikes, _threshold, self.fatigue = self.adapt(current, v, spikes, self.fatigue)
            keep = torch.exp(-1.0 / self.tau_out)
            level = keep * level + (1 - keep) * self.fc2(spikes)
            if t > 1:
                votes = votes + F.softmax(level, dim=1)
        return votes, level


@style("last_only")
class LastOnly(Style):
    """`unbind`, states that start as None, and only the last step's result."""

    shape = (BATCH, "T", INPUTS)

    def forward(self, x):
        v = level = None
        for x_t in x.unbind(1):
            current = self.fc1(x_t)
            v = current if v is None else DECAY * v + current
            spikes = straight_through(v - 1)
            v = torch.where(spikes.bool(), torch.zeros_like(v), v)
            if level is None:
                level = torch.zeros(len(x_t), OUTPUTS).to(x)
            level = 0.9 * level + self.fc2(spikes)
        return level


@style("enumerate_and_write")
class EnumerateAndWrite(Style):
    """Writes into tensors made beforehand, and counts the spikes for a penalty."""

    shape = (BATCH, "T", INPUTS)

    def forward(self, x):
        trains = x.new_empty(x.size(0), x.size(1), OUTPUTS)
        voltages = x.new_zeros(x.size(1), x.size(0), OUTPUTS)
        v1 = v2 = activity = 0
        for t, x_t in enumerate(x.transpose(0, 1)):
            hidden, v1 = lif(self.fc1(x_t), v1)
            trains[:, t, :], v2 = lif(self.fc2(hidden), v2)
            voltages[t] = v2
            activity += hidden.mean()
        return {"spikes": trains, "voltages": voltages, "activity": activity}


@style("layers_in_lists")
class LayersInLists(Style):
    """An inner loop over the layers, whose states are in a list."""

    def add_weights(self):
        sizes = [(INPUTS, HIDDEN), (HIDDEN, SIDE), (SIDE, OUTPUTS)]
        self.layers = nn.ModuleList(nn.Linear(*size) for size in sizes)

    def forward(self, x):
        voltages = [x.new_zeros(x.shape[1], layer.out_features) for layer in self.layers]
        records = {i: [] for i in range(len(self.layers))}
        for t in range(len(x)):
            signal = x[t]
            for i, layer in enumerate(self.layers):
                signal, voltages[i] = lif(layer(signal), voltages[i])
                records[i].append(signal)
        return [torch.stack(record) for record in records.values()], voltages


@style("masked_by_zip")
class MaskedByZip(Style):
    """Two sequences in step. A sample's state stands still where its mask is false."""

    def example(self, steps):
        (x,) = super().example(steps)
        lengths = (steps - labels_for(x)).clamp(min=1)
        return x, torch.arange(steps, device=x.device)[:, None] < lengths

    def forward(self, x, mask):
        v, outputs = x.new_zeros(x.shape[1], HIDDEN), []
        for x_t, live in zip(x, mask, strict=True):
            spikes, moved = lif(self.fc1(x_t), v)
            v = torch.where(live.unsqueeze(-1), moved, v)
            outputs += [self.fc2(spikes * live[:, None])]
        return sum(outputs) / mask.sum(0)[:, None], v


@style("while_loop")
class WhileLoop(Style):
    """A counter of its own, slices that keep the time axis, and an output that grows by `cat`."""

    def forward(self, x):
        t, v, outputs = 0, 0, x.new_zeros(0, x.shape[1], OUTPUTS)
        while t < x.shape[0]:
            spikes, v = lif(self.fc1(x[t : t + 1]), v)
            outputs = torch.cat([outputs, self.fc2(spikes)])
            t += 1
        return outputs


@style("feedback")
class Feedback(Style):
    """The second layer feeds the first. A layer before them and one after are outside the cycle."""

    def __init__(self):
        super().__init__()
        self.encode, self.down = nn.Linear(INPUTS, INPUTS), nn.Linear(OUTPUTS, HIDDEN, bias=False)
        self.decode = nn.Linear(OUTPUTS, SIDE)

    def forward(self, x):
        top, outputs = x.new_zeros(x.shape[1], OUTPUTS), []
        v0 = v1 = v2 = v3 = 0
        for t in range(x.size(0)):
            encoded, v0 = lif(self.encode(x[t]), v0)
            bottom, v1 = lif(self.fc1(encoded) + self.down(top), v1)
            top, v2 = lif(self.fc2(bottom), v2)
            decoded, v3 = lif(self.decode(top), v3)
            outputs.append(decoded)
        return torch.stack(outputs)


@style("recurrent_conv")
class RecurrentConv(ConvStyle):
    shape = (BATCH, "T", *IMAGE)

    def __init__(self):
        super().__init__()
        self.lateral = nn.Conv2d(HIDDEN, HIDDEN, 3, padding=1, bias=False)

    def forward(self, x):
        v = spikes = x.new_zeros(x.shape[0], HIDDEN, *x.shape[3:])
        outputs = []
        for t in range(x.shape[1]):
            spikes, v = lif(self.conv(x[:, t]) + self.lateral(spikes), v)
            outputs.append(self.fc(F.avg_pool2d(spikes, 2).flatten(1)))
        return torch.stack(outputs, 1).mean(1)


class StatefulCell(nn.Module):
    """Keeps its voltage on `self`, and cuts the gradient between steps, as SLTT and OTTT do."""

    def forward(self, current, first=False):
        if first:
            self.v, self.trace = torch.zeros_like(current), None
        self.v = self.v.detach() * DECAY + current
        spikes = straight_through(self.v - 1.0)
        self.v = self.v - spikes.detach()
        with torch.no_grad():
            self.trace = spikes.clone() if self.trace is None else DECAY * self.trace + spikes
        return spikes


@style("online")
class Online(Style):
    """Passes `t == 0` down to its cells, and sums a loss in the loop."""

    shape = (BATCH, INPUTS)
    T = 4

    def __init__(self):
        super().__init__()
        self.cell = StatefulCell()

    def example(self, steps):
        (x,) = super().example(steps)
        return x, labels_for(x)

    def forward(self, x, labels):
        loss = 0
        for t in range(self.T):
            logits = self.fc2(self.cell(self.fc1(x), first=t == 0))
            if t == 0:
                total = logits.clone().detach()
            else:
                total += logits.clone().detach()
            loss += F.cross_entropy(logits, labels) / self.T
        return loss, total


@style("script_helper")
class ScriptHelper(Style):
    def __init__(self):
        super().__init__()

        def charge(v: torch.Tensor, current: torch.Tensor, tau: float):
            return v + (current - v) / tau

        def discharge(v: torch.Tensor, spikes: torch.Tensor, rest: float):
            return (1.0 - spikes) * v + spikes * rest

        self.charge, self.discharge = torch.jit.script(charge), torch.jit.script(discharge)

    def forward(self, x):
        v, outputs = torch.zeros_like(self.fc1(x[0])), []
        for t in range(x.shape[0]):
            v = self.charge(v, self.fc1(x[t]), 2.0)
            spikes = fire(v - 0.5)
            v = self.discharge(v, spikes, -0.125)
            outputs.append(self.fc2(spikes).unsqueeze(0))
        return torch.cat(outputs, 0)


# A loop inside each neuron, with no library.


class TetNeuron(nn.Module):
    def __init__(self, threshold=1.0, leak=0.5, width=1.0):
        super().__init__()
        self.fire = Triangle.apply
        self.threshold, self.leak, self.width = threshold, leak, width

    def forward(self, x):
        v, trains = 0, []
        for t in range(x.shape[1]):
            v = v * self.leak + x[:, t, ...]
            spikes = self.fire(v - self.threshold, self.width)
            v = v * (1 - spikes)
            trains.append(spikes)
        return torch.stack(trains, dim=1)


@style("tet")
class Tet(ConvStyle):
    """One neuron module at two shapes, a BatchNorm over all steps, and a loop for the loss."""

    shape = (BATCH, "T", *IMAGE)

    def __init__(self):
        super().__init__()
        self.bn, self.neuron = nn.BatchNorm2d(HIDDEN), TetNeuron()
        self.conv.bias = None

    def example(self, steps):
        (x,) = super().example(steps)
        return x, labels_for(x)

    def forward(self, x, labels):
        spikes = self.neuron(self.bn(self.conv(x.flatten(0, 1))).unflatten(0, x.shape[:2]))
        pooled = F.avg_pool2d(spikes.flatten(0, 1), 2).view(*x.shape[:2], -1)
        outputs, loss = self.neuron(self.fc(pooled)), 0
        for t in range(outputs.size(1)):
            loss += F.cross_entropy(outputs[:, t, ...], labels)
        return outputs, loss / outputs.size(1)


@style("tdbn")
class TimeLast(ConvStyle):
    """Time is the last axis. The neuron reads its last spikes back from its output."""

    shape = (BATCH, *IMAGE, "T")
    T = 4

    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm3d(HIDDEN)
        self.conv.bias = None

    def each_step(self, layer, x):
        y = x.new_zeros((*layer(x[..., 0]).shape, self.T))
        for t in range(self.T):
            y[..., t] = layer(x[..., t])
        return y

    def neuron(self, x):
        v, trains = x.new_zeros(x.shape[:-1]), x.new_zeros(x.shape)
        for t in range(self.T):
            v = 0.25 * v * (1 - trains[..., max(t - 1, 0)]) + x[..., t]
            trains[..., t] = fire(v - 0.5)
        return trains

    def forward(self, x):
        spikes = self.neuron(self.bn(self.each_step(self.conv, x)))
        pooled = self.each_step(lambda frame: F.avg_pool2d(frame, 2).flatten(1), spikes)
        return self.neuron(self.each_step(self.fc, pooled)).sum(dim=2) / self.T


class NeuronsBetween(Style):
    """Linear layers on whole sequences, each before a neuron that has the loop."""

    def __init__(self):
        super().__init__()
        self.neuron1, self.neuron2 = self.new_neuron(HIDDEN), self.new_neuron(OUTPUTS)

    def forward(self, x):
        return self.neuron2(self.fc2(self.neuron1(self.fc1(x))))


class CountingNeuron(nn.Module):
    def forward(self, x):
        counts, output, previous = torch.zeros_like(x[0]).to(x.device), torch.zeros_like(x), 0
        for i in range(x.shape[0]):
            if i >= 1:  # noqa: SIM108
                v = 0.25 * (previous - counts.detach()) + x[i]
            else:
                v = x[i]
            counts = Count.apply(v)
            previous = v.clone()
            output[i] = counts
        return output


@style("integer_spikes")
class IntegerSpikes(NeuronsBetween):
    """A first step of its own, as in the `mem_update` of MS-ResNet and its successors."""

    def new_neuron(self, size):
        return CountingNeuron()


class GatedNeuron(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.gates = nn.Parameter(torch.randn(2, size))
        self.leak = nn.Parameter(torch.ones(size))
        self.threshold = nn.Parameter(torch.zeros(size))
        self.conductance = nn.Parameter(torch.randn(FIXED_STEPS, size))

    def step(self, current, v, spikes, t):
        weighted, hard = self.gates.sigmoid()
        kept = self.leak.sigmoid() * v
        current = current * (1 - weighted * (1 - self.conductance[t].view(1, -1).sigmoid()))
        v = kept + current - spikes * (hard * kept + (1 - hard) * 0.5)
        return v, fire(v - self.threshold.view(1, -1).sigmoid())

    def forward(self, x):
        self.v, trains = torch.zeros_like(x[0]), torch.zeros_like(x)
        for t in range(FIXED_STEPS):
            self.v, trains[t] = self.step(x[t], self.v, trains[max(t - 1, 0)].clone(), t)
        return trains


@style("glif")
class Glif(NeuronsBetween):
    """A parameter that is indexed by the step."""

    fixed_steps = FIXED_STEPS

    def new_neuron(self, size):
        return GatedNeuron(size)


class FoldedNeuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.threshold = nn.Parameter(torch.tensor(0.75))

    def forward(self, x):
        v, trains = 0.5 * self.threshold, []
        for part in x.chunk(x.shape[0] // BATCH):
            v = v + part
            trains.append(straight_through(v - self.threshold) * self.threshold)
            v = v - trains[-1]
        return torch.cat(trains)


@style("time_in_batch")
class TimeInBatch(NeuronsBetween):
    """The steps lie along the batch axis, and the first voltage comes from a parameter."""

    def new_neuron(self, size):
        return FoldedNeuron()

    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view(-1, BATCH, OUTPUTS).mean(0)


@style("sparch")
class Sparch(Style):
    """An adaptive recurrent layer in both directions, and a readout that sums a softmax."""

    shape = (BATCH, "T", INPUTS)

    def add_weights(self):
        self.fc1, self.fc2 = nn.Linear(INPUTS, HIDDEN, bias=False), nn.Linear(2 * HIDDEN, OUTPUTS)
        self.back, self.bn = nn.Linear(HIDDEN, HIDDEN, bias=False), nn.BatchNorm1d(HIDDEN)
        self.keep = nn.Parameter(0.3 + 0.5 * torch.rand(HIDDEN))
        self.coupling = nn.Parameter(0.3 * torch.rand(HIDDEN))

    def cell(self, drive):
        v, w, spikes = (drive.new_full((drive.shape[0], HIDDEN), start) for start in (0.3, 0.1, 0))
        keep, trains = torch.clamp(self.keep, min=0.35, max=0.96), []
        back = self.back.weight.clone().fill_diagonal_(0)
        for t in range(drive.shape[1]):
            w = 0.8 * w + self.coupling * v + 0.2 * spikes
            v = keep * (v - spikes) + (1 - keep) * (drive[:, t, :] + torch.matmul(spikes, back) - w)
            spikes = fire(v - 0.25)
            trains.append(spikes)
        return torch.stack(trains, dim=1)

    def forward(self, x):
        drive = self.fc1(torch.cat([x, x.flip(1)]))
        onward, backward = self.cell(self.bn(drive.flatten(0, 1)).view_as(drive)).chunk(2)
        drive = self.fc2(torch.cat([onward, backward.flip(1)], dim=2))
        level = votes = torch.zeros_like(drive[:, 0])
        for t in range(drive.shape[1]):
            level = 0.8 * level + 0.2 * drive[:, t, :]
            votes = votes + F.softmax(level, dim=1)
        return votes


# snnTorch.


def snntorch_cell(name, **options):
    """snnTorch's spikes are float32. A factor that has an axis gives them the model's dtype."""
    import snntorch

    cell = getattr(snntorch, name)(**options)
    cell.graded_spikes_factor = torch.ones(1)
    return cell


@style("snntorch_tutorial")
class SnntorchTutorial(Style):
    """The same input at each step. Returns the spikes and the voltages that they come from."""

    shape = (BATCH, INPUTS)
    T = 4

    def __init__(self):
        super().__init__()
        self.lif1, self.lif2 = snntorch_cell("Leaky", beta=0.9), snntorch_cell("Leaky", beta=0.8)

    def forward(self, x):
        mem1, mem2 = self.lif1.init_leaky(), self.lif2.init_leaky()
        trains, voltages = [], []
        for _ in range(self.T):
            spk1, mem1 = self.lif1(self.fc1(x.flatten(1)), mem1)
            spk2, mem2 = self.lif2(self.fc2(spk1), mem2)
            trains.append(spk2)
            voltages.append(mem2)
        return torch.stack(trains, dim=0), torch.stack(voltages, dim=0)


@style("snntorch_sequential")
class SnntorchSequential(ConvStyle):
    """Hidden states in a Sequential, which snnTorch's own `reset` clears."""

    def add_weights(self):
        from snntorch import surrogate, utils

        options = {"beta": 0.5, "init_hidden": True, "spike_grad": surrogate.fast_sigmoid()}
        self.clear = utils.reset
        self.net = nn.Sequential(
            nn.Conv2d(INPUTS, HIDDEN, 3),
            nn.MaxPool2d(2),
            snntorch_cell("Leaky", threshold=2.0, **options),
            nn.Flatten(),
            nn.Linear(HIDDEN * 3 * 3, OUTPUTS),
            snntorch_cell("Leaky", output=True, **options),
        )

    def forward(self, x):
        self.clear(self.net)
        trains = []
        for step in range(x.size(0)):
            spikes, _voltage = self.net(x[step])
            trains.append(spikes)
        return torch.stack(trains)


@style("snntorch_second_order")
class SnntorchSecondOrder(Style):
    """Synaptic and Alpha with passed states, and with T as an argument."""

    def __init__(self):
        super().__init__()
        decays = {"alpha": 0.5, "beta": torch.linspace(0.6, 0.9, HIDDEN)}
        learned = {"threshold": torch.ones(HIDDEN), "learn_beta": True, "learn_threshold": True}
        self.lif1 = snntorch_cell("Synaptic", **decays, **learned)
        self.lif2 = snntorch_cell("Alpha", alpha=0.8, beta=0.6)

    def example(self, steps):
        return (*super().example(steps), steps)

    def forward(self, x, num_steps):
        syn1, mem1 = self.lif1.init_synaptic()
        excited, inhibited, mem2 = self.lif2.init_alpha()
        trains = []
        for step in range(num_steps):
            spk1, syn1, mem1 = self.lif1(self.fc1(x[step]), syn1, mem1)
            spk2, excited, inhibited, mem2 = self.lif2(self.fc2(spk1), excited, inhibited, mem2)
            trains.append(spk2)
        return torch.stack(trains).sum(0), mem2


@style("snntorch_recurrent")
class SnntorchRecurrent(Style):
    """RLeaky with passed states, and a readout that is never reset."""

    shape = (BATCH, "T", INPUTS)

    def __init__(self):
        super().__init__()
        self.lif1 = snntorch_cell("RLeaky", beta=0.7, linear_features=HIDDEN)
        self.lif2 = snntorch_cell("Leaky", beta=0.9, reset_mechanism="none")

    def forward(self, x):
        (spk1, mem1), mem2 = self.lif1.init_rleaky(), self.lif2.reset_mem()
        voltages = []
        for step in range(x.size(1)):
            spk1, mem1 = self.lif1(self.fc1(x[:, step, :]), spk1, mem1)
            _, mem2 = self.lif2(self.fc2(spk1), mem2)
            voltages.append(mem2)
        return torch.stack(voltages, dim=1)


@style("snntorch_hidden")
class SnntorchHidden(Style):
    """RLeaky, Synaptic and Alpha with hidden states, which the caller resets."""

    def __init__(self):
        super().__init__()
        self.fc3 = nn.Linear(OUTPUTS, SIDE)
        cell = functools.partial(snntorch_cell, init_hidden=True)
        self.lif1 = cell("RLeaky", beta=0.7, all_to_all=False, V=0.5)
        self.lif2 = cell("Synaptic", alpha=0.5, beta=0.7, reset_mechanism="zero")
        self.lif3 = cell("Alpha", alpha=0.8, beta=0.6)

    def forward(self, x):
        trains = []
        for x_t in x:
            hidden = self.lif2(self.fc2(self.lif1(self.fc1(x_t))))
            trains.append(self.lif3(self.fc3(hidden)))
        return torch.stack(trains)


# SpikingJelly, a step at a time. The caller resets these.


@style("spikingjelly_rate")
class SpikingjellyRate(Style):
    """The same image at each step, through a Sequential with BatchNorm."""

    shape = (BATCH, *IMAGE)
    T = 4

    def add_weights(self):
        from spikingjelly.activation_based import layer, neuron, surrogate

        self.net = nn.Sequential(
            layer.Conv2d(INPUTS, HIDDEN, 3, padding=1, bias=False),
            layer.BatchNorm2d(HIDDEN),
            neuron.IFNode(surrogate_function=surrogate.ATan()),
            layer.MaxPool2d(2, 2),
            layer.Flatten(),
            layer.Linear(HIDDEN * (SIDE // 2) ** 2, OUTPUTS),
            neuron.LIFNode(tau=2.0, v_threshold=0.5, detach_reset=True),
        )

    def forward(self, x):
        rate = 0.0
        for _ in range(self.T):
            rate += self.net(x)
        return rate / self.T


@style("spikingjelly_first_step")
class SpikingjellyFirstStep(Style):
    """An encoder before the loop, and a first step outside it."""

    shape = (BATCH, INPUTS)
    T = 4

    def __init__(self):
        from spikingjelly.activation_based import neuron

        super().__init__()
        first = neuron.ParametricLIFNode(v_threshold=0.5, v_reset=None)
        self.rest = nn.Sequential(first, self.fc2, neuron.IFNode())

    def forward(self, x):
        current = self.fc1(x)
        count = self.rest(current)
        for _ in range(1, self.T):
            count = count + self.rest(current)
        return count / self.T


@style("spikingjelly_helper")
class SpikingjellyHelper(Style):
    """The loop is in SpikingJelly's `multi_step_forward`."""

    def __init__(self):
        from spikingjelly.activation_based import functional, neuron

        super().__init__()
        self.run = functional.multi_step_forward
        first, second = (neuron.LIFNode(decay_input=False) for _ in range(2))
        self.net = nn.Sequential(self.fc1, first, self.fc2, second)

    def forward(self, x):
        return self.run(x, self.net)


@style("spikingjelly_subclass")
class SpikingjellySubclass(Style):
    """A subclass with its own `forward` and one more state. The loop reads a neuron's `v`."""

    def __init__(self):
        from spikingjelly.activation_based import neuron

        class Tiring(neuron.LIFNode):
            def __init__(self):
                super().__init__(decay_input=False, v_reset=None)
                self.register_memory("fatigue", 0.0)

            def forward(self, current):
                self.v = self.v * (1 - 1 / self.tau) + current
                spikes = self.surrogate_function(self.v - self.v_threshold - self.fatigue)
                self.v = self.v - spikes * self.v_threshold
                self.fatigue = 0.9 * self.fatigue + 0.2 * spikes
                return spikes

        super().__init__()
        self.node, self.readout = Tiring(), neuron.LIFNode(v_threshold=1e6)

    def forward(self, x):
        voltages = []
        for t in range(x.shape[0]):
            self.readout(self.fc2(self.node(self.fc1(x[t]))))
            voltages.append(self.readout.v)
        return torch.stack(voltages).max(0).values


# Norse and sinabs.


@style("norse_cells")
class NorseCells(Style):
    """Named tuples as states, which start as None."""

    gain = 6.0

    def __init__(self):
        import norse.torch as norse

        super().__init__()
        self.lif = norse.LIFCell(norse.LIFParameters(v_th=torch.tensor(0.5)))
        self.readout = norse.LICell()

    def forward(self, x):
        steps, batch, _ = x.shape
        voltages = torch.zeros(steps, batch, OUTPUTS, device=x.device, dtype=x.dtype)
        hidden_state = readout_state = None
        for t in range(steps):
            spikes, hidden_state = self.lif(self.fc1(x[t, :]), hidden_state)
            voltage, readout_state = self.readout(self.fc2(spikes), readout_state)
            voltages[t, :, :] = voltage
        return voltages


@style("norse_sequential")
class NorseSequential(Style):
    """A recurrent cell in a SequentialState, whose state is a list that the model returns."""

    def add_weights(self):
        import norse.torch as norse

        low = norse.LIFParameters(v_th=torch.tensor(0.25))
        self.net = norse.SequentialState(
            norse.LIFRecurrentCell(INPUTS, HIDDEN, low, dt=0.002),
            nn.Linear(HIDDEN, OUTPUTS),
            norse.LIFCell(low, dt=0.002),
        )

    def forward(self, x, state=None):
        trains = []
        for x_t in x:
            spikes, state = self.net(x_t, state)
            trains.append(spikes)
        return torch.stack(trains), state


@style("norse_layers")
class NorseLayers(Style):
    """The loops are in Norse's own layers."""

    gain = 6.0

    def __init__(self):
        import norse.torch as norse

        super().__init__()
        self.lif = norse.LIF(norse.LIFParameters(v_th=torch.tensor(0.5)))
        self.readout = norse.Lift(self.fc2)

    def forward(self, x):
        spikes, state = self.lif(self.fc1(x))
        return self.readout(spikes), state.v


@style("sinabs")
class Sinabs(NeuronsBetween):
    """The loops are in sinabs's layers, whose states are buffers that pass through a dict."""

    shape = (BATCH, "T", INPUTS)

    def new_neuron(self, size):
        from sinabs import layers

        if size == HIDDEN:
            return layers.LIF(tau_mem=4.0, tau_syn=2.0, norm_input=False)
        return layers.IAF(min_v_mem=-1.0)

    def forward(self, x):
        self.neuron1.reset_states()
        self.neuron2.reset_states()
        spikes = self.neuron1(self.fc1(x)).to(x.dtype)  # They are float32.
        return self.neuron2(self.fc2(spikes))

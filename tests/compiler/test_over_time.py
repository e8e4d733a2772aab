import copy
import pickle

import pytest
import snntorch
import torch
from spikingjelly.activation_based import neuron
from torch import nn

import snncore
from compiled_models import Net, assert_equal, logged
from loop_styles import lif
from looping import BATCH, LIFTED, SIZE, STEPS, outcome, sequence, states_of


class ByHand(nn.Module):
    v = 0

    def forward(self, x):
        spikes, self.v = lif(x, self.v)
        return spikes

    def reset_mem(self):
        self.v = 0


class Passing(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.back = nn.Linear(SIZE, SIZE), nn.Linear(SIZE, SIZE)

    def forward(self, x, state):
        spikes, inner = state or (torch.zeros_like(x), {"v": 0})
        spikes, v = lif(2 * self.fc(x) + self.back(spikes), inner["v"])
        return (spikes, v), (spikes, {"v": v})


CELLS = {
    "by hand": ByHand,
    "SpikingJelly": lambda: neuron.LIFNode(v_threshold=0.3),
    "snnTorch": lambda: snntorch.Synaptic(0.5, 0.75, torch.tensor([0.5]), init_hidden=True),
}


@pytest.fixture(autouse=True)
def _own_cells(monkeypatch):
    monkeypatch.setattr(snntorch.SpikingNeuron, "instances", [])


def twins(step, device):
    return step.to(device, torch.float64), copy.deepcopy(step)


def passing_loop(step, x, state=None):
    outputs = []
    for x_t in x:
        output, state = step(x_t, state)
        outputs.append(output)
    return tuple(map(torch.stack, zip(*outputs, strict=True))), state


@pytest.mark.parametrize("cell", CELLS)
def test_a_hidden_state(cell, device):
    layers = nn.Linear(SIZE, SIZE), nn.BatchNorm1d(SIZE), CELLS[cell]()
    step, plain = twins(nn.Sequential(*layers), device)
    run, keys = snncore.over_time(step), [*step.state_dict()]
    for call, steps in enumerate((STEPS, STEPS, STEPS, STEPS, STEPS + 3)):
        x = sequence(device, steps, call)
        with logged() as log:
            found = outcome(step, x, call=run)
        assert_equal(found, outcome(plain, x, call=lambda x: torch.stack([*map(plain, x)])))
        assert log.count(LIFTED) if call == 0 else call == 1 or not log.graphs
    assert [*step.state_dict()] == keys
    assert not isinstance(run, nn.Module)


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_passed_state_goes_on_in_the_next_call(batch_first, device):
    (step, plain), x = twins(Passing(), device), sequence(device, 2 * STEPS)
    run, axis = snncore.over_time(step, batch_first=batch_first), int(batch_first)

    def in_halves(x):
        first, state = run(x[:STEPS].transpose(0, axis), None)
        second, state = run(x[STEPS:].transpose(0, axis), state)
        pairs = zip(first, second, strict=True)
        return tuple(torch.cat([y.transpose(0, axis) for y in pair]) for pair in pairs), state

    with logged() as log:
        found = outcome(step, x, call=in_halves)
    assert_equal(found, outcome(plain, x, call=lambda x: passing_loop(plain, x)))
    assert log.count(LIFTED) == log.graphs == 2


def test_a_function_of_several_sequences(device):
    def step(x, v):
        return lif(x[0] * x[1], v)

    x = sequence(device), sequence(device, seed=1)[..., :1]
    v, outputs = 0, []
    for pair in zip(*x, strict=True):
        spikes, v = step(pair, v)
        outputs.append(spikes)
    assert_equal(snncore.over_time(step)(x, 0), (torch.stack(outputs), v))


@pytest.mark.parametrize("cell", ["passed", *CELLS])
def test_lengths_give_what_each_sample_gets_alone(cell, device):
    is_passed = cell == "passed"
    made = Passing() if is_passed else nn.Sequential(nn.Linear(SIZE, SIZE), CELLS[cell]())
    (step, plain), x, lengths = twins(made, device), sequence(device), [STEPS, 1, 4]
    for sample, length in enumerate(lengths):
        x[length:, sample] = torch.nan
    with logged() as log:
        found = snncore.over_time(step)(x, *[None] * is_passed, lengths=torch.tensor(lengths))
    outputs, state = (found[0][1], found[1][1]["v"]) if is_passed else (found, None)
    outputs.sum().backward()
    for sample, length in enumerate(lengths):
        alone, own = copy.deepcopy(plain), x[:length, sample : sample + 1]
        if is_passed:
            (_, expected), (_, last) = passing_loop(alone, own)
            assert_equal(state[sample], last["v"][0])
        else:
            expected = torch.stack([*map(alone, own)])
            states = {key: v[0] for key, v in states_of(alone).items() if v.shape == (1, SIZE)}
            assert states
            assert_equal({key: states_of(step)[key][sample] for key in states}, states)
        assert_equal(outputs[:length, sample], expected[:, 0])
        assert not outputs[length:, sample].any()
    assert all(parameter.grad.isfinite().all() for parameter in step.parameters())
    assert log.count(LIFTED)


def test_inside_a_compiled_model_and_in_copies(device):
    model = Net(lambda net, x: net.run(x, None), step=Passing()).to(device, torch.float64)
    model.run, x = snncore.over_time(model.step), sequence(device)
    expected, twin = passing_loop(model.step, x), snncore.compile(copy.deepcopy(model))
    assert twin.run.step is twin.step
    with logged() as log:
        assert_equal(twin(x), expected)
    assert log.count(LIFTED) == log.graphs == 1
    assert_equal(pickle.loads(pickle.dumps(model.run))(x, None), expected)


def test_an_empty_first_state_is_snntorchs_rest(device):
    cell, x = snntorch.Leaky(0.75).to(device), sequence(device).float()
    spikes, mem = snncore.over_time(cell)(x, cell.init_leaky())
    expected = cell.init_leaky()
    for x_t in x:
        spike, expected = cell(x_t, expected)
    assert_equal((spikes[-1], mem), (spike, expected), 1e-5)


@pytest.mark.filterwarnings("ignore:no neuron of this")
def test_padding_gives_no_nan_where_zeros_would(device):
    x, lengths = sequence(device).requires_grad_(), torch.tensor([STEPS, 1, 4])
    gain = torch.ones_like(x[0, 0]).requires_grad_()
    snncore.over_time(lambda x: lif(gain * x / x.norm(dim=1, keepdim=True), 0)[1])(
        x, lengths=lengths
    ).sum().backward()
    assert gain.grad.isfinite().all()


def growing(x, v):
    return x, x if v is None else torch.cat([v, x])


def nesting(x, v):
    return x, (x,) if v is None else (x, v)


@pytest.mark.parametrize(
    ("step", "arguments", "error", "cause"),
    [
        (nn.Identity(), (torch.tensor(1.0),), ValueError, "no time axis"),
        (nn.Identity(), (torch.ones(0, BATCH),), ValueError, "T = 0"),
        (nn.Identity(), ([1.0, 2.0],), TypeError, "tensor or a tuple"),
        (nn.Identity(), ((torch.ones(2), torch.ones(3)),), ValueError, r"\[2, 3\] steps"),
        (growing, (torch.ones(900, BATCH), None), ValueError, r"Tensor\[3\] into Tensor\[6\]"),
        (nesting, (torch.ones(900, BATCH), None), ValueError, "structure and shapes"),
        (lambda x, v: x + v, (torch.ones(4, BATCH), 0), TypeError, r"\(output, state\)"),
        (lambda x: {"y": x}, (torch.ones(4, BATCH),), TypeError, "must be a tensor"),
    ],
)
def test_bad_input_raises_with_the_cause(step, arguments, error, cause):
    with pytest.raises(error, match=cause):
        snncore.over_time(step)(*arguments)


def test_bad_lengths_and_steps(device):
    with pytest.raises(ValueError, match="must be from 0 to 6"):
        snncore.over_time(ByHand())(sequence(device), lengths=torch.tensor([1, 2, 7]))
    with pytest.raises(TypeError, match="module or a function"):
        snncore.over_time(None)

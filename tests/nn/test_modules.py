import copy
import gc
import io
import pickle
import pickletools
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import snncore
from snncore.testing.oracle import fatigue, fatigue_params, loop, uniform

GAIN = 2.0


def test_parameters_buffers_and_numbers():
    layer = snncore.LIF(nn.Parameter(torch.full((3,), 2.0)), v_threshold=torch.ones(3))
    assert [name for name, _ in layer.named_parameters()] == ["tau"]
    assert list(layer.state_dict()) == ["tau", "v_threshold"]
    assert layer.params["tau"] is layer.tau
    assert layer.v_reset == layer.params["v_reset"] == 0
    layer.tau.requires_grad_(False)
    layer.tau = 3
    layer.params["v_reset"] = nn.Parameter(torch.zeros(1))
    assert list(layer.state_dict()) == ["v_reset", "v_threshold"]
    assert layer.params["tau"] == 3


def test_assigned_value_and_structure_take_effect(backend, device):
    layer, x = snncore.IF(), torch.full((2, 1), 1.5, device=device)
    assert layer.scan(x).state["v"].item() == 0
    layer.v_reset = None
    assert layer.scan(x).state["v"].item() == 1
    layer.v_threshold = 5
    assert layer.scan(x).state["v"].item() == 3


def test_parameter_named_like_a_module_attribute(backend, device):
    def step(x, *, training, type):
        return x * training + type

    layer = snncore.Neuron(step, {"training": nn.Parameter(torch.tensor(2.0)), "type": 1})
    assert layer.to(device).eval().training is False
    assert list(layer.state_dict()) == ["training"]
    assert layer(torch.ones(1, 1, device=device)).item() == 3


def test_step_defaults_fill_params(backend, device):
    def step(x, *, gain=2.0, shift=1.0):
        return x * gain + shift

    x = torch.ones(1, 1, device=device)
    assert snncore.Neuron(step, {"shift": 3})(x).item() == 5
    assert snncore.scan(step, x).spikes.item() == 3


def test_changed_closure_is_traced_again(backend, device):
    gain = 2.0
    layer, x = snncore.Neuron(lambda x: x * gain), torch.ones(1, 1, device=device)
    assert layer(x).item() == 2
    gain = 3.0
    assert layer(x).item() == 3


def test_captured_none_nested_global_and_surrogate_are_traced_again(backend, device, monkeypatch):
    cap, spike = None, snncore.surrogate.LeakyKReLU()

    def step(x):
        scaled = (lambda: x * GAIN)()
        return spike(x) + (scaled if cap is None else scaled.clamp(max=cap))

    layer, x = snncore.Neuron(step), torch.ones(1, 1, device=device, requires_grad=True)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert layer(x).item() == 4
    cap = 0.5
    assert layer(x).item() == 1.5
    spike.k = 7.0
    assert torch.autograd.grad(layer(x), x)[0].item() == 7


def test_first_trace_may_happen_in_any_mode(backend, device):
    x = torch.ones(1, 1, device=device)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert snncore.scan(lambda x: x + 1, x).spikes.item() == 2


def test_load_by_assignment_takes_any_name_and_any_learned_value():
    layer = snncore.Neuron(lambda x, *, reset: x * reset, {"reset": nn.Parameter(torch.ones(1))})
    layer.load_state_dict({"reset": torch.tensor([2.0])}, assign=True)
    snncore.reset(layer)
    assert layer.params["reset"].item() == 2
    drifted = snncore.LIF(nn.Parameter(torch.ones(1)))
    drifted.load_state_dict({"tau": torch.tensor([0.5])}, assign=True)
    assert drifted.tau.item() == 0.5


def test_a_users_assignment_is_checked_and_stored_from_any_caller():
    layer = snncore.LIF(nn.Parameter(torch.full((2,), 2.0)))
    assign = eval(
        "lambda value: setattr(layer, 'tau', value)", {"__name__": "torch.x", "layer": layer}
    )
    with pytest.raises(ValueError, match="tau must be at least 1"):
        assign(nn.Parameter(torch.zeros(2)))
    del layer.tau
    assign(torch.full((2,), 3.0))
    assert [name for name, _ in layer.named_buffers()] == ["tau"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_pruning_may_pass_a_limit_and_be_removed_and_come_again(mode):
    layer = snncore.LIF(nn.Parameter(torch.tensor([2.0, 3.0])), backend="reference")
    for _ in range(2):
        with mode():
            prune.l1_unstructured(layer, "tau", 1)
            assert layer(torch.full((1, 2), 3.0))[0, 1] == 1
        assert list(layer.state_dict()) == ["tau_orig", "tau_mask"]
        prune.remove(layer, "tau")
        assert dict(layer.named_parameters())["tau"].tolist() == [0, 3]


def test_stateful_neuron_refuses_checkpointing_and_export(backend, device):
    layer, x = snncore.LIF(stateful=True, backend=backend), uniform(2, 3, device=device)
    with pytest.raises(snncore.SnnError, match=r"checkpoint cannot follow.*scan"):
        checkpoint(layer, x, use_reentrant=False).sum().backward()
    with pytest.raises(snncore.SnnError, match="export cannot follow"):
        torch.export.export(layer, (x,))


def test_integers_and_numpy_scalars(backend, device):
    x = uniform(4, 9, device=device)
    expected = snncore.LIF(2.0, v_threshold=0.5)(x)
    for tau in (2, np.int64(2), np.float32(2), np.float64(2)):
        assert torch.equal(snncore.LIF(tau, v_threshold=np.float16(0.5))(x), expected)


def test_initial_fills_what_state_leaves_out(backend, device):
    def step(x, a, b, c, d, *, rest):
        return x, a, b, c, d

    learned = nn.Parameter(torch.tensor([2.0]))
    layer = snncore.Neuron(step, {"rest": 3.0}, initial={"a": 1, "b": learned, "c": "rest"})
    x = torch.ones(1, 1, device=device)
    state = layer.to(device).scan(x).state
    assert [value.item() for value in state.values()] == [1, 2, 3, 0]
    assert layer.scan(x, {"b": 7}).state["b"].item() == 7
    state["b"].sum().backward()
    assert learned.grad.item() == 1


def test_batch_first(backend, device):
    params, x = fatigue_params(5, device=device), uniform(3, 4, 5, device=device)
    result = snncore.Neuron(fatigue, params, batch_first=True).scan(x, record=["v"])
    expected = loop(fatigue, x.transpose(0, 1), params, record=["v"])
    assert torch.equal(result.spikes, expected.spikes.transpose(0, 1))
    assert torch.equal(result.traces["v"], expected.traces["v"].transpose(0, 1))
    assert torch.equal(result.state["v"], expected.state["v"])
    assert result.spikes.is_contiguous()


def test_stateful_carries_until_reset(backend, device):
    x = uniform(4, 9, device=device)
    whole, stepped, other = snncore.LIF(), snncore.LIF(stateful=True), snncore.LIF(stateful=True)
    other(x[:1])
    for _ in range(2):
        assert torch.equal(torch.cat([stepped(step) for step in x.split(1)]), whole(x))
        snncore.reset(nn.Sequential(nn.Sequential(stepped)))
    assert torch.equal(other(x[1:]), whole(x)[1:])


def test_stale_state_errors_name_the_cure(backend, device):
    layer = snncore.LIF(stateful=True)
    layer(uniform(2, 4, 3, device=device)).sum().backward()
    with pytest.raises(ValueError, match=r"\[4, 3\].*\[1, 3\].*snncore.reset"):
        layer(uniform(2, 1, 3, device=device))
    with pytest.raises(RuntimeError, match=r"detach\(\)"):
        layer(uniform(2, 4, 3, device=device)).sum().backward()


def test_detach_keeps_the_state_and_cuts_the_gradient(backend, device):
    layer = snncore.LeakyIntegrator(stateful=True)
    first, second = (torch.ones(1, 1, device=device, requires_grad=True) for _ in range(2))
    layer(first)
    layer.detach()
    output = layer(second)
    output.backward()
    assert (output.item(), first.grad, second.grad.item()) == (0.75, None, 0.5)


def through_torch_save(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
@pytest.mark.parametrize(
    "make",
    [
        lambda: snncore.PLIF(3.0, stateful=True),
        lambda: snncore.Neuron(fatigue, fatigue_params(5), initial={"v": 0.3}, stateful=True),
    ],
)
def test_copies_go_on_from_the_running_state(backend, device, duplicate, make):
    layer, x = make().to(device), uniform(4, 5, device=device)
    layer(x)
    twin, expected = duplicate(layer), layer.scan(x)
    assert twin.carried_state["v"].grad_fn is None
    assert repr(twin) == repr(layer)
    assert torch.equal(twin.scan(x).state["v"], expected.state["v"])
    twin.surrogate.alpha = 9.0
    assert layer.surrogate.alpha != 9


def test_pickle_names_only_public_modules():
    strings = [arg for _, arg, _ in pickletools.genops(pickle.dumps(snncore.LIF()))]
    assert {s for s in strings if str(s).startswith("snncore")} == {"snncore", "snncore.surrogate"}


def test_pickle_opens_where_its_backend_is_missing():
    saved = pickle.dumps(snncore.LIF(backend="triton")).replace(b"triton", b"absent")
    layer = pickle.loads(saved)
    with pytest.raises(snncore.BackendError, match="absent"):
        layer(torch.ones(1, 1))
    layer.backend = "reference"
    assert layer(torch.full((1, 1), 2.0)).item() == 1


def test_plif_parameter_shape():
    assert snncore.PLIF(torch.full((3, 1), 2.0)).w.shape == (3, 1)
    layer = snncore.PLIF()
    layer.load_state_dict({"w": torch.tensor(0.5)})
    assert layer.w.tolist() == [0.5]


def test_parametrization(backend, device):
    layer = snncore.LeakyIntegrator(nn.Parameter(torch.ones(1))).to(device)
    parametrize.register_parametrization(layer, "tau", nn.Threshold(2, 4))
    assert layer(torch.ones(1, 1, device=device)).item() == 0.25


def test_meta_device():
    with torch.device("meta"):
        assert snncore.PLIF()(torch.empty(4, 2, 3)).shape == (4, 2, 3)


def test_a_deleted_layer_frees_its_step_and_input(backend, device):
    layer, x = snncore.Neuron(lambda x, v: (x + v, v)), uniform(2, 3, device=device)
    layer(x)
    references = [weakref.ref(held) for held in (layer, layer._step, x)]
    del layer, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3

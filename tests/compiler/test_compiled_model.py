"""A compiled model is still its model: it follows what users change, and can be copied."""

import contextlib
import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import real_peers
import snncore
from compiled_models import (
    Net,
    assert_equal,
    assert_trains_as_plain,
    conv,
    each,
    images,
    lif,
    logged,
    norm,
    pair,
    slow,
    step,
)
from snncore.backends.reference import ReferenceBackend
from snncore.compat.spikingjelly import functional, neuron

DROPPED = "stateless=True.*stateless=False"
NEURONS = {
    "native": lambda: lif(stateful=True),
    "node": lambda: neuron.LIFNode(v_threshold=0.3, step_mode="m"),
}


def block(n, x):
    return n.lif(each(n.bn, each(n.conv, x)))


def net(body=block, **others):
    return Net(body, **{"conv": conv(), "bn": norm(), "lif": lif()} | others)


def state_of(layer):
    return layer.carried_state["v"] if isinstance(layer, snncore.Neuron) else layer.v


def test_the_model_stays_what_it_is(device):
    model, x = net().to(device, torch.float64), images().to(device)
    keys = [*model.state_dict()]
    assert snncore.compile(model) is model
    assert (type(model), [*model.state_dict()]) == (Net, keys)
    model(x)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with logged() as log:
            assert_equal(other(x), model(x))
        assert not log.lines
        assert b"compile" not in pickle.dumps(other).replace(b"compiled_models", b"").replace(
            b"test_compile", b""
        )


def test_a_copy_of_a_parametrized_model_stands_alone(device):
    model = snncore.compile(parametrizations.weight_norm(nn.Linear(2, 2)).to(device))
    other, x = copy.deepcopy(model), torch.ones(2, device=device)
    nn.init.constant_(other.bias, 100)
    assert other(x).min() > 50 > model(x).max()


def with_torch(model):
    model.compile(backend="snncore")
    return model


@pytest.mark.parametrize(
    ("compile", "where"), [(snncore.compile, ""), (snncore.compile, "bn"), (with_torch, "lif")]
)
def test_a_hook_that_comes_later_fires_and_one_that_goes_stops(compile, where, device):
    plain, x = net().to(device, torch.float64), images()
    models = (compile(copy.deepcopy(plain)), plain)
    for _ in range(3):
        assert_equal(*(step(model, x) for model in models))
    hooks = [m.get_submodule(where).register_forward_hook(lambda _, a, y: y * 2) for m in models]
    assert_equal(*(step(model, x) for model in models))
    for hook in hooks:
        hook.remove()
    assert_equal(*(step(model, x) for model in models))


@slow
def test_a_global_hook_fires(device):
    compiled, plain = pair(net(), device)
    assert_equal(step(compiled, x := images()), step(plain, x))
    hook = nn.modules.module.register_module_forward_hook(
        lambda layer, _, y: y * 2 if isinstance(layer, nn.Conv2d) else y
    )
    with hook:
        assert_equal(step(compiled, x), step(plain, x))


@pytest.mark.parametrize("by", ["use_backend", "SNN_BACKEND"])
def test_a_backend_that_is_chosen_later_runs(by, add_backend, device, monkeypatch):
    class Later(ReferenceBackend):
        name = "later"

        def build(self, job):
            jobs.append(job)
            return super().build(job)

    (compiled, _), jobs = pair(net(lambda n, x: n.lif(x)), device), []
    for _ in range(4):
        expected = step(compiled, x := images())
    name = add_backend(Later())
    if by == "SNN_BACKEND":
        monkeypatch.setenv(by, name)
    with snncore.use_backend(name) if by == "use_backend" else contextlib.nullcontext():
        found = step(compiled, x)
    assert jobs
    assert_equal(found[0], expected[0])


def test_a_hook_that_reads_spikes_keeps_the_fusion(device, channels_last):
    def trained(model):
        seen = []
        with model.lif.register_forward_hook(lambda _, args, spikes: seen.append(spikes)):
            loss = model(x).square().sum()
        seen[0].retain_grad()
        (loss + seen[0].view(-1).mean()).backward()
        return seen[0], seen[0].grad, model.conv.weight.grad

    x = images().to(device)
    compiled, plain = pair(net(lambda n, x: each(n.conv, block(n, x))), device)
    with logged() as log:
        assert_equal(trained(compiled), trained(plain))
    assert log.fused == ["bn"]


@pytest.mark.parametrize("kind", NEURONS)
def test_a_threshold_on_a_schedule_compiles_twice(kind, device):
    def body(n, x):
        y = each(n.bn, each(n.conv, x))
        return y.sin() * n.gain + n.lif(y)

    compiled, plain = pair(net(body, lif=NEURONS[kind]()), device)
    with logged() as log:
        for count in range(8):
            for model in (compiled, plain):
                model.lif.v_threshold, model.gain = 0.2 + 0.11 * count, 1.5 / (1 + count)
            assert_equal(step(compiled, x := images()), step(plain, x))
    assert (log.graphs, log.figure("changing numbers"), len(log.fused)) == (2, 2, 2)


@slow
def test_a_node_that_branches_on_a_changing_number(device):
    class Branching(neuron.IFNode):
        def neuronal_charge(self, x):
            self.v = self.v + (x if self.v_threshold > 0.4 else -x)

    class ByType(neuron.IFNode):
        def neuronal_charge(self, x):
            self.v = self.v + (x if isinstance(self.v_threshold, float) else -x)

    for cls in (Branching, ByType):
        compiled, plain = pair(net(lif=cls(step_mode="m")), device)
        for threshold in (0.2, 0.3, 0.5):
            compiled.lif.v_threshold = plain.lif.v_threshold = threshold
            assert_equal(step(compiled, x := images()), step(plain, x))


def test_a_branch_and_a_graph_break(device):
    def body(n, x):
        y = block(n, x)
        return n.second(each(n.bn2, y if x.sum() > 0 else -y))

    compiled, plain = pair(net(body, bn2=norm(), second=lif()), device)
    with logged() as log:
        for sign in (1, -1, 1, -1):
            assert_equal(step(compiled, x := images() + sign), step(plain, x))
    assert len(log.fused) == 3


@pytest.mark.parametrize("kind", NEURONS)
def test_a_state_is_carried_unless_the_model_is_stateless(kind, device):
    compiled, plain = pair(net(lif=NEURONS[kind]()), device)
    stateless, x = snncore.compile(copy.deepcopy(plain), stateless=True), images().to(device)
    first = plain(x)
    assert_equal((compiled(x), compiled(x)), (first, plain(x)))
    assert_equal(state_of(compiled.lif), state_of(plain.lif))
    assert_equal([stateless(x), stateless(x)], [first, first])
    for read in (lambda: state_of(stateless.lif), lambda: stateless.lif(x)):
        with pytest.raises(snncore.SnnError, match=DROPPED):
            read()
    with warnings.catch_warnings(action="error"):
        assert_equal(copy.deepcopy(stateless)(x), first)
    functional.reset_net(stateless)
    assert_equal(stateless.forward(x), first)


def test_a_stateless_model_carries_its_state_within_a_call(device):
    def body(n, x):
        return torch.stack([n.lif(n.bn(n.conv(current))) for current in x]), n.lif.v * 1

    model = net(body, lif=neuron.LIFNode(v_threshold=0.3))
    assert len(assert_trains_as_plain(model, device, stateless=True).fused) == 1


def test_converted_snntorch_neurons(device):
    import snntorch

    def body(n, x):
        return torch.stack([n.lif(n.bn(n.conv(current))) for current in x[:2]])

    model = snncore.convert(net(body, lif=snntorch.Leaky(0.8, 0.3, init_hidden=True)))
    compiled, plain = pair(model, device, stateless=True)
    with logged() as log:
        for slope in (25, 25, 3):
            for each_model in (compiled, plain):
                if slope == 3:
                    each_model.lif.spike_grad = snntorch.surrogate.fast_sigmoid(slope)
            assert_equal(step(compiled, x := images())[:3], step(plain, x)[:3])
    assert len(log.fused) == log.graphs


def test_a_converted_neuron_that_has_no_gradient_in_eval_mode(device):
    with real_peers.spikingjelly(real_peers.OLD, "activation_based") as library:
        model = snncore.convert(nn.Sequential(library.neuron.LIFNode(step_mode="m")))
        model, x = snncore.compile(model, stateless=True), images().to(device).requires_grad_()
        with logged() as log:
            tracked = [model.train(mode)(x).requires_grad for mode in (False, True, False)]
    assert (tracked, log.graphs) == ([False, True, False], 2)


def test_a_scheduled_divisor_that_reaches_zero_raises(device):
    model, x = snncore.compile(Net(lambda n, x: x * (1 / (n.heat - 0.25)))), images().to(device)
    for model.heat in (0.9, 0.7, 0.5, 0.4, 0.3):
        assert_equal(model(x), x / (model.heat - 0.25))
    model.heat = 0.25
    with pytest.raises(ZeroDivisionError):
        model(x)


@pytest.mark.parametrize("stateless", [False, True])
def test_a_replica_and_a_shallow_copy_run_themselves(stateless, device):
    model = Net(lambda n, x: n.lif(x) * n.gain, lif=NEURONS["node"]())
    model.gain, x = 1.0, images().to(device)
    expected = snncore.compile(model, stateless=stateless)(x)
    for other in (model._replicate_for_data_parallel(), copy.copy(model)):
        snncore.reset(model)
        other.gain = 3.0
        assert_equal(other(x), 3 * expected)


@pytest.mark.gpu
def test_under_data_parallel(device):
    compiled, plain = pair(net(lambda n, x: block(n, x.transpose(0, 1)).sum(0)), device)
    models = [nn.DataParallel(model, [0, 0]) for model in (compiled, plain)]
    for _ in range(4):
        x = images(4).transpose(0, 1)
        assert_equal(*(step(model, x)[:3] for model in models))


def test_a_recurrent_layer(device):
    model = nn.Sequential(nn.Linear(4, 8), snncore.Recurrent(lif(stateful=True), 8))
    x = 3 * torch.randn(5, 3, 4)
    assert assert_trains_as_plain(model, device, x, stateless=True).graphs == 1


@pytest.mark.parametrize("backend", ["aot_eager", "snncore"])
def test_inside_torchs_own_compiler(backend, device):
    compiled, plain = pair(net(lif=NEURONS["node"]()), device, stateless=True)
    outer, x = torch.compile(nn.Sequential(compiled), backend=backend), images().to(device)
    expected = plain(x)
    assert_equal([outer(x), outer(x)], [expected, expected])


@slow
def test_an_optimized_model_and_inference_mode(device):
    compiled, plain = pair(net().eval(), device)
    snncore.optimize(compiled, x := images().to(device))
    with torch.inference_mode(), logged() as log:
        for _ in range(4):
            assert_equal(compiled(x := x.roll(1)), plain(x))
    assert log.fused == ["bn"]


@slow
def test_many_models_of_one_class_are_each_compiled(device):
    x = torch.ones(2, 3, device=device)
    with logged() as log:
        for threshold in range(40):
            snncore.compile(nn.Threshold(threshold, 0))(x)
    assert log.graphs == 40


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: snncore.compile(block), "model must be"),
        (lambda: snncore.compile(net(), stateless="yes"), "stateless must be True or False"),
        (lambda: snncore.compile(net(), cuda_graphs=0), "cuda_graphs must be True or False"),
        (lambda: snncore.compile(nn.DataParallel(net())), "wrap it afterwards"),
        (lambda: snncore.compile(torch.compile(net())), "on the model itself"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(TypeError, match=message):
        call()

"""What a fused BatchNorm reads where it lies: running statistics, and shortcuts from outside."""

import pytest
import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

from compiled_models import (
    Net,
    assert_equal,
    assert_trains_as_plain,
    conv,
    each,
    images,
    lif,
    logged,
    loss_of,
    norm,
    pair,
)


def net(body):
    norms = {"bn": norm(), "bn2": norm(affine=False)}
    for layer in norms.values():
        layer.running_mean.normal_()
        layer.running_var.uniform_(0.5, 2)
    return Net(body, conv=conv(), conv2=conv(), lif=lif(), **norms)


def first(n, x):
    return each(n.bn, each(n.conv, x))


def operations_of(run):
    with profile(activities=[ProfilerActivity.CPU]) as found:
        run()
    return [event.name.removeprefix("aten::") for event in found.events() if not event.cpu_parent]


def test_inference_computes_no_vector_ahead_of_the_neuron(device):
    def body(n, x):
        total = first(n, x) + each(n.bn2, each(n.conv2, x))
        return n.lif(total) * total

    compiled, plain = pair(net(body).eval(), device, cuda_graphs=False)
    x = images().to(device)
    with torch.no_grad(), logged() as log:
        for _ in range(2):
            assert_equal(compiled(x), plain(x))
            for model in (compiled, plain):
                model.bn.running_var.mul_(2)
        calls = operations_of(lambda: compiled(x))
    assert log.fused == ["bn", "bn2"]
    assert not {"rsqrt_", "add", "sub", "ones_like", "batch_norm"}.intersection(calls)


def test_statistics_that_change_before_the_neuron_runs(device):
    def body(n, x):
        y = first(n, x)
        running = (n.bn.running_mean, n.bn.running_var)
        other = functional.batch_norm(x.flatten(0, 1), *running, training=True, momentum=0.9)
        return n.lif(y), other

    compiled, plain = pair(net(body).eval(), device)
    with torch.no_grad():
        assert_equal(compiled(x := images().to(device)), plain(x))


def changed_later(n, x):
    identity = x.sin()
    spikes = n.lif(identity + first(n, x))
    identity[0] = 1
    return spikes * identity


SHORTCUTS = {
    "given": lambda n, x: n.lif(x + first(n, x.sin())),
    "returned": lambda n, x: (n.lif((y := x.sin()) + first(n, x)), y),
    "changed": changed_later,
}


@pytest.mark.usefixtures("channels_last")
@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_shortcut_that_others_see(name, device):
    assert assert_trains_as_plain(net(SHORTCUTS[name]), device).fused == ["bn"]


def test_the_caller_may_change_a_shortcut_before_backward(device):
    gradients, x = [], images().to(device)
    for model in pair(net(SHORTCUTS["given"]), device):
        spikes = model(given := x.clone())
        given.zero_()
        loss_of(spikes).backward()
        gradients.append(model.conv.weight.grad)
    assert_equal(*gradients)


@pytest.mark.parametrize(("name", "copies"), [("given", 1), ("kept", 0)])
def test_a_shortcut_that_a_convolution_keeps_needs_no_copy(name, copies, device):
    bodies = SHORTCUTS | {"kept": lambda n, x: n.lif(x + first(n, x))}
    model, _ = pair(net(bodies[name]), device, cuda_graphs=False)
    x = images().to(device)
    model(x)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as found:
        model(x)
    clones = [event for event in found.events() if event.name == "aten::clone"]
    assert [event.input_shapes[0] for event in clones].count([*x.shape]) == copies

"""The rest of torch's tools for speed and memory. test_compile.py has tracing and export."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint

import snncore
from snncore.testing.oracle import assert_close, fatigue, fatigue_params, uniform


def network(device):
    mine = snncore.Neuron(fatigue, fatigue_params(16))
    layers = [nn.Linear(8, 16), mine, nn.Linear(16, 16), snncore.PLIF(v_threshold=0.1)]
    return nn.Sequential(*layers, snncore.LeakyIntegrator()).to(device)


def gradients(model, output):
    return output.detach(), *torch.autograd.grad(output.square().sum(), list(model.parameters()))


def keep_neurons(context, op, *arguments, **options):
    return "snncore" in str(op)


SELECTIVE = functools.partial(checkpoint.create_selective_checkpoint_contexts, keep_neurons)


@pytest.mark.parametrize("steps", [4, 20])
@pytest.mark.parametrize(
    "options", [{}, {"use_reentrant": True}, {"context_fn": SELECTIVE}], ids=lambda o: str([*o])
)
def test_checkpoint(backend, device, steps, options):
    model, x = network(device), uniform(steps, 3, 8, device=device)
    for neuron in model:
        neuron.backend = backend  # The recomputation may run on autograd's own thread.
    wanted = gradients(model, model(x))
    output = checkpoint.checkpoint(model, x, **{"use_reentrant": False} | options)
    output.square().sum().backward()
    assert all(map(torch.equal, [output, *(p.grad for p in model.parameters())], wanted))


def test_saved_tensors_that_come_back_in_another_layout(kernel_backend, device):
    layer, x = snncore.LIF(), uniform(3, 20, 5, device=device).transpose(0, 1)
    wanted = torch.autograd.grad(layer(x).sum(), x)[0]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        spikes = layer(x)
    assert torch.equal(torch.autograd.grad(spikes.sum(), x)[0], wanted)


@pytest.mark.parametrize("first", [True, False])
def test_inference_mode_before_or_after_training(backend, device, first):
    model, x = network(device), uniform(20, 3, 8, device=device)
    model.append(stateful := snncore.LIF(v_threshold=0.01, stateful=True))
    wanted = gradients(twin := copy.deepcopy(model), twin(x))
    if not first:
        model(x)
    with torch.inference_mode():
        for _ in range(2):
            stateful.reset()
            output = model(x.clone())
            assert output.is_inference()
            assert torch.equal(output, wanted[0])
    stateful.reset()
    assert all(map(torch.equal, gradients(model, model(x)), wanted))


def test_a_tracer_sees_the_op_after_the_layer_is_warm(kernel_backend, device):
    layer, (x, other) = snncore.LIF(), uniform(2, 4, 9, device=device).detach()
    layer(x)
    assert torch.equal(make_fx(lambda x: layer(x))(x)(other), layer(other))


def test_inductor_with_dynamic_shapes(device):
    torch.compiler.reset()
    layer = snncore.PLIF().to(device)
    fast = torch.compile(lambda x: layer(2 * x) * 3, fullgraph=True, dynamic=True)
    for index, shape in enumerate([(20, 6, 7), (4, 3, 5), (35, 2, 9), (16, 4, 4)]):
        x = uniform(*shape, device=device)
        # torch tells apart no checkpoint, one, and several.
        with torch.compiler.set_stance("fail_on_recompile" if index > 2 else "default"):
            got = gradients(layer, fast(x))
        for pair in zip(got, gradients(layer, layer(2 * x) * 3), strict=True):
            assert_close(*pair)


def train(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [4, 20])
def test_reduce_overhead(kernel_backend, device, steps):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    eager = network(device).double()
    fast = torch.compile(copy.deepcopy(eager), mode="reduce-overhead", fullgraph=True)
    runs = [(model, torch.optim.SGD(model.parameters(), 0.1)) for model in (fast, eager)]
    for x in uniform(5, steps, 3, 8, device=device, dtype=torch.float64).detach():
        assert_close(*(train(*run, x).clone() for run in runs))
    for pair in zip(fast.parameters(), eager.parameters(), strict=True):
        assert_close(*pair)
    assert not counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, False).new_graph_id().id > 0


@pytest.mark.gpu
def test_whole_training_step_in_a_cuda_graph(kernel_backend, device):
    eager = network(device)
    captured = copy.deepcopy(eager)
    runs = [(m, torch.optim.Adam(m.parameters(), capturable=True)) for m in (captured, eager)]
    x = uniform(20, 64, 8, device=device).detach()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for run in runs:
            train(*run, x)
    with torch.cuda.graph(graph, stream=stream):
        loss = train(*runs[0], x)
    for _ in range(3):
        x.uniform_(0, 3)
        graph.replay()
        assert_close(loss, train(*runs[1], x))
    for pair in zip(captured.parameters(), eager.parameters(), strict=True):
        assert_close(*pair)


@pytest.mark.gpu
def test_first_call_during_capture_and_replay_after_the_layer_is_gone(kernel_backend, device):
    def make():
        return snncore.Neuron(lambda x, v: (v * 0.4321 + x, v * 0.4321 + x))

    x, graph = uniform(20, 64, device=device).detach(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = make()(x)
    for gain in range(70):  # Enough other programs to push that one out of every cache.
        snncore.Neuron(lambda x: x * gain)  # noqa: B023
    x.uniform_()
    graph.replay()
    assert torch.equal(output, snncore.scan(make()._step, x, backend="reference").spikes)

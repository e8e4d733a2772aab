"""A change in place to what a layer keeps gives the plain loop's gradient, or an error."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import snncore
from compiled_models import Net
from snncore.compat.spikingjelly import neuron
from snncore.testing.oracle import assert_close, uniform

pytestmark = pytest.mark.usefixtures("quick_kernels")
CURE = r"(?s)inplace operation.*`x = x \+ y`"
checkpointed = functools.partial(checkpoint, use_reentrant=False)


def hooked(pack, inner=contextlib.nullcontext):
    def run(block, x):
        with saved_tensors_hooks(pack, lambda tensor: tensor), inner():
            return block(x)

    return run


def selective(block, x):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpointed(block, x, context_fn=contexts)


SHARING = {
    "checkpoint": checkpointed,
    "selective checkpoint": selective,
    "hooks that keep the tensor": hooked(torch.Tensor.detach),
}
LAYERS = {
    "neuron": snncore.PLIF,
    "node": neuron.MultiStepLIFNode,
    "recurrent": lambda: snncore.Recurrent(snncore.LIF(), 8),
}


def residual(layer, in_place=True):
    """It changes what the layer saves, twice."""

    def block(x):
        snncore.reset(layer)
        y = x * 1
        for _ in range(2):
            spikes = layer(y)
            kept, other = (spikes, y) if isinstance(layer, snncore.Recurrent) else (y, spikes)
            y = kept.add_(other) if in_place else kept + other
        return y.sin()

    return block


def gradients(run, block, layer, x):
    return torch.autograd.grad(run(block, x).sum(), [x, *layer.parameters()])


def assert_same_as_plain(run, block, plain, layer, x):
    expected = gradients(lambda block, x: block(x), plain, layer, x)
    for pair in zip(gradients(run, block, layer, x), expected, strict=True):
        assert_close(*pair)


@pytest.fixture(params=LAYERS)
def layer(request, device):
    return LAYERS[request.param]().to(device)


@pytest.fixture
def x(device):
    return uniform(6, 3, 8, high=3, device=device)


@pytest.mark.parametrize("way", SHARING)
def test_a_change_that_backward_would_see_is_refused(layer, x, way):
    with pytest.raises(RuntimeError, match=CURE):
        gradients(SHARING[way], residual(layer), layer, x)
    plain = residual(layer, in_place=False)
    assert_same_as_plain(SHARING[way], plain, plain, layer, x)


@pytest.mark.parametrize("way", ["checkpoint", "hooks that keep the tensor"])
@pytest.mark.thinned
def test_a_compiled_layer_keeps_a_copy(layer, x, way):
    torch.compiler.reset()
    compiled = copy.deepcopy(layer)
    compiled.compile(backend="aot_eager", fullgraph=True)
    plain = residual(layer, in_place=False)
    expected = gradients(lambda block, x: block(x), plain, layer, x)
    compiled(x * 1)  # With no hooks, which must not serve for the call that has them.
    for pair in zip(
        gradients(SHARING[way], residual(compiled), compiled, x), expected, strict=True
    ):
        assert_close(*pair)


@pytest.mark.parametrize("kind", ["neuron", "recurrent"])
def test_an_exported_and_compiled_layer_keeps_a_copy(kind, x):
    layer = LAYERS[kind]().to(x.device)
    compiled = torch.compile(torch.export.export(layer, (x,)).module(), backend="aot_eager")

    def block(x):
        y = x * 1
        spikes = compiled(y)
        return y.add_(spikes).sin() + spikes.mul_(2)

    def plain(x):
        return (x + layer(x)).sin() + layer(x) * 2

    assert_same_as_plain(checkpointed, block, plain, layer, x)


def test_a_fused_batch_norm_refuses_it_too(x):
    layer = snncore.NormNeuron(nn.BatchNorm1d(8), snncore.LIF()).to(x.device)
    with pytest.raises(RuntimeError, match=CURE):
        gradients(checkpointed, residual(layer), layer, x)


@pytest.mark.parametrize("inner", [contextlib.nullcontext, snncore.packed_spikes])
def test_hooks_that_copy_give_the_right_gradient(layer, x, inner):
    run = hooked(lambda tensor: tensor.detach().clone(), inner)
    assert_same_as_plain(run, residual(layer), residual(layer, in_place=False), layer, x)


def test_a_change_that_checkpointing_does_not_repeat_is_harmless(x):
    layer = snncore.PLIF().to(x.device)

    def block(x):
        y = x * 1
        return y.add_(layer(y))

    assert_same_as_plain(checkpointed, block, lambda x: x + layer(x), layer, x)


def test_a_checkpointed_block_may_limit_its_constants_in_place(x):
    layer = snncore.LIF(nn.Parameter(torch.full((8,), 2.0)), v_threshold=torch.ones(8)).to(x.device)

    def block(x):
        with torch.no_grad():
            layer.tau.clamp_(min=1)
            layer.v_threshold.clamp_(min=0.5)
        return layer(x).sin()

    assert_same_as_plain(checkpointed, block, lambda x: layer(x).sin(), layer, x)


def test_the_meta_device():
    x = torch.empty(6, 3, 8, device="meta", requires_grad=True)
    assert torch.autograd.grad(checkpointed(snncore.LIF(), x).sum(), x)[0].shape == x.shape


def test_the_error_names_the_layer(x):
    for make in (snncore.LIF, neuron.MultiStepIFNode):
        model = nn.ModuleDict({"blocks": nn.Sequential(make(), make())})
        y = x * 1
        y += model.blocks[1](y)
        with pytest.raises(RuntimeError, match=f"{CURE}.*'blocks.1' .{make.__name__}"):
            (y + model.blocks[0](x)).sum().backward()


def after_a_break(n, x):
    spikes = n.layer(y := x * 1)
    torch._dynamo.graph_break()
    return y.add_(spikes) + spikes.mul_(2)


def behind_a_view(n, x):
    view = (y := x * 1).flatten(0, 1)
    spikes = n.layer(y)
    y += spikes
    spikes[0] = 0
    return view.view_as(y) * spikes


UNDER_COMPILE = {
    "its own input": lambda n, x: x.add_(n.layer(x)),
    "a later graph": after_a_break,
    "a view": behind_a_view,
    "the caller": lambda n, x: ((y := x * 1), n.layer(y)),
    "a checkpoint": lambda n, x: checkpointed(residual(n.layer), x),
}


@pytest.mark.parametrize("way", UNDER_COMPILE)
@pytest.mark.thinned
def test_compile_always_allows_it(layer, x, way):
    def trained(model):
        outputs = model(x * 1)
        outputs = outputs[0].add_(outputs[1].mul_(2)) if way == "the caller" else outputs
        return torch.autograd.grad(outputs.sin().sum(), [x, *model.parameters()])

    model = Net(UNDER_COMPILE[way], layer=layer)
    plain = copy.deepcopy(model)
    plain.layer.register_forward_pre_hook(lambda _, inputs: inputs[0].clone())
    plain.layer.register_forward_hook(lambda _, inputs, output: output.clone())
    torch.compiler.reset()
    snncore.compile(model)
    for _ in range(4 if x.is_cuda else 1):  # The last ones are replayed.
        snncore.reset(nn.ModuleList([model, plain]))
        torch.testing.assert_close(trained(model), trained(plain))

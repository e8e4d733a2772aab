"""The benchmark's networks, shrunk. Compiled or as a peer runs it, each equals the plain one."""

import copy

import catalog
import peers
import pytest
import torch
from parts import networks

import pairwise
import real_peers
import snncore
from compiled_models import assert_equal, step

# The shape of the input, and the sizes that shrink the model.
SMALL = {
    "SEW-ResNet-18": ((2, 2, 3, 64, 64), {}),
    "CIFAR Spikformer": ((2, 2, 3, 16, 16), {}),
    "Spikformer": ((2, 2, 3, 64, 64), {}),
    "DVSGestureNet": ((3, 2, 2, 128, 128), {"width": 4}),
    "MS-ResNet-18": ((2, 2, 3, 64, 64), {"width": 4}),
    "MS transformer": ((2, 2, 3, 32, 32), {"width": 16, "depth": 1}),
    "VGG-11": ((3, 2, 2, 48, 48), {"width": 4}),
    "LayerNorm tokens": ((3, 2, 5, 64), {"width": 16}),
    "U-Net": ((3, 2, 2, 16, 16), {"width": 4}),
    "Gated attention": ((3, 2, 3, 16, 16), {"width": 16}),
    "Separable": ((3, 2, 3, 32, 32), {"width": 4}),
    "DenseNet": ((3, 2, 2, 32, 32), {"width": 4}),
    "Attention gates": ((3, 2, 2, 16, 16), {"width": 4, "steps": 3}),
    "tdBN ResNet-19": ((3, 2, 3, 8, 8), {"width": 4}),
    "GroupNorm ResNet": ((3, 2, 3, 8, 8), {"width": 8}),
    "RMSNorm tokens": ((3, 2, 5, 64), {"width": 16}),
    "Autoencoder": ((3, 4, 3, 16, 16), {"width": 4}),
}
QUICK = ["Attention gates"]
each_network = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pairwise.marks()) for name in SMALL]
)


@pytest.fixture
def library():
    with real_peers.spikingjelly(real_peers.NEW, "activation_based") as library:
        yield library


def shrunk(name, library):
    """Its thresholds are low, so that each layer fires."""
    network = catalog.NETWORKS[name]
    if network.make.__module__ == catalog.__name__:
        real_peers.import_model("sew_resnet")  # This imports all of SpikingJelly's models.
    model = network.model(**SMALL[name][1])
    for module in model.modules():
        if isinstance(module, library.neuron.LIFNode):
            module.v_threshold = 0.05
    return model


def test_each_model_is_here():
    assert {name.partition(",")[0] for name in catalog.ALL} == SMALL.keys()


@each_network
def test_training_and_inference_equal_the_plain_ones(name, library, device, channels_last):
    plain, shape = shrunk(name, library).to(device, torch.float64), SMALL[name][0]
    compiled = snncore.compile(snncore.convert(copy.deepcopy(plain)), stateless=True)
    calls = 4 if device.type == "cuda" else 2  # There, the last two are replayed.

    def at_rest(model):
        library.functional.reset_net(model)
        return model

    for seed in range(calls):
        x = torch.randn(shape)
        expected = step(at_rest(plain), x, seed)
        assert expected[2][0].any(), "no gradient reaches the input"
        assert_equal(step(at_rest(compiled), x, seed), expected)

    networks.calibrate(at_rest(plain), x.to(device, torch.float64))
    compiled.load_state_dict(plain.state_dict())
    plain.eval(), compiled.eval()
    with torch.no_grad():
        for _ in range(calls):
            x = torch.randn(shape, device=device, dtype=torch.float64)
            expected = at_rest(plain)(x)
            assert expected.std(1).any(), "the output does not depend on the input"
            assert_equal(at_rest(compiled)(x), expected)
    assert_equal([*compiled.buffers()], [*plain.buffers()])


@each_network
@pytest.mark.parametrize("change", [peers.as_plain_loops, peers.on_its_fast_path])
def test_a_peer_computes_the_same_model(name, change, library):
    """The peers' neurons keep a float32 state, which is all that rounds."""
    plain, x = shrunk(name, library).double(), torch.randn(SMALL[name][0])
    peer = change(copy.deepcopy(plain))
    assert_equal(step(peer, x), step(plain, x), tolerance=1e-4)

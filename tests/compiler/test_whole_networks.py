"""The benchmark's networks, compiled, against SpikingJelly's own neurons, in float64."""

import copy

import membrane_models
import pytest
import torch

import pairwise
import real_peers
import snncore
from compiled_models import assert_equal, logged, step


def lif(library):
    settings = {"surrogate_function": library.surrogate.ATan(), "detach_reset": True}
    return {"v_threshold": 0.05, **settings}


def sew(library):
    make = real_peers.import_model("sew_resnet").sew_resnet18
    return make(cnf="ADD", spiking_neuron=library.neuron.LIFNode, **lif(library))


def gestures(library):
    make = real_peers.import_model("parametric_lif_net").DVSGestureNet
    return make(4, spiking_neuron=library.neuron.LIFNode, **lif(library))


def membrane(make, **sizes):
    return lambda library: make(lambda: library.neuron.LIFNode(**lif(library)), **sizes)


def spikformer(name):
    return lambda library: getattr(real_peers.import_model("spikformer"), name)()


def slow(*row, **options):
    return pytest.param(*row, marks=pairwise.marks(), **options)


@pytest.mark.parametrize(
    ("make", "image"),
    [
        pytest.param(membrane(membrane_models.Transformer, width=16, depth=1), (3, 32), id="MS"),
        slow(membrane(membrane_models.resnet18, width=4), (3, 64), id="MS-ResNet"),
        slow(gestures, (2, 128), id="DVSGestureNet"),
        slow(sew, (3, 64), id="SEW"),
        slow(spikformer("spikformer_cifar10"), (3, 32), id="CIFAR Spikformer"),
        slow(spikformer("spikformer_s"), (3, 64), id="Spikformer"),
    ],
)
def test_every_batch_norm_fuses_and_training_is_the_same(make, image, device, channels_last):
    with real_peers.spikingjelly(real_peers.NEW, "activation_based") as library:
        plain = make(library).to(device, torch.float64)
        library.functional.set_step_mode(plain, "m")
        compiled = snncore.compile(snncore.convert(copy.deepcopy(plain)), stateless=True)
        with logged() as log:
            for seed in range(4):
                x = torch.randn(2, 2, image[0], image[1], image[1])
                library.functional.reset_net(plain)
                expected = step(plain, x, seed)
                assert expected[0][0].std() > 0
                assert_equal(step(compiled, x, seed), expected)
    norms = [name for name, _ in plain.named_buffers() if name.endswith("running_mean")]
    assert (len(log.fused), log.graphs) == (len(norms), 1), log.lines
    assert log.count("are replayed") == (device.type == "cuda")

"""Our layers beside SpikingJelly's own: outputs, gradients, and checkpoints in both directions."""

import copy
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import pairwise
import real_peers
import snncore
from compiled_models import logged, slow
from real_peers import assert_same, currents, with_gradients
from snncore.backends import selection
from snncore.compat.spikingjelly import functional, layer, neuron, surrogate

pytestmark = [
    pytest.mark.usefixtures("quick_kernels"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
with_step_modes = real_peers.fixture("sj", real_peers.ACTIVATION_BASED)
oldest = real_peers.fixture("old_sj", real_peers.EVERY_API[:1])
OURS = SimpleNamespace(layer=layer, neuron=neuron, functional=functional, surrogate=surrogate)


def plain(name, *arguments):
    return lambda lib: getattr(lib.layer, name)(*arguments)


def linear_container(lib, *before, size=4, **options):
    node = lib.neuron.ParametricLIFNode(v_threshold=0.2)
    inner = nn.Sequential(*before, node) if before else node
    return lib.layer.LinearRecurrentContainer(inner, 4, size, **options)


# Each has its number of axes after [T, batch, channels].
LAYERS = {
    **{
        f"{name}{axes}d": (plain(f"{name}{axes}d", *arguments), axes)
        for name, arguments in {
            "Conv": (4, 6, 3, 2, 1),
            "ConvTranspose": (4, 6, 3, 2),
            "BatchNorm": (4, 1e-3, 0.3),
            "MaxPool": (2,),
            "AvgPool": (3, 2),
            "AdaptiveAvgPool": (2,),
        }.items()
        for axes in (1, 2, 3)
    },
    "GroupNorm": (plain("GroupNorm", 2, 4), 2),
    "Flatten": (plain("Flatten"), 2),
    "Linear": (plain("Linear", 4, 3), 0),
    "VotingLayer": (plain("VotingLayer", 2), 0),
    "Dropout": (plain("Dropout", 0.3), 1),
    "Dropout2d": (plain("Dropout2d", 0.4), 2),
    "ElementWiseRecurrentContainer": (
        lambda lib: lib.layer.ElementWiseRecurrentContainer(
            lib.neuron.ParametricLIFNode(), torch.add
        ),
        1,
    ),
    "LinearRecurrentContainer": (linear_container, 0),
    "one with a Linear": (
        lambda lib: linear_container(lib, nn.Linear(4, 7), size=7, bias=False),
        0,
    ),
}


def observed(module, x, mode="m"):
    """Two calls, so that what it carries counts. Then all that a user can see."""
    torch.manual_seed(1)
    outputs = (
        torch.cat([*map(module, x.split(2))]) if mode == "m" else torch.stack([*map(module, x)])
    )
    results = with_gradients([outputs], [x, *module.parameters()])
    functional.reset_net(module)
    return [*results, *(buffer.clone() for buffer in module.buffers())]


def assert_like(ours, real, x, mode="m"):
    assert list(ours.state_dict()) == list(real.state_dict())
    for source, target in ((real, ours), (ours, real)):
        for parameter in source.parameters():
            # A GPU would draw other numbers, with which all neurons may fire.
            parameter.data.copy_(torch.empty_like(parameter, device="cpu").uniform_(-0.5, 1))
        target.load_state_dict(source.state_dict(), strict=True)
        found, expected = (observed(each, x, mode) for each in (ours, real))
        assert expected[0].std() > 0
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
        ours.eval(), real.eval()


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer(sj, name, device):
    make, axes = LAYERS[name]
    x = currents(4, 3, 4, *[5] * axes, device=device)
    for mode in "sm":
        ours, real = (make(lib).to(x) for lib in (OURS, sj))
        functional.set_step_mode(ours, mode), sj.functional.set_step_mode(real, mode)
        assert_like(pickle.loads(pickle.dumps(ours)), real, x, mode)


def test_the_layers_that_one_version_has(old_sj):
    x = currents(4, 3, 4, 5, 5)
    for make in (plain("MultiStepDropout", 0.3), plain("MultiStepDropout2d")):
        assert_like(make(OURS), make(old_sj), x)
    for make in (LAYERS["ElementWiseRecurrentContainer"][0], linear_container):
        assert_like(make(OURS).double(), make(old_sj).double(), x[..., 0, 0], "s")


def test_upsample():
    with real_peers.spikingjelly(*real_peers.EVERY_API[-1]) as sj:
        ours, real = (lib.layer.Upsample(scale_factor=2, step_mode="m") for lib in (OURS, sj))
        assert_like(ours, real, currents(4, 3, 4, 5, 5))


def test_containers_of_single_steps(sj):
    def make(lib):
        layers = (nn.Linear(4, 5), nn.BatchNorm1d(5), lib.neuron.ParametricLIFNode(v_threshold=0.2))
        return lib.layer.MultiStepContainer(*layers).double()

    x = currents(4, 3, 4)
    assert_like(make(OURS), make(sj), x)
    ours = make(OURS)
    for layers in (ours[0], [ours[0], nn.Tanh()]):
        found, expected = (f.multi_step_forward(x, layers) for f in (functional, sj.functional))
        assert torch.equal(found, expected)


def test_function_forms(sj):
    names = [name for name in surrogate.__all__ if name.islower() and hasattr(sj.surrogate, name)]
    assert len(names) >= 15
    arguments = {"piecewise_leaky_relu": (), "squarewave_fourier_series": (3, 8.0)}
    arguments |= {"s2nn": (3.0, 0.5), "leaky_k_relu": (0.1, 2.0)}
    x = currents(50)
    # 2.0.0 has another slope for the first, and 0.0.0.0.14's backward of the second raises.
    other = "piecewise_leaky_relu" if sj.version == real_peers.NEW else "nonzero_sign_log_abs"
    for name in {*names} - {"heaviside", other}:
        forms = (getattr(lib, name) for lib in (surrogate, sj.surrogate))
        given = arguments.get(name, (1.5,))
        assert_same(*(with_gradients([form.apply(x - 0.5, *given)], [x]) for form in forms), 1e-6)
    node = neuron.IFNode(surrogate_function=lambda u: surrogate.atan.apply(u, 2.0))
    assert snncore.explain(node, x).backend != "reference"
    with pytest.raises(TypeError, match="x, and then alpha"):
        surrogate.sigmoid.apply(x)


def test_step_mode_is_the_last_argument():
    assert layer.Conv1d(1, 2, 3, 1, "same", 1, 1, True, "zeros", "m").step_mode == "m"
    assert repr(layer.Flatten(1, -1, "m")) == "Flatten(start_dim=1, end_dim=-1, step_mode=m)"
    values, indices = layer.MaxPool1d(2, return_indices=True, step_mode="m")(torch.ones(2, 3, 4, 6))
    assert values.shape == indices.shape == (2, 3, 4, 3)


def test_bad_input(sj):
    with pytest.raises(ValueError, match=r"5 axes, but got \[3, 1, 4, 4\].*'s'"):
        layer.Conv2d(1, 1, 1, step_mode="m")(torch.ones(3, 1, 4, 4))
    with pytest.raises(ValueError, match="step_mode must be one of"):
        layer.Linear(1, 1, step_mode="multi")
    with pytest.raises(ValueError, match="p must be"):
        layer.Dropout(1)
    container = linear_container(OURS, step_mode="m")
    container(torch.ones(2, 3, 4))
    with pytest.raises(ValueError, match=r"\[3, 4\].*\[2, 5, 4\].*reset_net"):
        container(torch.ones(2, 5, 4))
    container.reset()
    sj.functional.set_step_mode(container, "m")
    with pytest.raises(ValueError, match="snncore's functional"):
        container(torch.ones(2, 3, 4))


def test_what_a_layer_carries_is_reset_detached_and_moved():
    model = nn.Sequential(layer.Dropout(step_mode="m"), linear_container(OURS, step_mode="m"))
    model(9 * currents(3, 20, 4, dtype=torch.float32))
    mask, y, some = model[0].mask, model[1].y, torch.arange(20) < 10
    snncore.reset(model, some)
    assert torch.equal(model[0].mask[10:], mask[10:]) > torch.equal(model[0].mask[:10], mask[:10])
    assert torch.equal(model[1].y, y * ~some[:, None])
    functional.detach_net(model.double())
    assert (model[1].y.dtype, model[1].y.requires_grad) == (torch.float64, False)
    snncore.reset(model)
    assert model[0].mask is model[1].y is None


def one_kernel(container, x):
    """Whether a sequence makes one autograd node for all its steps."""
    is_fused = "Stack" not in (name := container(x).grad_fn.name()) and "Cat" not in name
    functional.reset_net(container)
    return is_fused


@pytest.mark.parametrize("name", ["LinearRecurrentContainer", "one with a Linear"])
def test_a_container_runs_on_the_recurrent_kernels(sj, name, kernel_backend, device):
    x, make = currents(4, 3, 4, device=device), LAYERS[name][0]
    ours, real = make(OURS).to(x), make(sj).to(x)
    ours.step_mode = real.step_mode = "m"
    converted = snncore.convert(copy.deepcopy(real))
    assert [one_kernel(each, x) for each in (ours, converted, real)] == [True, True, False]
    assert all(snncore.explain(each, x).path != "loop" for each in (ours, converted))
    assert_like(converted, real, x)
    assert type(pickle.loads(pickle.dumps(converted))) is type(converted)


@pytest.mark.thinned
def test_a_container_compiles(sj, device):
    x, real = currents(4, 3, 4, device=device), linear_container(sj, step_mode="m")
    real = nn.Sequential(real).to(x)
    ours = nn.Sequential(linear_container(OURS, step_mode="m")).to(x)
    for model in (ours, snncore.convert(copy.deepcopy(real))):
        torch.compiler.reset()
        model.compile(backend="snncore", fullgraph=True)
        assert_like(model, real.train(), x)


def doubling(module, inputs, output):
    return 2 * output


STEPWISE = {
    "a hook": lambda c: c.rc.register_forward_hook(doubling),
    "must see": lambda c: c.sub_module.register_forward_hook(doubling),
    "more than one": lambda c: setattr(c, "sub_module", nn.Sequential(c.sub_module, nn.Tanh())),
    "stores v_seq": lambda c: setattr(c.sub_module, "store_v_seq", True),
}


@pytest.mark.parametrize("reason", STEPWISE)
def test_a_container_says_when_it_takes_single_steps(sj, reason):
    selection.warn_once.cache_clear()
    real = linear_container(sj, step_mode="m").double()
    ours = snncore.convert(copy.deepcopy(real))
    STEPWISE[reason](ours), STEPWISE[reason](real)
    with pytest.warns(RuntimeWarning, match=f"one step at a time.*{reason}"):
        assert_like(ours, real, x := currents(4, 3, 4))
    assert reason in snncore.explain(ours, x).reason


def test_overrides_are_followed():
    def make(lib):
        class Container(lib.layer.LinearRecurrentContainer):
            def single_step_forward(self, x):
                return super().single_step_forward(3 * x)

        class Dropout(lib.layer.Dropout):
            def create_mask(self, x):
                self.mask = torch.rand_like(x)

        container = Container(lib.neuron.ParametricLIFNode(), 4, 4, step_mode="m")
        return nn.Sequential(container, Dropout(step_mode="m")).double()

    selection.warn_once.cache_clear()
    with (
        real_peers.spikingjelly(real_peers.OLD, "activation_based") as sj,
        pytest.warns(RuntimeWarning, match="single_step_forward of its own"),
    ):
        assert_like(make(OURS), make(sj), currents(4, 3, 4))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_threshold_dependent_norms(axes):
    make = plain(f"ThresholdDependentBatchNorm{axes}d", 0.5, 1.5, 4)
    with real_peers.spikingjelly(*real_peers.EVERY_API[-1]) as sj:
        ours, real = make(OURS).double(), make(sj).double()
        assert torch.equal(ours.weight, real.weight)
        assert_like(ours, real, currents(4, 3, 4, *[5] * axes))


@pytest.mark.parametrize("way", ["optimize", "compile"])
def test_batch_norms_fuse_through_the_layers(way, device):
    layers = (layer.Conv2d(2, 4, 3), layer.BatchNorm2d(4), neuron.LIFNode(v_threshold=0.3))
    real = nn.Sequential(*layers, layer.MaxPool2d(2), layer.Flatten(), layer.Linear(16, 3))
    functional.set_step_mode(real, "m")
    x = currents(4, 3, 2, 6, 6, device=device)
    ours = copy.deepcopy(real.to(x))
    with logged() as log:
        snncore.optimize(ours, x) if way == "optimize" else snncore.compile(ours)
        assert_like(ours, real, x)
    assert log.fused


PROGRAM = """
import torch
from torch import nn
from spikingjelly.activation_based import functional, layer, neuron, surrogate

torch.manual_seed(0)
def block(inputs):
    lif = neuron.LIFNode(surrogate_function=surrogate.ATan(), detach_reset=True)
    return layer.Conv2d(inputs, 8, 3, padding=1), layer.BatchNorm2d(8), lif, layer.MaxPool2d(2)

head = layer.Flatten(), layer.Dropout(0.1), layer.Linear(32, 20), neuron.IFNode()
net = nn.Sequential(*block(1), *block(8), *head, layer.VotingLayer(5)).double()
functional.set_step_mode(net, "m")
functional.set_backend(net, "torch")
labels = torch.arange(32) % 4
images = (torch.randn(4, 1, 8, 8)[labels] + 0.3 * torch.randn(32, 1, 8, 8)).double()
optimizer = torch.optim.Adam(net.parameters(), 0.02)
for _ in range(15):
    optimizer.zero_grad()
    rates = net(images.expand(4, -1, -1, -1, -1)).mean(0)
    loss = nn.functional.mse_loss(rates, nn.functional.one_hot(labels).double())
    loss.backward()
    optimizer.step()
    functional.reset_net(net)
print(loss.item(), (rates.argmax(1) == labels).double().mean().item())
"""


@pytest.mark.parametrize("name", ["reference", pytest.param("auto", marks=pairwise.marks())])
@slow
def test_a_program_trains_with_only_its_import_changed(capsys, monkeypatch, name):
    monkeypatch.setenv("SNN_BACKEND", name)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with real_peers.spikingjelly(real_peers.OLD, "activation_based"):
        exec(PROGRAM, {})
    loss, accuracy = map(float, capsys.readouterr().out.split())
    changed = PROGRAM.replace("spikingjelly.activation_based", "snncore.compat.spikingjelly")
    absent = "import sys; sys.modules['spikingjelly'] = None"
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", absent + changed]
    found = [*map(float, subprocess.check_output(command, text=True).split())]
    assert found == pytest.approx([loss, accuracy], rel=1e-6)
    assert accuracy > 0.95

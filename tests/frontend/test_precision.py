"""`Precision` around the kernels. The conformance suite has each format's results."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import snncore
from snncore import Precision
from snncore.backends.contract import CONVERSIONS, Request
from snncore.backends.discovery import installed
from snncore.cli.layers import BUILT_INS
from snncore.plugin import Backend
from snncore.testing.formats import NARROW
from snncore.testing.oracle import assert_close, fatigue, fatigue_params, uniform

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(params=["reference", "triton"])
def capable(request):
    with snncore.use_backend(request.param):
        yield request.param


def training_step(layer, x):
    spikes = layer(x)
    return spikes, *torch.autograd.grad(spikes.float().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_forward_equals_the_step_on_tensors_of_that_dtype(capable, device, dtype):
    layer = snncore.LIF(2.3, v_threshold=0.7, v_reset=0.1, precision=Precision(forward=dtype))
    x = uniform(12, 200, device=device).detach()
    params = {
        name: torch.tensor(value, dtype=dtype, device=device) if type(value) is float else value
        for name, value in layer.params.items()
    }
    v, result = params["v_reset"], layer.scan(x, record=["v"])
    for current, spikes, trace in zip(x.to(dtype), result.spikes, result.traces["v"], strict=True):
        expected, v, _ = layer._step(current, v, **params)
        assert torch.equal(spikes, expected.float())
        assert torch.equal(trace, v.float())


@settings(max_examples=25)
@given(
    name=st.sampled_from(sorted(BUILT_INS)),
    formats=st.tuples(*[st.sampled_from([None, *NARROW])] * 3),
    steps=st.sampled_from([1, 3, 18]),
)
def test_triton_equals_the_reference(name, formats, steps):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = BUILT_INS[name](precision=Precision(*formats)).to(device)
    x, results = uniform(steps, 2, 9, high=3, device=device), []
    for layer.backend in ("triton", "reference"):
        results.append(training_step(layer, x))
    assert torch.equal(results[0][0], results[1][0])
    for got, wanted in zip(*results, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(
    ("dtype", "storage", "kept"),
    [
        (torch.float32, E4M3, E4M3),
        (torch.float32, torch.float16, torch.float16),
        (torch.bfloat16, E5M2, E5M2),
        (torch.bfloat16, torch.float16, torch.bfloat16),  # A copy would save nothing.
    ],
    ids=str,
)
def test_backward_keeps_only_the_stored_input(device, dtype, storage, kept):
    layer = snncore.LIF(precision=Precision(storage), backend="triton")
    x, saved = uniform(4, 3, 8, device=device, dtype=dtype).transpose(1, 2), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        spikes, gradient = training_step(layer, x)
    assert [(t.dtype, t.stride()) for t in saved] == [(kept, x.stride())]
    assert spikes.dtype == gradient.dtype == dtype


@pytest.mark.parametrize("shape", [(1, 8), (20, 1)])
def test_expanded_input_is_not_copied(device, shape):
    layer = snncore.LIF(precision=Precision(E4M3), backend="triton")
    x = uniform(*shape, device=device).expand(20, 8)
    spikes = layer(x)
    assert spikes.grad_fn.saved_tensors[0].data_ptr() == x.data_ptr()


def test_second_derivative_through_a_stored_input_raises(device):
    layer, x = (
        snncore.LIF(precision=Precision(E4M3), backend="triton"),
        uniform(4, 8, device=device),
    )
    (gradient,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with pytest.raises(snncore.SnnError, match="second derivative"):
        torch.autograd.grad(gradient.sum() + x.sum(), x)


def test_small_gradients_survive_float8(capable, device):
    layer, x = snncore.LIF(precision=Precision(E4M3, E4M3)), uniform(4, 50, device=device)
    small, whole = (torch.autograd.grad(layer(x).sum() * scale, x)[0] for scale in (2**-30, 1))
    assert small.all()
    assert torch.equal(small * 2**30, whole)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, E4M3, E5M2], ids=str)
def test_narrow_spikes_have_no_gradient_and_the_state_has(capable, device, dtype):
    layer, x = snncore.LIF(precision=Precision(spikes=dtype)), uniform(4, 9, device=device)
    for spikes in (layer(x), layer(x), layer.scan(x).spikes):
        assert (spikes.dtype, spikes.requires_grad) == (dtype, False)
        assert torch.equal(spikes.float(), snncore.LIF()(x))
    got, wanted = (
        torch.autograd.grad(each.scan(x).state["v"].sum(), x)[0] for each in (layer, snncore.LIF())
    )
    assert_close(got, wanted)


def test_autocast_changes_nothing(capable, device):
    layer = snncore.PLIF(precision=Precision(E5M2, torch.float16, torch.bfloat16)).to(device)
    x = uniform(4, 9, high=4, device=device)
    with torch.autocast(device.type):
        inside = training_step(layer, x)
    assert all(map(torch.equal, inside, training_step(layer, x)))


@pytest.mark.parametrize("tool", ["compile", "export"])
@pytest.mark.parametrize(
    "precision",
    [Precision(E4M3, torch.float16, torch.bfloat16, torch.float16), Precision(torch.float16)],
    ids=str,
)
def test_compiled_and_exported(capable, device, tool, precision):
    torch.compiler.reset()
    layer = snncore.Neuron(fatigue, fatigue_params(5, device=device), precision=precision)
    x = uniform(20, 3, 5, device=device)
    if tool == "compile":
        other = torch.compile(layer, fullgraph=True, backend="aot_eager")
    else:
        torch.export.save(torch.export.export(layer, (x.detach(),)), file := io.BytesIO())
        other = torch.export.load(file).module()
    for got, wanted in zip(training_step(other, x), training_step(layer, x), strict=True):
        assert_close(got, wanted)


def test_compiled_layer_follows_a_new_precision(capable, device):
    torch.compiler.reset()
    layer, x = snncore.LeakyIntegrator(), uniform(4, 9, high=9, device=device)
    fast = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for layer.precision in (None, Precision(E5M2), Precision(E4M3), Precision(spikes=torch.uint8)):
        got, wanted = fast(x), layer(x)
        assert (got.dtype, got.requires_grad) == (wanted.dtype, wanted.requires_grad)
        assert torch.equal(got, wanted)


def test_backend_without_a_format_declines(device):
    layer, x = snncore.LIF(precision=Precision(E4M3)), uniform(4, 9, device=device)
    choice = snncore.explain(layer, x)
    assert choice.backend == "triton"
    assert "float8_e4m3fn" in choice.refused["numba"][0]
    layer.backend = "numba"
    with pytest.raises(snncore.BackendError, match=r"lacks .* float8_e4m3fn"):
        layer(x)
    layer.precision = Precision(*[torch.float32] * 4)  # These change nothing.
    assert torch.equal(layer(x), snncore.LIF()(x))


def test_plugin_that_knows_no_formats_is_never_given_one(add_backend):
    class Eager(Backend):
        name, api_version = "eager", 1

        def refusals(self, request):
            return []

        def build(self, job):
            raise AssertionError

    layer = snncore.LIF(precision=Precision(spikes=torch.bool), backend=add_backend(Eager()))
    assert "bool" in snncore.explain(layer, torch.ones(2, 3)).refused["eager"][0]


@pytest.mark.parametrize(("capability", "refused"), [((8, 0), 2), ((8, 6), 2), ((8, 9), 0)])
def test_gpu_without_float8_declines(monkeypatch, capability, refused):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    requests = (Request(torch.device("cuda", 0), torch.float32, {op}) for op in CONVERSIONS)
    reasons = [
        why for request in requests for why in installed()["triton"].backend.refusals(request)
    ]
    assert ["sm_89" in why for why in reasons] == [True] * refused


def test_saving():
    layer = snncore.LIF(precision=Precision(E4M3, spikes=torch.bool))
    assert "precision=Precision(storage=torch.float8_e4m3fn, spikes=torch.bool)" in repr(layer)
    assert b"snncore.precision" not in pickle.dumps(layer)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert other.precision == layer.precision


def test_subclass_may_have_an_attribute_named_precision():
    class Quantised(snncore.LIF):
        def __init__(self):
            super().__init__()
            self.precision = 8

    layer, x = Quantised(), torch.rand(4, 9) * 3
    assert layer.precision == 8
    assert torch.equal(layer(x), snncore.LIF()(x))
    with pytest.raises(TypeError, match="Precision"):
        snncore.LIF().precision = 8


def test_step_may_have_a_parameter_named_precision():
    layer = snncore.Neuron(lambda x, *, precision: x * precision, {"precision": 2.0})
    layer.precision = 3.0
    assert (layer.precision, layer(torch.ones(1, 1)).item()) == (3, 3)
    layer.precision = nn.Parameter(torch.ones(1))
    assert list(layer.state_dict()) == ["precision"]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Precision(storage="float16"), TypeError, "storage must be None or one of torch"),
        (lambda: Precision(storage=torch.bool), ValueError, "storage must be"),
        (lambda: Precision(backward=torch.uint8), ValueError, "backward must be"),
        (lambda: Precision(spikes=torch.int32), ValueError, "spikes must be.*torch.uint8"),
        (lambda: Precision(forward=torch.float8_e5m2fnuz), ValueError, "forward must be"),
        (lambda: snncore.LIF(precision=torch.float16), TypeError, "snncore.Precision"),
        (lambda: snncore.scan(abs, torch.ones(1), precision="half"), TypeError, "Precision"),
        (
            lambda: snncore.LIF(precision=Precision(forward=torch.float64))(torch.ones(1, 1)),
            ValueError,
            r"x.double\(\)",
        ),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()

"""`Filter`, `Delay` and `DelayLinear`, against their equations under autograd."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import snncore
from delay_models import KINDS, assert_same, by_equation, make, with_gradients
from saved_tensors import saved_bytes
from snncore.ops import windows
from snncore.testing.delays import taps_by_equation

pytestmark = pytest.mark.usefixtures("quick_kernels")


def series(device, *shape):
    return torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()


@settings(max_examples=25)
@given(
    kind=st.sampled_from(KINDS),
    max_delay=st.sampled_from([0, 1, 4, 32]),
    width=st.sampled_from([0.0, 0.4, 2.0, 50.0]),
    steps=st.integers(1, 70),
    middle=st.sampled_from([(), (1,), (3,), (2, 2), (50,)]),
    batch_first=st.booleans(),
)
def test_each_equals_its_equation(kind, max_delay, width, steps, middle, batch_first):
    device, batch_first = (
        "cuda" if torch.cuda.is_available() else "cpu",
        batch_first and bool(middle),
    )
    layer = make(kind, max_delay, width=width, batch_first=batch_first).to(device)
    x = series(device, steps, *middle, 5)
    turn = (lambda y: y.transpose(0, 1)) if batch_first else (lambda y: y)
    assert_same(turn(layer(turn(x))), by_equation(layer, x), x, layer)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [3, 270])
def test_the_most_taps(device, kind, steps):
    layer, x = make(kind, 255, width=30.0).to(device), series(device, steps, 2, 5)
    with snncore.use_backend("auto" if device.type == "cuda" else "planned"):
        assert_same(layer(x), by_equation(layer, x), x, layer)


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_backend_has_a_second_derivative(device, kind):
    layer, x = make(kind, 2, width=0.5).to(device), series(device, 4, 2, 5)
    with snncore.use_backend("reference"):
        assert torch.autograd.gradgradcheck(lambda x: layer(x).square(), x)
    (first,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(snncore.SnnError, match="no second derivative"):
        first.sum().backward()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("max_delay", [0, 6, 33])
def test_a_stream_equals_the_whole_sequence(device, kind, max_delay):
    layer, x = make(kind, max_delay, width=1.5, stateful=True).to(device), series(device, 16, 3, 5)
    steps = [layer.forward_step(x_t)[None] for x_t in x[:2]]
    found = torch.cat([*steps, layer(x[2:5]), layer(x[5:])])
    assert_same(found, by_equation(layer, x), x, layer)

    snncore.reset(layer, torch.tensor([False, True, False]))
    layer.detach()
    later = series(device, 4, 3, 5)
    kept = x.detach() * torch.tensor([1, 0, 1]).to(x)[:, None]
    assert_same(layer(later), by_equation(layer, torch.cat([kept, later]))[16:], later, layer)
    layer.reset()
    assert_same(layer(later), by_equation(layer, later), later, layer)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_keeps_its_own_copy_of_the_input(device, kind):
    layer, x = make(kind, 3, stateful=True).to(device), series(device, 10, 2, 5).detach()
    buffer = torch.empty_like(x[:5])
    with torch.no_grad():
        found = torch.cat([layer(buffer.copy_(part)) for part in x.split(5)])
    torch.testing.assert_close(found, by_equation(layer, x))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("max_delay", [3, 33])
def test_lengths_give_each_sample_alone(device, kind, max_delay):
    layer, lengths = make(kind, max_delay, stateful=True).to(device), [7, 0, 2]
    x, later = series(device, 7, 3, 5), series(device, 4, 3, 5)
    for sample, length in enumerate(lengths):
        x.detach()[length:, sample] = math.nan
    found = torch.cat([layer(x, lengths=torch.tensor(lengths)), layer(later)])
    expected = torch.zeros_like(found)
    for sample, length in enumerate(lengths):
        alone = by_equation(layer, torch.cat([x[:length, sample], later[:, sample]]))
        expected[:length, sample], expected[7:, sample] = alone[:length], alone[length:]
    assert_same(found, expected, x, layer)


@pytest.mark.parametrize("width", [0.0, 1.0, 2.5])
def test_a_delay_outside_its_range_counts_as_the_end_and_comes_back(device, width):
    layer = snncore.Delay(4, 6, width=width).to(device, torch.float64)
    layer.delay.data = torch.tensor([-2, 9, -math.inf, math.inf]).to(layer.delay)
    ends = torch.tensor([0, 6, 0, 6]).to(layer.delay)
    torch.testing.assert_close(layer.taps, taps_by_equation(ends, 6, width))

    layer.delay.data[2:] = torch.tensor([2.0, 5.0])  # Whole numbers are corners of the triangle.
    optimizer, lags = torch.optim.Adam([layer.delay], 0.1), torch.arange(7).to(ends)
    for _ in range(120):
        optimizer.zero_grad()
        (lags @ layer.taps - 3).square().sum().backward()
        optimizer.step()
    assert (layer.delay - 3).abs().max() < 0.1


@pytest.mark.parametrize("kind", ["delay", "linear"])
def test_a_delay_that_is_nan_gives_nan_in_its_own_output(device, kind):
    layer, x = make(kind, 4).to(device), series(device, 9, 2, 5)
    expected = layer(x)
    layer.delay.data[1] = math.nan
    found = layer(x)
    assert found[..., 1].isnan().all()
    assert torch.equal(found[..., [0, 2]], expected[..., [0, 2]])


def test_delays_start_uniform_in_their_range():
    for delay in (snncore.Delay(20000, 10).delay, snncore.DelayLinear(200, 100, 10).delay):
        assert 0 <= delay.min() <= delay.max() <= 10
        assert (delay.histc(10, 0, 10) - 2000).abs().max() < 200


@pytest.mark.parametrize("kind", ["delay", "linear"])
def test_the_width_keeps_its_digits_and_is_saved(device, kind):
    layer, x = make(kind, 4).half().to(device), series(device, 9, 2, 5)
    layer.width = np.float64(0.3)
    layer.double()
    output, expected = layer(x), by_equation(layer, x)
    layer.width = torch.tensor(1.7, dtype=torch.float64)  # Backward is still that of the call.
    assert_same(output, expected, x, layer)

    other = make(kind, 4).to(device)
    other.load_state_dict(layer.state_dict())
    assert other.width == 1.7
    assert torch.equal(other(x), layer(x))
    other.width = 0.5
    other.load_state_dict(dict(layer.named_parameters()))
    assert other.width == 0.5
    assert_same(other(x), by_equation(other, x), x, other)


def test_the_width_is_that_of_its_buffer(device):
    layer, x = make("delay", 4, width=3.0).to(device), series(device, 9, 2, 5)
    average = torch.optim.swa_utils.AveragedModel(layer)
    layer.width = 0.5
    average.update_parameters(layer)
    assert average.float().module.width == 0.5

    for state, width in ((layer.state_dict(), 0.5), (dict(layer.named_parameters()), 2.0)):
        with torch.device("meta"):
            other = make("delay", 4, width=2.0)
        other.load_state_dict(state, assign=True)
        assert other.width == width
        assert_same(other(x), by_equation(other, x), x, other)
        other.width = 0
        assert layer.width == 0.5


@pytest.mark.parametrize("kind", KINDS)
def test_copies_and_pickles_go_on_from_the_history(device, kind):
    layer, x = make(kind, 3, width=0.7, stateful=True).to(device), series(device, 8, 2, 5)
    layer(x[:4])
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for each in (copy.deepcopy(layer), loaded, layer):
        torch.testing.assert_close(each(x[4:]), by_equation(layer, x)[4:])
    assert repr(loaded) == repr(layer)


def test_pruning_works_on_the_weight(device):
    layer, x = make("linear", 3).to(device), series(device, 6, 2, 5)
    prune.l1_unstructured(layer, "weight", 0.5)
    layer.weight_orig.data *= 2
    found = layer(x)
    assert_same(found, by_equation(layer, x), x, layer)


@pytest.mark.parametrize("kind", KINDS)
def test_transforms_and_an_empty_batch(device, kind):
    layer, x = make(kind, 2).to(device), series(device, 3, 5, 2, 5)
    assert_same(torch.vmap(layer)(x), torch.stack([*map(layer, x)]), x, layer)
    empty = series(device, 5, 0, 5)
    output, dx, *others = with_gradients(layer(empty), empty, layer)
    assert output.shape[:2] == dx.shape[:2] == (5, 0)
    assert not any(each.any() for each in others)


def test_the_output_of_delay_linear_may_change_in_place(device):
    layer, x = make("linear", 2).to(device), series(device, 4, 2, 5)
    assert_same(layer(x).relu_(), by_equation(layer, x).relu(), x, layer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_delay_linear_follows_autocast(device, dtype):
    layer, x = make("linear", 4, width=1.0).to(device), series(device, 9, 60, 5)
    expected = with_gradients(by_equation(layer, x), x, layer)
    x = x.detach().to(dtype).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        output = layer.float()(x)
    found = with_gradients(output, x, layer)
    assert [each.dtype for each in found[:3]] == [torch.bfloat16, dtype, torch.float32]
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() < 2**-6 * exact.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [4, 64])
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e15])
def test_a_large_float32_product_follows_the_setting_for_convolutions(device, batch, scale):
    layer = snncore.DelayLinear(94, 81, 19, width=2.0, bias=False).to(device, torch.float64)
    x = (series(device, 6400 // batch, batch, 94).detach() * scale).requires_grad_()
    expected = with_gradients(by_equation(layer, x), x, layer)
    x = x.detach().float().requires_grad_()
    assert windows.takes_halves(torch.empty(20, 81, 94, device=device), 6400)
    for allows_tf32, limit in ((True, 2**-10), (False, 1e-5)):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allows_tf32):
            found = with_gradients(layer.float()(x), x, layer)
        for ours, exact in zip(found, expected, strict=True):
            assert (ours - exact).norm() < limit * exact.norm()

    clean = layer(x)
    layer.delay.data[1, 0], x.data[0, 0, 0] = math.nan, math.inf
    assert torch.equal(layer(x)[:, 1:, 2:], clean[:, 1:, 2:])


@pytest.mark.parametrize("kind", KINDS)
def test_memory_does_not_grow_with_the_taps(device, kind):
    x = series(device, 160, 30, 5)
    for max_delay in (1, 24):
        layer = make(kind, max_delay).to(device)
        assert saved_bytes(lambda layer=layer: layer(x)) < 1.05 * x.nbytes


def _stream_of_another_shape():
    layer = snncore.Delay(3, 2, stateful=True)
    layer(torch.rand(4, 2, 3))
    layer(torch.rand(4, 5, 3))


def _with_delay(layer, delay):
    layer.delay = nn.Parameter(delay)
    return layer


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: snncore.Delay(3, -1), ValueError, "max_delay must be at least 0, but got -1"),
        (lambda: setattr(snncore.Delay(3, 2), "max_delay", -1), ValueError, "but got -1"),
        (lambda: snncore.Delay(3, 2.5), TypeError, "max_delay must be a whole number, but got 2.5"),
        (lambda: snncore.Delay(0, 2), ValueError, "size must be at least 1, but got 0"),
        (lambda: snncore.Delay(3, 256), ValueError, "257 taps, and the limit is 256. Use"),
        (lambda: snncore.DelayLinear(3, 3, 10**12), ValueError, "the limit is 256"),
        (lambda: snncore.Delay(3, 2, width=-0.1), ValueError, "at least 0.*got -0.1. End"),
        (lambda: setattr(snncore.Delay(3, 2), "width", math.nan), ValueError, "got nan"),
        (lambda: snncore.Delay(3, 2, width="1"), TypeError, "width must be a number"),
        (lambda: snncore.Delay(3, 2, stateful=1), TypeError, "True or False"),
        (lambda: snncore.Filter([0.5, 0.5]), TypeError, "got a list.*torch.tensor"),
        (lambda: snncore.Filter(torch.ones(2, dtype=int)), TypeError, "int64.*float"),
        (lambda: snncore.Filter(torch.ones(257, 2)), ValueError, r"\[257, 2\].*1 to 256"),
        (lambda: snncore.Filter(torch.ones(0)), ValueError, r"\[0\].*1 to 256"),
        (
            lambda: snncore.Filter(torch.ones(2, 4))(torch.ones(5, 2, 3)),
            ValueError,
            r"\[4\].*\[2, 3\]",
        ),
        (lambda: snncore.Delay(4, 2)(torch.ones(5, 2, 3)), ValueError, r"\[4\].*\[2, 3\].*Delay"),
        (lambda: snncore.Delay(3, 2)(torch.ones(5, 3, dtype=int)), TypeError, r"x.float\(\)"),
        (lambda: snncore.Delay(3, 2)(torch.ones(5, 2, 3), torch.ones(2)), TypeError, "by name"),
        (
            lambda: snncore.Delay(3, 2).forward_step(torch.ones(3)),
            snncore.SnnError,
            "stateful=True",
        ),
        (lambda: snncore.DelayLinear(4, 2, 1)(torch.ones(5, 2, 3)), ValueError, r"\[2, 3\].*is 4"),
        (
            lambda: _with_delay(snncore.DelayLinear(3, 2, 1), torch.ones(3))(torch.ones(5, 3)),
            ValueError,
            r"\[3\].*\[2, 3\]",
        ),
        (
            lambda: snncore.DelayLinear(3, 2, 1)(torch.ones(5, 1, 3), lengths=torch.tensor([6])),
            ValueError,
            "is 6, but must be from 0 to 5",
        ),
        (_stream_of_another_shape, ValueError, r"\[2, 3\].*\[5, 3\].*snncore.reset"),
    ],
)
def test_bad_input_names_the_values_and_the_cure(quick_on_the_cpu, act, error, message):
    with pytest.raises(error, match=message):
        act()

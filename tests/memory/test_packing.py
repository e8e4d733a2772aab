import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import snncore
from snncore.plugin import OPERATIONS, Backend

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.bool, torch.uint8),
]


@settings(max_examples=30)
@given(st.lists(st.integers(0, 9), max_size=4), st.sampled_from(DTYPES), st.randoms())
def test_bits_are_numpys_in_any_layout(backend, device, shape, dtype, rng):
    flags = torch.rand(shape) < 0.5
    order = rng.sample(range(len(shape)), len(shape))
    spikes = flags.to(device, dtype).permute(order)
    packed = snncore.pack(spikes)
    expected = np.packbits(flags.permute(order).numpy().reshape(-1), bitorder="little")
    assert packed.bits.tolist() == expected.tolist()
    assert (packed.shape, packed.dtype) == (spikes.shape, dtype)
    restored = snncore.unpack(packed)
    assert (restored.dtype, restored.device) == (dtype, spikes.device)
    assert torch.equal(restored.float(), spikes.float())


def test_views_at_odd_offsets(backend, device):
    spikes = (torch.rand(50, device=device) < 0.5).float()
    packed = snncore.pack(spikes[3:])
    bits = torch.cat([packed.bits[:1], packed.bits])[1:]
    moved = snncore.PackedSpikes(bits, packed.shape, packed.dtype)
    assert torch.equal(snncore.unpack(moved), spikes[3:])


@pytest.mark.parametrize("value", [2.0, -1.0, 0.5, 1e-40, float("inf"), float("nan")])
def test_other_values_raise_unless_unchecked(backend, device, value):
    spikes = torch.tensor([0, 1, -0.0, value], device=device)
    with pytest.raises(ValueError, match=r"only 0 and 1, but holds .*check=False"):
        snncore.pack(spikes)
    assert snncore.pack(spikes, check=False).bits.tolist() == [0b1010]
    assert snncore.pack(spikes[:3]).bits.tolist() == [0b010]


def test_saves_and_loads_with_torchs_defaults(device):
    spikes = snncore.IF()(torch.rand(3, 5, device=device, requires_grad=True))
    packed, file = snncore.pack(spikes), io.BytesIO()
    torch.save({"spikes": packed}, file)
    file.seek(0)
    loaded = torch.load(file)["spikes"]
    for each in (loaded, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert torch.equal(snncore.unpack(each), spikes)
    assert b"snncore.memory" not in pickle.dumps(packed)


def test_a_newer_format_is_refused():
    state = snncore.pack(torch.ones(3)).__getstate__() | {"version": 99}
    with pytest.raises(ValueError, match=r"format 99.*Upgrade snncore"):
        object.__new__(snncore.PackedSpikes).__setstate__(state)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: snncore.pack([0, 1]), TypeError, "dense tensor, but got list"),
        (lambda: snncore.pack(torch.ones(2).to_sparse()), TypeError, "dense tensor"),
        (lambda: snncore.pack(torch.ones(2).long()), TypeError, r"torch.int64. Convert"),
        (lambda: snncore.unpack(torch.ones(2).byte()), TypeError, "what pack returns"),
        (lambda: snncore.PackedSpikes(torch.ones(1), (3,), torch.bool), TypeError, "uint8"),
        (lambda: snncore.PackedSpikes(torch.ones(1).byte(), (9,), torch.bool), ValueError, "2 by"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_inside_compiled_code():
    compiled = torch.compile(lambda x: snncore.unpack(snncore.pack(x > 0)), backend="eager")
    x = torch.randn(11)
    assert torch.equal(compiled(x), x > 0)


def test_a_kernel_that_fails_to_compile(add_backend):
    class Broken(Backend):
        name, api_version, operations = "broken-packer", 1, OPERATIONS | {"pack"}
        build = None

        def build_task(self, task):
            raise OSError("no compiler")

    name, spikes = add_backend(Broken()), torch.ones(3)
    with snncore.use_backend(name), pytest.raises(snncore.BackendError, match="no compiler"):
        snncore.pack(spikes)
    with snncore.use_backend(f"{name},auto"), pytest.warns(RuntimeWarning, match="no compiler"):
        packed = snncore.pack(spikes)
    with snncore.use_backend(name):  # It does not list "unpack".
        assert torch.equal(snncore.unpack(packed), spikes)

"""The layers and inputs that the benchmark of single layers times."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import snncore
from snncore.testing.oracle import fatigue
from snncore.tools import measuring


class Case(NamedTuple):
    neuron: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    is_training: bool = True
    variant: str = ""  # One of the constants below, or a precision as "role=format ...".

    def __str__(self) -> str:
        neuron = "" if self.neuron == "LIF" else f"{self.neuron} "
        notes = filter(None, (self.variant, "" if self.is_training else "inference"))
        return ", ".join([f"{neuron}{shape_name(self.shape)} {self.dtype}", *notes])


PER_FEATURE, CHANNELS_LAST, STEPPED = "per feature", "channels last", "one step a call"
TWO_INPUTS, SHARED_INPUT, PADDED = "two inputs", "second input of [T, 1, H]", "with lengths"
DTYPES = ("float32", "bfloat16", "float16")
SHAPES = [(4, 1 << 24), (16, 1 << 22), (128, 1 << 20)]
TRAINING = [Case("LIF", shape, dtype) for dtype in DTYPES for shape in SHAPES]
INFERENCE = [case._replace(is_training=False) for case in TRAINING]
LONG, SMALL = Case("LIF", (1000, 1 << 15)), Case("LIF", (4, 1 << 12))
STEPS = Case("LIF", (16, 1 << 12), variant=STEPPED)
SWEEP = [
    Case("LIF", (1 << power, 1 << 20), dtype)
    for dtype in ("float16", "float32")
    for power in range(1, 8)
]

# An odd N allows no vector loads. The last two were not tuned on.
ANY_LENGTH = [
    *(
        Case("LIF", (steps, (1 << 22) + odd), "bfloat16")
        for odd in (0, 1)
        for steps in (5, 6, 10, 17, 25)
    ),
    Case("LIF", (25, 1 << 22)),
    Case("LIF", (13, 3_000_008), "float16"),
    Case("LIF", (21, 3_000_002), "float16"),
]
FEW_NEURONS = [
    Case("LIF", shape, dtype)
    for shape in ((1000, 32, 256), (16384, 16, 128))
    for dtype in DTYPES[:2]
]

USUAL = TRAINING[1]
TENFOLD = [Case("LIF", (160, 1 << 22)), Case("LIF", (16, 10 << 22))]

# Every argument of each neuron's own, at its default.
_CONSTANTS = {
    "PLIF": ["w"],
    "QIF": ["tau", "v_c", "a0", "v_rest"],
    "EIF": ["tau", "delta_T", "theta_rh", "v_rest"],
    "Izhikevich": ["tau", "v_c", "a0", "v_rest", "w_rest", "tau_w", "a", "b"],
    "AdaptiveLIF": ["alpha", "beta", "a", "b"],
    "fatigue": ["decay", "cost"],
}
_FEATURES = (16, 256, 1 << 14)
LEARNED = [Case(name, _FEATURES, variant=PER_FEATURE) for name in _CONSTANTS]
SHARED = [Case("PLIF", _FEATURES), Case("fatigue", _FEATURES)]
LAYOUTS = [
    Case("LIF", (4, 64, 64, 64, 64), dtype, variant=variant)
    for dtype in DTYPES[:2]
    for variant in ("", CHANNELS_LAST)
]

SECOND_INPUT = USUAL._replace(variant=TWO_INPUTS)
INPUTS = [
    SECOND_INPUT,
    SECOND_INPUT._replace(dtype="bfloat16"),
    Case("LIF", _FEATURES, variant=SHARED_INPUT),
    *(Case("LIF", _FEATURES, dtype, variant=PADDED) for dtype in DTYPES[:2]),
]

_NARROW = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
PRECISIONS = [
    *(
        USUAL._replace(variant=f"{role}={name}")
        for role, name in itertools.product(("storage", "forward", "backward"), _NARROW)
    ),
    USUAL._replace(variant="spikes=bfloat16"),
    USUAL._replace(variant="storage=float8_e4m3fn spikes=bfloat16"),
    *(
        USUAL._replace(is_training=False, variant=f"spikes={name}")
        for name in ("bool", "uint8", "float8_e4m3fn")
    ),
]

COMPARED = list(dict.fromkeys([*TRAINING, *INFERENCE, LONG, SMALL, *SHARED, *SWEEP]))
ON_EACH_BACKEND = [*TRAINING, *INFERENCE, LONG, SMALL, *LEARNED, *INPUTS, *ANY_LENGTH]
REPLAYED = [*ON_EACH_BACKEND, *SHARED, *FEW_NEURONS, STEPS]
LAYERS = [*COMPARED, *LEARNED, *INPUTS, *FEW_NEURONS, STEPS, *TENFOLD, *LAYOUTS]
ALL = [*LAYERS, *ANY_LENGTH, *PRECISIONS]


def shape_name(shape: tuple[int, ...]) -> str:
    def name(size: int) -> str:
        power = size.bit_length() - 1
        rest = size - (1 << power)
        return f"2^{power}" + " + 1" * rest if size > 1024 and rest <= 1 else str(size)

    return f"[{', '.join(map(name, shape))}]"


def formats(case: Case) -> dict[str, torch.dtype]:
    pairs = (word.split("=") for word in case.variant.split() if "=" in word)
    return {role: getattr(torch, name) for role, name in pairs}


def draw(case: Case, device: torch.device) -> tuple[Tensor, Tensor | None, *tuple[Tensor, ...]]:
    """The input, the gradient of the spikes if the case trains, and any second input."""
    x, gradient = measuring.draw(case.shape, getattr(torch, case.dtype), device)
    if case.variant == CHANNELS_LAST:
        x, gradient = (t.detach().movedim(2, -1).contiguous().movedim(-1, 2) for t in (x, gradient))
    gradient = gradient.to(formats(case).get("spikes", x.dtype))
    like = {TWO_INPUTS: [x], SHARED_INPUT: [x[:, :1]]}.get(case.variant, [])
    later = (tensor for each in like for tensor in measuring.draw_like(each, 1))
    return x.requires_grad_(), gradient if case.is_training else None, *later


def balanced(
    exc: Tensor, inh: Tensor, v: Tensor, *, tau: Tensor, v_threshold: Tensor, surrogate: Any
) -> Any:
    """LIF with an excitatory and an inhibitory input."""
    h = v + (2 * exc - inh - v) * (1 / tau)
    s = surrogate(h - v_threshold)
    return s, h * (1 - s)


def our_layer(
    case: Case, backend: str | None, device: torch.device, library: Any = snncore
) -> measuring.Layer:
    options: dict[str, Any] = {"backend": backend, "stateful": case.variant == STEPPED}
    options["precision"] = library.Precision(**formats(case)) if formats(case) else None
    surrogate = library.surrogate.ATan()
    if case.neuron == "fatigue":
        params = {"decay": 0.5, "cost": 0.2, "surrogate": surrogate}
        layer = library.Neuron(fatigue, params, **options)
    elif case.variant in (TWO_INPUTS, SHARED_INPUT):
        params = {"tau": 2.0, "v_threshold": 1.0, "surrogate": surrogate}
        layer = library.Neuron(balanced, params, inputs=2, **options)
    else:
        layer = getattr(library, case.neuron)(surrogate=surrogate, **options)
    for name in _CONSTANTS[case.neuron] if case.variant == PER_FEATURE else ():
        value = torch.as_tensor(layer.params[name]).detach()
        layer.params[name] = nn.Parameter(value.expand(case.shape[-1]).clone())
    if case.variant == PADDED:
        lengths = torch.arange(case.shape[1], device=device) % case.shape[0] + 1
        return functools.partial(layer.to(device), lengths=lengths)
    return as_called(case, layer.to(device))


def as_called(case: Case, layer: measuring.Layer) -> measuring.Layer:
    def stepped(x: Tensor) -> Tensor:
        if hasattr(layer, "reset"):
            layer.reset()
        return torch.cat([layer(current) for current in x.split(1)])

    return stepped if case.variant == STEPPED else layer

"""Convolves an image of a few channels as patches, which have enough to fill a tensor core.

cuDNN pads each pixel to 8 channels and then multiplies 32 at a time, so most of its work on a
first layer is on zeros. Here only zeros meet zeros, so a NaN reaches the outputs that it would.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from snncore.ops import layouts

_Pair = tuple[int, int]
MOST_CHANNELS = 4  # Of 16 bits each, they make a pixel that is copied as one word.
FEWEST_OUTPUTS = 16  # With fewer, the patches would be several times the size of the result.
_WORDS = {2: torch.int16, 4: torch.int32}
_ALIGNMENT = 8  # The channels that cuDNN takes without a copy.
_LARGEST_PATCH = 40  # In channels. Past that, a patch is one row of the window.


def pixels_of(x: Tensor) -> Tensor:
    """The images as `[batch, pixels, channels]`. A last pixel of zeros stands for the padding."""
    depth = 1 << (int(x.shape[1]) - 1).bit_length()
    pixels = x.to(layouts.convolution_dtype(x)).flatten(2).mT
    return functional.pad(pixels, (0, depth - x.shape[1], 0, 1)).contiguous()


def convolve_patches(
    pixels: Tensor, size: _Pair, weight: Tensor, bias: Tensor | None, stride: _Pair, padding: _Pair
) -> Any:
    """`conv2d`, channels-last, on `pixels_of` images of that size. They get no gradient."""
    (height, width), channels, depth = size, weight.shape[1], pixels.shape[2]
    is_whole = weight.shape[2] * weight.shape[3] * depth <= _LARGEST_PATCH
    rows, step, margin = (weight.shape[2], stride[0], padding[0]) if is_whole else (1, 1, 0)
    places = torch.arange(height * width, device=pixels.device).view(height, width)
    places = functional.pad(places, (*[padding[1]] * 2, margin, margin), value=height * width)
    places = places.unfold(0, rows, step).unfold(1, weight.shape[3], stride[1]).flatten(2)
    spare = -places.shape[2] % (_ALIGNMENT // depth)
    places = functional.pad(places, (0, spare), value=height * width)

    taps = _cast(weight).movedim(1, -1).unflatten(1, (-1, rows)).flatten(2, 3)
    taps = functional.pad(taps, (0, depth - channels, 0, spare))
    kernel = taps.flatten(2).unsqueeze(2).movedim(-1, 1)
    settings: Any = {"stride": (stride[0] // step, 1), "padding": (padding[0] - margin, 0)}

    def convolve(pixels: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        return functional.conv2d(_gather(pixels, places), kernel, bias, **settings)

    # The patches are several times the image, so backward gathers them again.
    given = (pixels, kernel, None if bias is None else _cast(bias))
    return checkpoint(convolve, *given, use_reentrant=False, preserve_rng_state=False)


def _cast(parameter: Tensor) -> Tensor:
    return parameter.to(layouts.convolution_dtype(parameter))


def _gather(pixels: Tensor, places: Tensor) -> Any:
    words = pixels.view(_WORDS.get(pixels.shape[2] * pixels.itemsize, torch.int64))
    patches = words.index_select(1, places.flatten()).view(pixels.dtype)
    return patches.unflatten(1, places.shape).flatten(3).movedim(-1, 1)

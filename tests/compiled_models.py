"""Trains a compiled model beside the plain one, and tells what the backend logged."""

import contextlib
import copy
import logging
import re

import torch
from torch import nn

import pairwise
import snncore

T, BATCH, CHANNELS = 3, 2, 4


def slow(test):
    """For a slow test. A GPU always runs it, and a CPU under `-m long`."""
    for mark in pairwise.marks():
        test = mark(test)
    return test


class Net(nn.Module):
    """Its layers are the keyword arguments, and `body(net, x)` is its forward."""

    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.body(self, *inputs)


def each(layer, x):
    """The layer, with time as more of the batch."""
    return layer(x.flatten(0, 1)).unflatten(0, x.shape[:2])


def conv(inputs=CHANNELS, outputs=CHANNELS):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def norm(kind=nn.BatchNorm2d, channels=CHANNELS, **options):
    """Some of its weights are negative, which turns a max-pooling around."""
    layer = kind(channels, **options)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -1, 2)
    return layer


def lif(**options):
    return snncore.LIF(v_threshold=0.3, **options)


def images(batch=BATCH, side=4):
    return torch.randn(T, batch, CHANNELS, side, side, dtype=torch.float64)


class Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())

    def count(self, text):
        return sum(text in line for line in self.lines)

    @property
    def graphs(self):
        return self.count("The graph keeps") + self.count("A graph runs as it is")

    @property
    def fused(self):
        return [found[1] for line in self.lines if (found := re.search("'(.*?)' is fused", line))]

    def figure(self, what):
        return sum(map(int, re.findall(rf"{what}[^;:]*: (\d+)", "; ".join(self.lines))))


@contextlib.contextmanager
def logged():
    logger, log = logging.getLogger("snncore"), Log()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    try:
        yield log
    finally:
        logger.removeHandler(log)
        logger.setLevel(level)


def pair(model, device, dtype=torch.float64, **options):
    """The model compiled, and a plain copy."""
    model.to(device, dtype)
    return snncore.compile(copy.deepcopy(model), **options), model


def tensors_of(outputs):
    return [outputs] if torch.is_tensor(outputs) else list(outputs)


def loss_of(outputs):
    generator = torch.Generator().manual_seed(1)
    weights = (torch.randn(y.shape, generator=generator).to(y) for y in tensors_of(outputs))
    return sum((y * weight).mean() for y, weight in zip(tensors_of(outputs), weights, strict=True))


def step(model, x, seed=0):
    """All that a user can see of one step of SGD."""
    torch.manual_seed(seed)
    snncore.reset(model)
    model.zero_grad()
    x = x.detach().to(next(model.parameters())).requires_grad_()
    outputs = tensors_of(model(x))
    loss_of(outputs).backward()
    gradients = [x.grad, *(parameter.grad for parameter in model.parameters())]
    torch.optim.SGD(model.parameters(), 0.1).step()
    strides = [[s for s, n in zip(y.stride(), y.shape, strict=True) if n > 1] for y in outputs]
    return outputs, strides, gradients, [buffer.clone() for buffer in model.buffers()]


def assert_equal(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_trains_as_plain(model, device, x=None, steps=2, **options):
    """Returns the log. On a GPU it takes enough steps for the last two to be replayed."""
    compiled, plain = pair(model, device, **options)
    x = images() if x is None else x
    with logged() as log:
        for seed in range(steps + 2 * (device.type == "cuda")):
            expected = step(plain, x.roll(seed), seed)
            assert expected[0][0].std() > 0
            assert_equal(step(compiled, x.roll(seed), seed), expected)
    return log

"""Compares a model that loops over time with its compiled copy."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import snncore
from compiled_models import Net, assert_equal, logged, pair

STEPS, BATCH, SIZE = 6, 3, 4
LIFTED = "is lifted:"


def states_of(model):
    """Each tensor on its modules, which includes final states and running statistics."""
    found = {}
    for path, module in model.named_modules():
        own = {k: v for k, v in vars(module).items() if k not in ("_parameters", "_modules")}
        for name, value in own.items():
            tensors = filter(torch.is_tensor, tree_leaves(value))
            found |= {f"{path}.{name}.{at}": each.clone() for at, each in enumerate(tensors)}
    return found


def outcome(model, *inputs, call=None):
    """All that a user can see of one forward and backward pass."""
    snncore.reset(model)
    model.zero_grad()
    inputs = [x.detach().clone() if torch.is_tensor(x) else x for x in inputs]
    leaves = [x.requires_grad_() for x in inputs if torch.is_tensor(x) and x.is_floating_point()]
    results = tree_leaves((call or model)(*inputs))
    outputs, generator = [*filter(torch.is_tensor, results)], torch.Generator().manual_seed(1)
    weights = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    terms = [(y * w).sum() for y, w in zip(outputs, weights, strict=True) if y.requires_grad]
    if terms:
        sum(terms).backward()
    return {
        "outputs": [y.clone() if torch.is_tensor(y) else y for y in results],
        "tracked": [y.requires_grad for y in outputs],
        "dense": [y.is_contiguous() for y in outputs],
        "gradients": [
            x.grad if x.grad is None else x.grad.clone() for x in (*leaves, *model.parameters())
        ],
        "states": states_of(model),
    }


def sequence(device, steps=STEPS, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(steps, BATCH, SIZE, generator=generator, dtype=torch.float64).to(device)


def net(body, **layers):
    return Net(body, fc=nn.Linear(SIZE, SIZE), back=nn.Linear(SIZE, SIZE), **layers)


def assert_loops_as_plain(model, device, lengths=(STEPS,)):
    """Returns the log. On a GPU the last call is replayed."""
    compiled, plain = pair(model, device)
    with logged() as log:
        for seed, steps in enumerate([*lengths, *lengths[-1:] * 3 * (device.type == "cuda")]):
            x = sequence(device, steps, seed)
            assert_equal(outcome(compiled, x), outcome(plain, x))
    return log

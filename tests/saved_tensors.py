"""What a forward pass leaves for backward."""

import torch


def saved_by(forward):
    """Its result, and each distinct tensor that it saves."""
    saved = {}

    def keep(tensor):
        saved.setdefault(tensor.untyped_storage().data_ptr(), tensor.detach())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        return forward(), list(saved.values())


def large(saved, elements):
    """The dtype and size of those that are no small parameter."""
    return sorted((str(t.dtype)[6:], t.numel()) for t in saved if t.numel() >= elements)


def saved_bytes(forward):
    return sum(tensor.untyped_storage().nbytes() for tensor in saved_by(forward)[1])

"""Neurons as `nn.Module`s."""

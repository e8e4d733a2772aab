"""Makes the arithmetic just before and after a neuron part of its program."""

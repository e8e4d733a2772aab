"""Fuses BatchNorm with the neuron after it, in one pair or in a whole model."""

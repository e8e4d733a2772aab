"""Exports a model that loops over time, whoever wrote its neurons.

The trace runs the whole loop, but on samples: each layer and each threshold gives random numbers
in the place of its result, and the elementwise code between them computes on those. A regression
then finds the NIR neuron that gives the same numbers, and a simulation checks it at every step.
"""

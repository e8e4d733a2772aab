"""Runs a program: in a kernel under autograd, as an op, or as a Python loop."""

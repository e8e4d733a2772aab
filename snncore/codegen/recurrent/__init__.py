"""Persistent kernels, which run all steps of a recurrent job and keep its weights close."""

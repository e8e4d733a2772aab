"""Keeps common idioms of spiking code in Dynamo's graph, where Dynamo alone would break it."""

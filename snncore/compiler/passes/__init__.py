"""The passes. Each matches a pattern in Dynamo's graph, and rewrites it to calls of `ops/`.

A pass is a function of the graph that returns how often it has matched. Each node that holds one of
the model's tensors has a fake tensor of the right shape, before and after every pass.
"""

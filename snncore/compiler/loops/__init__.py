"""Turns a Python loop over time into layers that each take the whole sequence.

`capturing` runs inside Dynamo. It notes which nodes each step has made, and skips the steps that
would repeat the one before. `lifting` then rewrites those nodes. `record` is what they share.
"""

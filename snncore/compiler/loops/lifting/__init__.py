"""Rewrites the steps of a loop as layers that each take the whole sequence.

`reading` turns each step's nodes into terms, which nothing changes in place. `rolling` finds one
step that stands for many, and `timeline` does both for a whole loop. `layers` splits such a step at
its cycles, and emits each part: `batching` for no cycle, `kernels` for an elementwise or recurrent
one, and `stepwise` for any other. `splicing` puts the result in the place of the loop.
"""

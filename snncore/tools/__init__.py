"""Tools that look at a model: `explain`, `revert`, timing, and the jobs of a layer."""

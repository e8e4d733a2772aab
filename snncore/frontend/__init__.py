"""From a Python function to a checked program, with guards on what the function read."""

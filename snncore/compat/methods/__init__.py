"""Fuses a module whose methods take one time step by assigning to its attributes."""

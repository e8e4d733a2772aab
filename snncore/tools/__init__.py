"""Timing, measuring, and the jobs that a layer gives a backend."""

"""The parts of the benchmark, by the names that run.py takes.

To add a workload, give a part one more `Job`, or add a module with a `Part` and name it here.
"""

from parts import host, networks, recurrent

PARTS = {
    "host": host.HOST,
    "recurrent": recurrent.RECURRENT,
    "networks": networks.COMPILED,
    "monitor": networks.MONITORED,
    "optimize": networks.OPTIMIZED,
    "eager": networks.EAGER,
}

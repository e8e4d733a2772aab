"""The parts of the benchmark, by the names that run.py takes.

To add a workload, give a part one more `Job`, or add a module with a `Part` and name it here.
"""

from parts import (
    compat,
    cpu,
    delays,
    examples,
    first_call,
    host,
    layers,
    loops,
    memory,
    networks,
    ops,
    recurrent,
    small,
    streams,
)

PARTS = {
    "layers": layers.LAYERS,
    "lengths": layers.LENGTHS,
    "precision": layers.PRECISION,
    "host": host.HOST,
    "small": small.SMALL,
    "ensembles-cpu": small.ENSEMBLES_ON_A_CPU,
    "streams": streams.ON_A_GPU,
    "streams-cpu": streams.ON_A_CPU,
    "first-call": first_call.FIRST_CALL,
    "recurrent": recurrent.RECURRENT,
    "recurrent-eager": recurrent.NO_GRAPH,
    "delays": delays.DELAYS,
    "delays-cpu": delays.DELAYS_ON_A_CPU,
    "networks": networks.COMPILED,
    "network-hosts": networks.HOSTS,
    "network-starts": networks.STARTS,
    "memory": memory.MEMORY,
    "monitor": networks.MONITORED,
    "optimize": networks.OPTIMIZED,
    "eager": networks.EAGER,
    "loops": loops.LOOPS,
    "loops-cpu": loops.ON_A_CPU,
    "ops": ops.OPS,
    "compat": compat.COMPAT,
    "cpu": cpu.CPU,
    "examples": examples.EXAMPLES,
}

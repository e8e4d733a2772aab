"""Says which figures the tables of docs/performance.md show. page.py fills them in."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import catalog
import workloads
from contenders import BACKENDS, COMPILED
from part import OURS, RATIOS, RELU
from parts import (
    compat,
    cpu,
    delays,
    examples,
    first_call,
    host,
    loops,
    memory,
    networks,
    recurrent,
    small,
    streams,
)

# A row and a column each give some of the arguments of `page.cell`. A row's come last.
Lines = dict[str, dict[str, Any]]


class Table(NamedTuple):
    part: str
    corner: str  # The heading of the first column.
    rows: Lines
    columns: Lines


def _cases(cases: Iterable[object]) -> Lines:
    return {str(case): {"case": case} for case in cases}


def _labeled(cases: dict[str, object]) -> Lines:
    return {label: {"case": case} for label, case in cases.items()}


def _each(names: Iterable[str], **settings: Any) -> Lines:
    """Makes a line for each contender, under its short name if it has one."""
    return {_SHORT.get(name, name): {"contender": name, **settings} for name in names}


def _ratio(name: str, digits: int = 2) -> dict[str, Any]:
    return {"contender": RATIOS, "field": name, "digits": digits}


_SHORT = {
    RELU: "ReLU",
    COMPILED: "Compiled loop",
    "SpikingJelly 2 CUDA": "SJ CUDA",
    "SpikingJelly 2 Triton": "SJ Triton",
    "SpikingJelly CUDA": "SJ CUDA",
    "SpikingJelly Triton": "SJ Triton",
    "SpikingJelly Triton, compiled": "SJ Triton, compiled",
    recurrent.GRAPH: OURS,
    recurrent.LOOP: "Compiled loop",
}
_MS = {"per": 1000, "digits": 1}
_RESERVED = {"field": "reserved_gib", "digits": 1}
_SPEED_UP = {"Speed-up": _ratio("speed-up")}
_SHOWN = (RELU, OURS, "SpikingJelly 2 Triton", "SpikingJelly 2 CUDA", COMPILED, "snnTorch")
_TRAINING, _LARGE = workloads.TRAINING, compat.LARGE
_BOTH = ("SEW-ResNet-18", "Spikformer")

_NETWORK_TIMES = (
    _each([OURS], **_MS)
    | {"GPU": {"field": "gpu_us", **_MS}}
    | _each(("SpikingJelly Triton", "loop"), **_MS)
    | _SPEED_UP
    | {"Over products": _ratio("over its products")}
)

_MEMORY_CASES = _cases([*memory.NETWORKS, memory.LONG])
_CHOICES = {"Default": OURS, "`recompute`": memory.RECOMPUTE}
_MEMORY_PEERS = {"SJ": memory.EAGER} | {name: name for name in memory.MEMOPT}


def _named(contenders: dict[str, str], suffix: str = "", **settings: Any) -> Lines:
    return {label: {"contender": name + suffix, **settings} for label, name in contenders.items()}


def _networks(infers: bool) -> Lines:
    return _labeled({n: networks.case_name(n, infers) for n in [*catalog.NETWORKS, networks.MEAN]})


def _ensembles(part: str) -> Table:
    columns: Lines = {"`vmap`": _MS, "Loop": {"contender": small.LOOP, **_MS}, **_SPEED_UP}
    return Table(part, "ms", _cases(small.ENSEMBLES), columns)


def _streams(part: str, steps: Iterable[object], *peers: str) -> Table:
    columns = _each((OURS, streams.PLAIN, *peers), per=streams.WINDOW, digits=1)
    return Table(part, "µs a step", _cases([*streams.STREAMS, *steps]), columns)


TABLES = {
    "layers": Table(
        "layers",
        "µs",
        _cases([*_TRAINING[:3], _TRAINING[4], workloads.LONG, workloads.SMALL])
        | _labeled({case.neuron: case for case in workloads.SHARED})
        | _cases(workloads.INFERENCE[:2]),
        _each(_SHOWN) | _SPEED_UP,
    ),
    "memory": Table("layers", "MiB", _cases(_TRAINING[1:3]), _each(_SHOWN, field="peak_mib")),
    "backends": Table(
        "layers",
        "µs",
        _labeled(
            {
                "LIF": workloads.USUAL,
                "Two inputs": workloads.SECOND_INPUT,
                "A broadcast input": workloads.INPUTS[2],
                "`lengths`": workloads.INPUTS[3],
                **{f"{case.neuron}, learned": case for case in workloads.LEARNED[3:5]},
            }
        ),
        _each(BACKENDS),
    ),
    "few neurons": Table(
        "layers",
        "Replayed, µs",
        _cases(workloads.FEW_NEURONS[::2]),
        _each((RELU, OURS), field="graph_us"),
    ),
    "lengths": Table(
        "lengths",
        "Replayed, in times a ReLU",
        _cases(workloads.ANY_LENGTH[index] for index in (3, 8, 10)),
        {name: _ratio(f"{name} over a ReLU") for name in BACKENDS},
    ),
    "host": Table(
        "host",
        f"{list(host.SHAPES[0])}, µs",
        _labeled(
            {
                name: host.case_name(name, host.SHAPES[0])
                for name in ("LIF", "LIF, inference", "MultiStepLIFNode")
            }
        ),
        _each((RELU, OURS)),
    ),
    "first call": Table(
        "first-call",
        "Seconds",
        {
            f"T = {case.shape[0]}, {cache}": {"case": case, "field": f"{cache}_s"}
            for case, cache in zip(
                first_call.NEURONS[::2] * 2, ["cold"] * 2 + ["warm"] * 2, strict=True
            )
        },
        _each((OURS, "cupy", "numba"), digits=2),
    ),
    "recurrent": Table(
        "recurrent",
        "[T, batch, size], µs",
        _cases(recurrent.CASES[index] for index in (0, 1, 4, 6, 9)),
        _each([recurrent.GRAPH])
        | {"General path": {"contender": "triton, general path, graph"}}
        | _each((recurrent.LOOP, "JAX", "cuDNN")),
    ),
    "recurrent eager": Table(
        "recurrent-eager",
        "No graph, µs",
        _cases(recurrent.CASES[index] for index in (0, 1, 10, 11)),
        _each((OURS, "cuDNN"))
        | {f"{name}, GPU": {"contender": name, "field": "gpu_us"} for name in (OURS, "cuDNN")},
    ),
    "delays": Table(
        "delays",
        "µs",
        _cases(delays.SPEED_UPS),
        _each([OURS])
        | {"Peer": {"contender": delays.PEER}, **_SPEED_UP}
        | {"No delays": {"contender": delays.WITHOUT}, "Two kernels": {"contender": delays.APART}}
        | {
            "No graph": {"contender": delays.EAGER},
            "Peer, no graph": {"contender": delays.EAGER_PEER},
        },
    ),
    "noise": Table(
        "delays",
        "µs",
        _cases(delays.NOISY),
        {"Noise": {}, "No noise": {"contender": delays.WITHOUT}}
        | {"Noise, MiB": {"field": "peak_mib"}}
        | {"No noise, MiB": {"contender": delays.WITHOUT, "field": "peak_mib"}},
    ),
    "delays on a cpu": Table(
        "delays-cpu",
        "ms",
        _cases(delays.ON_A_CPU),
        _each([OURS], **_MS)
        | {"Peer": {"contender": delays.PEER, **_MS}, **_SPEED_UP}
        | {"No delays": {"contender": delays.WITHOUT, **_MS}},
    ),
    "networks": Table("networks", "Training, ms", _networks(infers=False), _NETWORK_TIMES),
    "inference": Table("networks", "Inference, ms", _networks(infers=True), _NETWORK_TIMES),
    "dtypes": Table(
        "networks",
        "ms",
        _cases(
            networks.case_name(name, infers)
            for infers in (False, True)
            for name in catalog.ALL
            if name not in catalog.NETWORKS
        ),
        _NETWORK_TIMES,
    ),
    "network hosts": Table(
        "network-hosts",
        "The host's ms",
        _cases(job.case for job in networks.HOSTS.jobs),
        _each((OURS, "SpikingJelly Triton", "loop"), field="host_us", **_MS),
    ),
    "network starts": Table(
        "network-starts",
        "Training",
        _cases(catalog.NETWORKS),
        {
            "Cold start, s": _ratio("seconds to start, cold", 0),
            "Warm start, s": _ratio("seconds to start, warm", 0),
        },
    ),
    "monitor": Table(
        "monitor",
        "ms",
        {
            "CIFAR Spikformer": {"case": "CIFAR Spikformer"},
            "Its GPU time": {"case": "CIFAR Spikformer", "field": "gpu_us"},
        },
        {"No monitor": _MS} | _each(("rates read", "rates in the loss"), **_MS),
    ),
    "optimize": Table(
        "optimize",
        "Network",
        {f"{name}, ms": {"case": name, **_MS} for name in _BOTH}
        | {f"{name}, GiB": {"case": name, **_RESERVED} for name in _BOTH},
        _each(("optimize", "convert and optimize", "convert and compile", "SpikingJelly Triton")),
    ),
    "eager": Table(
        "eager",
        "Network",
        _cases(_BOTH),
        _each((OURS, "SpikingJelly Triton", "SpikingJelly CUDA"), **_MS)
        | {
            f"{_SHORT.get(name, name)}, GiB": {"contender": name, "field": "peak_gib", "digits": 1}
            for name in (OURS, "SpikingJelly Triton")
        },
    ),
    "loops": Table(
        "loops",
        "Model, ms",
        _cases([*loops.SNNTORCH, *loops.MULTI_STEP, *loops.OTHERS]),
        {
            label: {"contender": name, "field": field, **_MS}
            for label, name, field in [
                ("As written", loops.PLAIN, "us"),
                ("In a CUDA graph", loops.GRAPH, "us"),
                ("Compiled", OURS, "us"),
                ("By hand", loops.BY_HAND, "us"),
                ("Compiled, GPU", OURS, "gpu_us"),
                ("By hand, GPU", loops.BY_HAND, "gpu_us"),
            ]
        }
        | {"Speed-up": _ratio("speed-up", 1)},
    ),
    "loop starts": Table(
        "loops",
        "Compiled model",
        _cases(loops.STARTS),
        {"Start, s": {"contender": loops.START, "field": "start_s"}},
    ),
    "loops on a cpu": Table(
        "loops-cpu",
        "Model, ms",
        _cases(loops.SNNTORCH[:1]),
        {
            "As written": {"contender": loops.PLAIN, **_MS},
            "Compiled": _MS,
            "By hand": {"contender": loops.BY_HAND, **_MS},
            "Speed-up": _ratio("speed-up", 1),
        },
    ),
    "small": Table(
        "small",
        "µs",
        _cases(case for pair in small.LENGTHS.items() for case in reversed(pair)),
        {"Compiled": {}, "GPU": {"field": "gpu_us"}, "Host": {"field": "host_us"}}
        | {"Host, one Linear": {"contender": small.LINEAR, "field": "host_us"}}
        | {"Eager": {"contender": small.EAGER}, "Over a fixed T": _ratio("over a fixed T")},
    ),
    "ensembles": _ensembles("small"),
    "ensembles on a cpu": _ensembles("ensembles-cpu"),
    "streams": _streams("streams", streams.STEPS[:2]),
    "streams on a cpu": _streams("streams-cpu", streams.STEPS, streams.ONNX),
    "peaks": Table(
        "memory",
        "Peak, GiB",
        _MEMORY_CASES,
        _named(_MEMORY_PEERS, field="peak_gib", digits=2)
        | _named(_CHOICES, memory.NO_GRAPH, field="peak_gib", digits=2)
        | {"Less": _ratio("times less memory", 1)},
    ),
    "memory times": Table(
        "memory",
        "ms",
        _MEMORY_CASES,
        _named(_MEMORY_PEERS | _CHOICES, "", **_MS)
        | {"Its GPU time": {"contender": memory.RECOMPUTE, "field": "gpu_us", **_MS}}
        | {"Over default": _ratio("time over ours without")}
        | {f"{k}, no graph": v for k, v in _named(_CHOICES, memory.NO_GRAPH, **_MS).items()},
    ),
    "reserved": Table(
        "memory",
        "Reserved, GiB",
        _MEMORY_CASES,
        _named(_CHOICES, field="reserved_gib", digits=2)
        | {f"{k} over peak": _ratio(f"{v}: reserved over peak") for k, v in _CHOICES.items()},
    ),
    "batches": Table(
        "memory",
        "Batch",
        _MEMORY_CASES,
        {
            k: _ratio(f"{v}: batch that fits", 0)
            for k, v in ({"SJ": memory.EAGER} | _CHOICES).items()
        },
    ),
    "ops": Table(
        "ops",
        "In times a copy",
        _cases(["NormNeuron, bfloat16, channels-last", "pack, float32", "unpack, bool"]),
        {name: _ratio(f"{name} over the floor") for name in (OURS, "cupy", "numba")},
    ),
    "compat": Table(
        "compat",
        "µs",
        _labeled(
            {
                "`MultiStepLIFNode`": compat.Case("MultiStepLIFNode", _LARGE),
                "Its subclass, with two states": compat.Case("Subclass", _LARGE),
                "`Leaky`, stepped": compat.Case("Leaky", _LARGE),
                "`Leaky.scan`": compat.Case("Leaky.scan", _LARGE),
            }
        )
        | _cases(compat.Case(kind, (250, 32, 256)) for kind in (compat.REPLAYED, compat.CALLED)),
        _each((OURS, compat.NATIVE, compat.LOOP)),
    ),
    "cpu": Table(
        "cpu",
        "ms",
        _cases([*cpu.LAYERS[::2], *(f"Recurrent {case}" for case in cpu.RECURRENT[::3])]),
        _each((OURS, "SpikingJelly", "snnTorch", "loop"), **_MS),
    ),
    "examples": Table(
        "examples",
        "Example",
        _labeled({f"`{command}`": command for command in examples.COMMANDS}),
        {
            "Accuracy, %": {"field": "accuracy_percent", "digits": 1},
            "Seconds": {"field": "total_s"},
            "On `reference`": {"contender": "reference", "field": "total_s"},
        },
    ),
}

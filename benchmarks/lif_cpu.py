"""One LIF layer's training step on two CPU cores, beside SpikingJelly and snnTorch.

Exits with 1 if a target is missed. docs/performance.md has the method and the figures.
"""

import tables
import torch
import workloads
from contenders import CONTENDERS, RELU, differences, require_agreement

import snncore
from snncore.tools import measuring

SHAPES = [(4, 1 << 20), (16, 1 << 20), (100, 1 << 14)]
PEERS = ("SpikingJelly 2 CUDA", "snnTorch")  # On a CPU, SpikingJelly chooses its own kernels.
MIN_SPEED_UP = 4


def main() -> None:
    torch.set_num_threads(2)
    print(tables.versions("torch", "numba", "spikingjelly", "snntorch"))
    print("Times are in milliseconds, on two threads.\n")
    columns = ["[T, N]", "torch.relu", "numba", "SpikingJelly", "snnTorch", "speed-up"]
    tables.print_row(columns, header=True)
    missed = []
    for shape in SHAPES:
        case, name = workloads.Case("LIF", shape), workloads.shape_name(shape)
        x, gradient, *_ = workloads.draw(case, torch.device("cpu"))
        works = {
            contender: measuring.work(CONTENDERS[contender].make(case, x), x, gradient)
            for contender in (RELU, "numba", *PEERS)
        }
        for peer in PEERS:
            require_agreement(peer, case, differences(works[peer](), works["numba"]()))
        times = [snncore.time_ms(work, "cpu") for work in works.values()]
        speed_up = min(times[2:]) / times[1]
        tables.print_row([name, *(f"{time:.1f}" for time in times), f"{speed_up:.1f}x"])
        if speed_up < MIN_SPEED_UP:
            missed.append(f"{name} is less than {MIN_SPEED_UP}x faster than the faster peer")
    tables.finish(missed)


if __name__ == "__main__":
    main()

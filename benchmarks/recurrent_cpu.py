"""Times a recurrent layer's training step on the CPU. It exits with 1 if a target is missed."""

import recurrent_work
import torch
from recurrent_work import Case
from tables import finish, print_row, versions

import snncore

_DEVICE = torch.device("cpu")
_TARGET, _SPEEDUP = Case((100, 128, 128), "float32"), 2.5
_OTHERS = [(250, 32, 256), (100, 64, 360), (100, 32, 720), (1000, 16, 36)]


def main() -> None:
    print(f"{versions('torch', 'numba')}, on {torch.get_num_threads()} threads\n")
    print_row(["T, batch, H", "loop, ms", "snncore, ms", "times faster", "path"], header=True)
    speedups, missed = {}, []
    for case in (_TARGET, *(Case(shape, "float32") for shape in _OTHERS)):
        data = recurrent_work.draw(case, _DEVICE)
        layer = recurrent_work.our_layer(case, data)
        works = recurrent_work.loop(data, compiled=False), recurrent_work.ours(layer, data)
        missed += [f"{case}: {fault}" for fault in recurrent_work.faults(works[1](), works[0]())]
        loop, ours = (snncore.time_ms(work, _DEVICE) for work in works)
        speedups[case], path = loop / ours, getattr(snncore.explain(layer, data.x), "path", "")
        print_row([str(case.shape), f"{loop:.1f}", f"{ours:.1f}", f"{loop / ours:.1f}", path])
    finish(missed + [f"{_TARGET}: under {_SPEEDUP} times"] * (speedups[_TARGET] < _SPEEDUP))


if __name__ == "__main__":
    main()

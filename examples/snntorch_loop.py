"""Train a plain snnTorch model on spoken digits, and speed it up with one line.

The model loops over time in `forward`, as snnTorch's tutorials do. spoken_digits.py loads the data.
"""

import argparse
import time
from collections.abc import Sequence

import snntorch as snn
import torch
from torch import Tensor, nn
from tqdm import trange

import snncore
from spoken_digits import BATCH, DIGITS, FEATURES, Recordings, load

HIDDEN, STEPS = 128, 100


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1 = nn.Linear(FEATURES, HIDDEN)
        self.lif1 = snn.Leaky(beta=0.8)
        self.fc2 = nn.Linear(HIDDEN, HIDDEN)
        self.lif2 = snn.Leaky(beta=0.95)
        self.fc3 = nn.Linear(HIDDEN, DIGITS)
        self.lif3 = snn.Leaky(beta=0.95)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mem1 = self.lif1.init_leaky()
        mem2 = self.lif2.init_leaky()
        mem3 = self.lif3.init_leaky()
        spk_rec, mem_rec = [], []
        for step in range(x.shape[0]):
            spk1, mem1 = self.lif1(self.fc1(x[step]), mem1)
            spk2, mem2 = self.lif2(self.fc2(spk1), mem2)
            spk3, mem3 = self.lif3(self.fc3(spk2), mem3)
            spk_rec.append(spk3)
            mem_rec.append(mem3)
        return torch.stack(spk_rec), torch.stack(mem_rec)


def stretched(data: Recordings) -> Recordings:
    """Repeats frames, so that each recording lasts `STEPS` steps."""
    places = torch.arange(STEPS, device=data.lengths.device)[:, None] * data.lengths // STEPS
    frames = data.frames.take_along_dim(places[:, :, None], dim=0)
    return Recordings(frames, torch.full_like(data.lengths, STEPS), data.digits)


def backpropagate(model: Net, batch: Recordings) -> None:
    model.zero_grad()
    _, voltages = model(batch.frames)
    nn.functional.cross_entropy(voltages.mean(0), batch.digits).backward()


def train(model: Net, data: Recordings, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    steps = epochs * -(-len(data.digits) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=steps)
    for _ in trange(epochs, unit="epoch"):
        for batch in data.batches():
            backpropagate(model, batch)
            optimizer.step()
            schedule.step()


@torch.no_grad()
def accuracy(model: Net, data: Recordings) -> float:
    """The output neuron that fires most names the digit."""
    spikes, _ = model(data.frames)
    return float((spikes.sum(0).argmax(1) == data.digits).float().mean())


def main(argv: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description="Train an snnTorch model on spoken digits.")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if options.epochs < 1:
        parser.error(f"--epochs must be at least 1, but got {options.epochs}")

    torch.manual_seed(options.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    training, held_out = map(stretched, load(device))
    model, batch = Net().to(device), next(training.batches())

    def step() -> None:
        backpropagate(model, batch)

    print(f"Forward and backward on {device}, for {BATCH} recordings of {STEPS} steps:")
    plain_ms = snncore.time_ms(step, device)
    print(f"  as written:                  {plain_ms:6.1f} ms", flush=True)

    model = snncore.compile(model)  # The one added line.

    started = time.perf_counter()
    for _ in range(5):  # The first calls compile, and record CUDA graphs on a GPU.
        step()
    start_s, compiled_ms = time.perf_counter() - started, snncore.time_ms(step, device)
    print(f"  with snncore.compile(model): {compiled_ms:6.1f} ms")
    print(f"That is {plain_ms / compiled_ms:.1f} times as fast, after {start_s:.0f} s to start.")

    train(model, training, options.epochs)
    score = accuracy(model, held_out)
    print(f"Held-out accuracy: {score:.1%} of {len(held_out.digits)} recordings")
    return score


if __name__ == "__main__":
    main()

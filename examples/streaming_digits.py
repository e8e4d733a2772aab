"""Classify spoken digits frame by frame, as a live microphone would deliver them.

This trains the recurrent network of spoken_digits.py on whole recordings, and then streams it.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import snncore
from spoken_digits import DIGITS, Network, accuracy, load, train


def listen(stream: snncore.Stream, frames: Tensor) -> list[int]:
    """The best guess after each frame of one recording, which is `[T, 1, features]`."""
    stream.reset()
    votes, guesses = frames.new_zeros(1, DIGITS), []
    for frame in frames:
        votes += stream(frame)
        guesses.append(int(votes.argmax()))
    return guesses


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    """Returns the accuracy frame by frame, and that on whole recordings."""
    parser = argparse.ArgumentParser(description="Classify spoken digits frame by frame.")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--delays", action="store_true", help="learn a delay for each connection")
    parser.add_argument("--onnx", type=Path, help="also write one step as an ONNX file")
    options = parser.parse_args(argv)
    if options.epochs < 1:
        parser.error(f"--epochs must be at least 1, but got {options.epochs}")

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    training, held_out = load(device)
    network = Network(recurrent=True, delays=options.delays).to(device)
    train(network, training, held_out, options.epochs, network)

    # The network's own forward sums over time. A stream needs an output for each frame.
    layers = nn.Sequential(network.first, network.second, network.readout)
    stream = snncore.Stream(layers, held_out.frames[:, :1])
    if options.onnx:
        stream.to_onnx(options.onnx)

    lengths, digits = held_out.lengths.tolist(), held_out.digits.tolist()
    started = time.perf_counter()
    guesses = [listen(stream, held_out.frames[:n, i : i + 1]) for i, n in enumerate(lengths)]
    seconds = time.perf_counter() - started

    def accuracy_after(percent: int) -> float:
        heard = (each[(len(each) - 1) * percent // 100] for each in guesses)
        return statistics.fmean(map(int.__eq__, heard, digits))

    for percent in (25, 50, 75):
        print(f"After {percent}% of each recording, {accuracy_after(percent):.1%} are right")
    streamed, whole = accuracy_after(100), accuracy(network, held_out)
    print(f"Held-out accuracy: {streamed:.1%} frame by frame, and {whole:.1%} on whole recordings")
    print(f"Time per frame, with the guess: {1e6 * seconds / sum(lengths):.0f} us on {device}")
    return streamed, whole


if __name__ == "__main__":
    main()

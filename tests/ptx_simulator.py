"""Runs the persistent GPU kernel on the CPU, with all of its threads in step, as NumPy arrays.

It checks each address, and that each wait would end. It cannot see a race.
"""

import contextlib
import re

import numpy as np
import torch

from snncore.backends.reference import ReferenceBackend, compute
from snncore.plugin import (
    MEMBERS,
    TAPS,
    Kernel,
    PtxWriter,
    RecurrentJob,
    python_function,
    raw_arguments,
)

SHARED_START, RANK_SHIFT = 1024, 24
HALVES = {"bf16": torch.bfloat16, "f16": torch.float16}
COMPARISONS = {"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "eq": np.equal}
INTEGER = {"add": np.add, "sub": np.subtract, "min": np.minimum, "shl": np.left_shift}
INTEGER |= {"and": np.bitwise_and, "or": np.bitwise_or}


def to_bits(values):
    return np.ascontiguousarray(values, np.float32).view(np.int32).astype(np.int64)


def to_float(bits):
    return bits.astype(np.uint32).view(np.float32)


def to_half(values, kind):
    return torch.tensor(values).to(HALVES[kind]).view(torch.uint16).numpy().astype(np.int64)


def from_half(bits, kind):
    return torch.tensor(bits.astype(np.uint16)).view(HALVES[kind]).float().numpy()


class Machine:
    def __init__(self, shape, tensors):
        self.shape, self.ranks = shape, shape.ranks
        self.block, self.thread = np.divmod(np.arange(shape.blocks * shape.threads), shape.threads)
        self.active = np.ones_like(self.block, bool)
        self.shared = np.full(shape.blocks * shape.shared_bytes, 0xFF, np.uint8)  # NaNs.
        self.awaited, self.phase = np.zeros((2, shape.blocks, 2), np.int64)
        storages = (tensor.untyped_storage() for tensor in tensors)
        whole = (torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages)
        self.memory = {each.data_ptr(): each.numpy() for each in whole}

    @contextlib.contextmanager
    def only(self, condition):
        before, self.active = self.active, self.active & condition
        yield
        self.active = before

    def apply(self, op, *arguments):
        tensors = [torch.tensor(argument) for argument in arguments]
        if op == "invert":
            return 1 / arguments[0].astype(np.float64)
        if op == "times_inverse":
            return (arguments[0] * arguments[1]).astype(np.float32)
        return compute(op, tensors, 0, torch.float32, None).numpy()

    def assemble(self, piece, *operands):
        count = len(piece.results)
        self.registers = {"%tid.x": self.thread, "%ctaid.x": self.block}
        for index, (kind, value) in enumerate(zip(piece.operands, operands, strict=True), count):
            value = np.broadcast_to(value, self.block.shape)
            assert (value.dtype == np.float32) == (kind == "f")
            assert kind != "r" or (np.abs(value) < 1 << 32).all()
            self.registers[f"${index}"] = to_bits(value) if kind == "f" else value
        text = re.sub(r"{ | }|\b[A-Z]+: ", "", piece.text)
        with self.only(True):
            for line in filter(None, map(str.strip, text.split(";"))):
                if not line.startswith(".reg") and self.active.any():
                    self.execute(*re.fullmatch(r"(?:@(!?)p )?(\S+) ?(.*)", line).groups())
        results = [self.registers.get(f"${index}", 0 * self.block) for index in range(count)]
        pairs = zip(piece.results, results, strict=True)
        return [to_float(bits) if kind == "f" else bits for kind, bits in pairs]

    def read(self, word):
        if word in self.registers:
            return self.registers[word]
        if word.startswith("["):
            return sum(map(self.read, word[1:-1].split("+")))
        return np.full_like(self.block, int(word.replace("0f", "0x"), 0))

    def execute(self, negation, instruction, rest):
        acts = self.active
        if negation is not None:
            acts = acts & (self.registers["p"] != bool(negation))
        name, words = instruction.split("."), re.findall(r"[^\s,{}]+", rest)
        if name[0] == "bra":
            assert words == ["DONE"] or not acts.any(), "this wait would never end"
            self.active = self.active & ~acts
        elif name[0] in ("st", "red", "prefetch"):
            self.store(name, acts, *map(self.read, words))
        elif name[0] == "mbarrier":
            self.mbarrier(name[1], acts, words)
        elif name[0] in ("bar", "barrier", "fence"):
            assert acts.all()
        else:
            count = 4 if "v4" in name or name[0] == "mma" else 1
            assert acts.all() or name[0] != "mma"
            results = self.compute(name, acts, *map(self.read, words[count:]))
            for word, value in zip(words, results if count > 1 else [results], strict=False):
                self.registers[word] = np.where(acts, value, self.registers.get(word, 0))

    def compute(self, name, acts, *values):
        signed = [value.astype(np.int32).astype(np.int64) for value in values]
        match name:
            case ["mov", _]:
                return values[0]
            case ["ld", *_]:
                return self.load(name, acts, values[0])
            case ["setp", comparison, "s32"]:
                return COMPARISONS[comparison](*signed)
            case ["sub", "f32"]:
                return to_bits(to_float(values[0]) - to_float(values[1]))
            case ["add", "f32"]:
                return to_bits(to_float(values[0]) + to_float(values[1]))
            case ["fma", "rn", "f32"]:
                a, b, c = (to_float(value).astype(float) for value in values)
                return to_bits(a * b + c)
            case [op, "s32" | "b32"] if op in INTEGER:
                return INTEGER[op](*signed).astype(np.int32)
            case ["cvt", "u32" | "u16", _]:
                return values[0] & (1 << int(name[1][1:])) - 1
            case ["cvt", "rn", "f32", kind]:
                return to_bits(values[0].copy().view(np.float64) if kind == "f64" else values[0])
            case ["cvt", "f32", "f16"]:
                return to_bits(from_half(values[0], "f16"))
            case ["cvt", "rn", pair, "f32"]:
                high, low = (to_half(to_float(value), pair[:-2]) for value in values)
                return high << 16 | low
            case ["shfl", "sync", "bfly", _]:
                assert (acts.reshape(-1, 32) == acts[::32, None]).all()
                return values[0][np.arange(len(acts)) ^ values[1]]
            case ["prmt", _]:
                both = values[0] & 0xFFFFFFFF | values[1] << 32
                return sum((both >> 8 * (values[2] >> 4 * k & 7) & 0xFF) << 8 * k for k in range(4))
            case ["mapa", *_]:
                assert self.shape.exchange == "cluster"
                assert values[1].max() < self.ranks
                return values[0] + (values[1] + 1 << RANK_SHIFT)
            case ["mma", *_, kind, _]:
                return self.multiply(kind, values[:4], values[4:6], values[6:])
        raise NotImplementedError(name)

    def multiply(self, kind, a, b, c):
        def matrix(word):  # A lane has two neighbours in the row `lane // 4`.
            return from_half(np.stack([word, word >> 16], -1), kind).reshape(-1, 8, 8)

        left = np.block([[matrix(a[0]), matrix(a[2])], [matrix(a[1]), matrix(a[3])]])
        right = np.concatenate([*map(matrix, b)], 2)
        product = np.einsum("wrk,wsk->wrs", left.astype(float), right).reshape(-1, 2, 32, 2)
        return [to_bits(product[:, k // 2, :, k % 2].flatten() + to_float(c[k])) for k in range(4)]

    def locate(self, name, acts, addresses):
        """The memory as words of the instruction's type, and where the acting threads are in it."""
        size, addresses = int(name[-1][1:]) // 8 if name[0] != "prefetch" else 1, addresses[acts]
        width = size * (4 if "v4" in name else 1)
        assert not (addresses % width).any()
        if "global" in name:
            start = max(start for start in self.memory if start <= addresses.min())
            memory, places = self.memory[start], addresses - start
            assert places.max() + width <= len(memory)
        else:
            block, places = self.in_shared(acts, addresses)
            assert 0 <= places.min() <= places.max() + width <= self.shape.shared_bytes
            memory, places = self.shared, block * self.shape.shared_bytes + places
        return memory[: len(memory) // size * size].view(f"u{size}"), places // size

    def in_shared(self, acts, addresses):
        block, (rank, places) = self.block[acts], np.divmod(addresses, 1 << RANK_SHIFT)
        other = block - block % self.ranks + rank - 1
        return np.where(rank > 0, other, block), places - SHARED_START

    def load(self, name, acts, addresses):
        results = np.zeros((4 if "v4" in name else 1, len(acts)), np.int64)
        if acts.any():
            memory, places = self.locate(name, acts, addresses)
            results[:, acts] = memory[places + np.arange(len(results))[:, None]].astype(np.int64)
        return results if "v4" in name else results[0]

    def store(self, name, acts, addresses, *values):
        if not acts.any():
            return
        memory, places = self.locate(name, acts, addresses)
        if "async" in name:
            *values, mbarrier = values
            block, place = self.in_shared(acts, mbarrier[acts])
            assert (block == self.in_shared(acts, addresses[acts])[0]).all()
            np.subtract.at(self.awaited, (block, place // 8), 4)
        for index, value in enumerate(values):
            if name[0] == "red":
                np.add.at(memory, places, value[acts].astype(memory.dtype))
            else:
                assert len(np.unique(places)) == len(places), "two threads write to one place"
                memory[places + index] = value[acts].astype(memory.dtype)

    def mbarrier(self, action, acts, words):
        address, value = map(self.read, words[-2:])
        block, place = self.in_shared(acts, address[acts])
        if action == "arrive":
            np.add.at(self.awaited, (block, place // 8), value[acts])
            np.add.at(self.phase, (block, place // 8), 1)
        elif action == "try_wait":
            is_complete = (self.awaited == 0)[block, place // 8]
            self.registers["p"] = is_complete & (self.phase[block, place // 8] % 2 != value)


class SimulatedWriter(PtxWriter):
    def __init__(self, job):
        super().__init__(job)
        self.pieces = []

    def frame(self, body):
        return f"def {self.name}(machine, {', '.join(self.parameters)}):\n{body}\n"

    def loop(self, variable, count, *, reverse, unrolled):
        return f"for {variable} in range({count}[0]):"

    def branch(self, condition):
        return f"with machine.only({condition}):"

    def find_shared_memory(self, name):
        self.let(name, str(SHARED_START))

    def assign(self, name, expression):
        self.emit(f"{name} = {expression}")

    def assemble(self, piece, results, operands):
        given = ", ".join([f"pieces[{len(self.pieces)}]", *operands])
        self.emit(f"[{', '.join(results)}] = machine.assemble({given})")
        self.pieces.append(piece)

    def code(self, block, spell):
        for target, op, args, value, _ in block:
            call = f"machine.apply({op!r}, {', '.join(map(spell, args))})"
            call = f"np.int64({int(value)})" if op == "word" else call
            self.assign(spell(target), f"np.float32({str(value)!r})" if op == "const" else call)


class SimulatedGpu(ReferenceBackend):
    name, operations = "simulated", ReferenceBackend.operations | {MEMBERS, TAPS}

    def recurrent_refusals(self, job):
        return []

    def build(self, job):
        if not isinstance(job, RecurrentJob):
            return super().build(job)
        writer = SimulatedWriter(job)
        source, shape = writer.write(), writer.tiling
        with python_function(source, {"np": np, "pieces": writer.pieces}) as function:
            pass

        def run(*arguments):
            if shape.exchange == "grid":
                arguments += (torch.zeros(shape.groups * shape.group_bytes, dtype=torch.uint8),)
            machine = Machine(shape, [each for each in arguments if torch.is_tensor(each)])
            values = (np.asarray(value).view(np.int64) for value in raw_arguments(arguments))
            with np.errstate(all="ignore"):
                function(machine, *values, *map(np.int64, source.sizes))

        return Kernel(run)

"""Counts what a compiled program executes on a device. XLA's own analysis counts a loop once."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([\w-]+)\((.*)")
_CALLED = re.compile(r"(?:calls|body|to_apply|_computations?)=(%[\w.-]+|\{[^}]*\})")
_ARRAY = re.compile(r"(pred|[a-z]+\d+)\w*\[([\d,]*)\]")
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


class Instruction(NamedTuple):
    result: str
    operation: str
    rest: str


class Program:
    """From a compiled program's `as_text()`. Every branch of a conditional counts."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, dict[str, Instruction]] = {}
        for entry, name, body in _COMPUTATION.findall(text):
            found = _INSTRUCTION.findall(body)
            self._computations[name] = {own: Instruction(*parts) for own, *parts in found}
            if entry:
                self._entry = name

    def flops(self, open_trips: float = 1, *, loops: bool = True) -> float:
        """Of matrix products. A loop whose length depends on the data makes `open_trips`."""
        total = 0.0
        for times, one, beside in self._executed(self._entry, 1, open_trips, loops):
            if one.operation == "convolution" or "tpu_custom_call" in one.rest:
                raise ValueError("only `dot` is counted, and a TPU's products are not that")
            if one.operation == "dot":
                left = _arrays(beside[_names(one.rest)[0]].result)[0][1]
                summed = re.findall(r"lhs_contracting_dims=\{([\d,]*)", one.rest)[0]
                depth = math.prod(left[axis] for axis in _numbers(summed))
                total += times * 2 * depth * math.prod(_arrays(one.result)[0][1])
        return total

    def collectives(self) -> Counter[tuple[str, str]]:
        """How often each kind makes each shape, with one trip of every open loop."""
        counts: Counter[tuple[str, str]] = Counter()
        for times, one, _ in self._executed(self._entry, 1, 1, True):
            if (kind := one.operation.removesuffix("-start")) in _COLLECTIVES:
                for dtype, shape in _arrays(one.result):
                    counts[kind, f"{dtype}{shape}"] += int(times)
        return counts

    def _executed(
        self, name: str, times: float, open_trips: float, loops: bool
    ) -> Iterator[tuple[float, Instruction, dict[str, Instruction]]]:
        for one in (beside := self._computations[name]).values():
            yield times, one, beside
            trips: float = 1
            if loops and one.operation == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', one.rest)
                trips = int(known[1]) if known else open_trips
            for called in _names(" ".join(_CALLED.findall(one.rest))):
                yield from self._executed(called, times * trips, open_trips, loops)


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.-]+)", text)


def _arrays(result: str) -> list[tuple[str, list[int]]]:
    return [(dtype, _numbers(shape)) for dtype, shape in _ARRAY.findall(result)]


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]

"""Timing on a machine whose speed drifts: all sides run in each round, and only sides of one round are compared."""

import os
import platform
import random
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path


@dataclass(frozen=True)
class Rounds:
    """Each side's seconds, in the order of the rounds."""

    seconds: Mapping[str, Sequence[float]]

    def median(self, side: str) -> float:
        return statistics.median(self.seconds[side])

    def ratios(self, side: str, over: str) -> list[float]:
        return [own / other for own, other in zip(self.seconds[side], self.seconds[over], strict=True)]

    def ratio(self, side: str, over: str) -> float:
        """The median, over the rounds, of one side's time divided by the other's."""
        return statistics.median(self.ratios(side, over))

    def quartiles(self, side: str, over: str) -> tuple[float, float]:
        ratios = self.ratios(side, over)
        low, _, high = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
        return low, high


def paired_rounds(sides: Mapping[str, Callable[[], float]], rounds: int, warm_up: int = 1) -> Rounds:
    """Each side does its job once and returns the seconds that count. Every round has an order of its own."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    shuffler = random.Random(0)
    for _ in range(warm_up + rounds):
        for name in shuffler.sample(list(sides), len(sides)):
            seconds[name].append(sides[name]())
    return Rounds({name: each[warm_up:] for name, each in seconds.items()})


def machine(*packages: str) -> str:
    """The processor, memory, system and these packages' versions, as one sentence. Linux only."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "unknown")
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    facts = [
        f"{len(os.sched_getaffinity(0))} cores of {processor}",
        f"{gibibytes:.0f} GiB",
        f"{platform.system()} {platform.machine()}",
        f"Python {platform.python_version()}",
        *(f"{name} {metadata.version(name)}" for name in packages),
    ]
    return ", ".join(facts) + "."


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)

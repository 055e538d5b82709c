"""What the benchmarks share: timing a command beside its peer, and the row that reports it."""
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

RUNS = 5

Command = Sequence[str | Path]


@dataclass
class Result:
    """The median CPU time of a command, and what it answered each time."""

    seconds: float
    status: int
    output: bytes


def require(holds: bool, what: str) -> None:
    """A wrong answer has no speed worth reporting."""
    if not holds:
        print(f"wrong answer: {what}", file=sys.stderr)
        sys.exit(2)


def once(command: Command) -> Result:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    # grep is at its fastest in the C locale.
    ended = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | {"LC_ALL": "C"}, check=False)
    return Result(used() - before, ended.returncode, ended.stdout)


def race(*commands: Command) -> list[Result]:
    """Runs the commands in turn, again and again, so that all meet the same disturbances."""
    results = [once(command) for command in commands]  # These only warm the caches.
    times: list[list[float]] = [[] for _ in commands]
    for _ in range(RUNS):
        for command, first, seconds in zip(commands, results, times):
            again = once(command)
            require((again.status, again.output) == (first.status, first.output), f"{command[0]} varies")
            seconds.append(again.seconds)
    return [Result(statistics.median(seconds), first.status, first.output) for first, seconds in zip(results, times)]


def report(work: str, ours: float, peer: str, theirs: float, limit: float) -> bool:
    """Prints the row for one target, and says whether it is met."""
    ratio = ours / theirs
    is_met = ratio <= limit
    figures = (f"{ours * 1000:.0f} ms", peer, f"{theirs * 1000:.0f} ms", f"{ratio:.3f}", f"{limit:g}")
    print("row", work, *figures, "met" if is_met else "MISSED", sep="\t")
    return is_met


def main(benchmark: Callable[[str, Path], bool], usage: str | None) -> None:
    """Gives `benchmark` the binary and a scratch folder. Exits 1 for a miss, and 2 for any failure."""
    if len(sys.argv) != 2 or not os.access(sys.argv[1], os.X_OK):
        print(usage, file=sys.stderr)
        sys.exit(2)
    with tempfile.TemporaryDirectory(prefix="cpuherd-bench-") as scratch:
        sys.exit(0 if benchmark(os.path.abspath(sys.argv[1]), Path(scratch)) else 1)

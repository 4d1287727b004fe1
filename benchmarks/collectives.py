#!/usr/bin/env python3
"""Times a float32 all-reduce of Pipeshard, Open MPI and Gloo, in turn, on the same two cores.

Run it with a Python that has benchmarks/requirements.txt, on a machine with Open MPI and nothing
else to do. All traffic stays on the loopback interface. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
CORES = 2
# The peers' own sizes.
SIZES = {8: "8 B", 64 << 10: "64 KiB", 1 << 20: "1 MiB", 64 << 20: "64 MiB"}
ONE_WORKER = ["--mesh", "1x2"]
TWO_WORKERS_ON_TCP = ["--mesh", "2x1", "--transport", "tcp"]
MPIRUN = "mpirun -np 2 --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
IDLE_SECONDS = 5
IDLE_TARGET = 0.01


@dataclass
class Comparison:
    name: str
    target: float  # How many times as fast ours must be.
    ours: list[float] = field(default_factory=list)  # Microseconds, by round.
    theirs: list[float] = field(default_factory=list)

    def add(self, ours: float, theirs: float) -> None:
        self.ours.append(ours)
        self.theirs.append(theirs)

    def ratios(self) -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    def is_met(self) -> bool:
        return statistics.median(self.ratios()) >= self.target

    def __str__(self) -> str:
        ratios = self.ratios()
        return (
            f"{self.name:<42} {statistics.median(self.ours):9.1f} us against"
            f" {statistics.median(self.theirs):9.1f} us: {statistics.median(ratios):6.2f}x as fast"
            f" ({min(ratios):.2f} to {max(ratios):.2f}), target {self.target:g}x,"
            f" {verdict(self.is_met())}"
        )


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def run(*words: object) -> str:
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done.stdout


def mpi_command(program: Path) -> list[object]:
    """Open MPI asks not to be run as root, which is the usual user in a container."""
    if os.geteuid() != 0:
        return [*MPIRUN.split(), program]
    program.parent.chmod(0o755)
    as_nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups --reset-env env --chdir=/"
    return [*as_nobody.split(), *MPIRUN.split(), program]


def time_ours(program: Path, *flags: object) -> list[float]:
    lines = run(program, "bench", "all-reduce", "--json", *flags).splitlines()
    return [json.loads(line)["median_us"] for line in lines]


def time_peer(*command: object) -> list[float]:
    times = dict(re.findall(r"(\d+) bytes: ([\d.]+) us", run(*command)))
    return [float(times[str(size)]) for size in SIZES]


def table_row(name: str, targets: list[float]) -> list[Comparison]:
    pairs = zip(SIZES.values(), targets, strict=True)
    return [Comparison(f"{name}, {size}", target) for size, target in pairs]


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def idle_share(program: Path, folder: Path) -> float:
    """The share of a core that the busier of two workers takes while their launcher is paused."""
    book, metrics = folder / "book.txt", folder / "metrics.jsonl"
    book.write_text("the quick brown fox jumps over the lazy dog. " * 40)
    flags = "gpt:layers=2,hidden=16 --mesh 2x1 --stages 2 --steps 1000000000"
    command = [str(program), "train", *flags.split(), f"--data={book}", f"--metrics={metrics}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            while not (metrics.exists() and metrics.read_text()):
                if launcher.poll() is not None:
                    sys.exit(launcher.communicate()[1])
                time.sleep(0.05)
            lists = Path(f"/proc/{launcher.pid}/task").glob("*/children")
            workers = [int(child) for each in lists for child in each.read_text().split()]
            launcher.send_signal(signal.SIGSTOP)
            time.sleep(1)  # The steps that were under way end.
            before = {worker: cpu_seconds(worker) for worker in workers}
            time.sleep(IDLE_SECONDS)
            return max(cpu_seconds(worker) - before[worker] for worker in workers) / IDLE_SECONDS
        finally:
            launcher.kill()


def compare(program: Path, mpi_peer: Path, rounds: int) -> list[Comparison]:
    with_mpi = table_row("One worker against Open MPI", [1, 1, 1.5, 1.5])
    with_gloo = table_row("Two workers on TCP against Gloo", [4, 2, 1, 1])
    coalescing = Comparison("1,000 x 1 KiB, coalesced against singly", 5)
    contests: list[tuple[list[Comparison], list[str], list[object]]] = [
        (with_mpi, ONE_WORKER, mpi_command(mpi_peer)),
        (with_gloo, TWO_WORKERS_ON_TCP, [sys.executable, HERE / "peers/gloo_peer.py"]),
    ]
    many = [*TWO_WORKERS_ON_TCP, "--bytes", "1KiB", "--count", 1000]
    for number in range(1, rounds + 1):
        for row, flags, peer in contests:
            ours = time_ours(program, *flags, "--bytes", *SIZES)
            for cell, our_time, their_time in zip(row, ours, time_peer(*peer), strict=True):
                cell.add(our_time, their_time)
        coalescing.add(time_ours(program, *many, "--coalesce")[0], time_ours(program, *many)[0])
        print(f"round {number} of {rounds} has ended", file=sys.stderr)
    return [*with_mpi, *with_gloo, coalescing]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=HERE.parent / "build/bin/pipeshard")
    parser.add_argument("--rounds", type=int, default=5, help="at least 3")
    args = parser.parse_args()
    if args.rounds < 3:
        parser.error("a median needs at least 3 rounds")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])

    with tempfile.TemporaryDirectory() as folder:
        mpi_peer = Path(folder) / "mpi_peer"
        run("mpicxx", "-O2", HERE / "peers/mpi_peer.cc", "-o", mpi_peer)
        comparisons = compare(args.program, mpi_peer, args.rounds)
        idle = idle_share(args.program, Path(folder))
    print(*comparisons, sep="\n")
    print(
        f"An idle worker uses {idle:.1%} of a core,"
        f" target under {IDLE_TARGET:.0%}, {verdict(idle < IDLE_TARGET)}"
    )
    if idle >= IDLE_TARGET or not all(each.is_met() for each in comparisons):
        sys.exit(1)


if __name__ == "__main__":
    main()

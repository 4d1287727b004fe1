"""Memory, threads and descriptors of daemons over many jobs, and of a job over many steps.

It fails if any of them grows from the second fifth of a run to the last.
"""

import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from program import call, children_of, parser_for

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/cluster"))
from daemons import Daemon, write_cluster

MODEL = "gpt:layers=2,hidden=16,heads=2,seq=8"
LAYOUT = ["--stages", "2", "--shard", "zero1", "--microbatches", "2"]


class Usage(NamedTuple):
    mebibytes: float  # Resident, but for the pages of files.
    threads: float
    descriptors: float


# gRPC's pool of threads follows the load, and the allocator keeps some freed memory.
ALLOWED_GROWTH = Usage(mebibytes=2, threads=2, descriptors=0)


def usage_of(pid: int) -> Usage:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    fields = {name: rest.split() for name, _, rest in (line.partition(":") for line in lines)}
    kibibytes = int(fields["RssAnon"][0]) + int(fields["RssShmem"][0])
    return Usage(kibibytes / 1024, int(fields["Threads"][0]), len(os.listdir(f"/proc/{pid}/fd")))


def median_of(samples: list[Usage]) -> Usage:
    return Usage(*map(statistics.median_low, zip(*samples, strict=True)))


def report(name: str, samples: list[Usage]) -> bool:
    """Prints a row, and returns whether it is flat."""
    fifth = len(samples) // 5
    early, late = median_of(samples[fifth : 2 * fifth]), median_of(samples[-fifth:])
    cells = [f"{round(a, 1):g} to {round(b, 1):g}" for a, b in zip(early, late, strict=True)]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return all(b - a <= limit for a, b, limit in zip(early, late, ALLOWED_GROWTH, strict=True))


def soak_daemons(program: Path, train: list[str], folder: Path, jobs: int) -> list[bool]:
    """Jobs take the transports in turn, and each saves a checkpoint. Samples lie between jobs."""
    with ExitStack() as stack:
        command = [str(program), "worker", "--folder", str(folder)]
        logs = [folder / f"daemon-{host}.log" for host in range(2)]
        daemons = [stack.enter_context(Daemon(command, log, os.environ)) for log in logs]
        cluster = write_cluster(folder / "hosts", [daemon.address for daemon in daemons], 2)
        samples: list[list[Usage]] = [[] for _ in daemons]
        for job in range(jobs):
            flags = ["--steps", "2", "--transport", ("auto", "tcp", "grpc")[job % 3]]
            call(program, *train, *flags, "--cluster", cluster, "--checkpoint", folder / str(job))
            for daemon, series in zip(daemons, samples, strict=True):
                daemon.wait_for("freed from", times=job + 1)
                series.append(usage_of(daemon.process.pid))
    return [report(f"Daemon {host}, {jobs} jobs", series) for host, series in enumerate(samples)]


def soak_job(program: Path, train: list[str], folder: Path, steps: int) -> list[bool]:
    """The job saves every 100 steps, and is sampled until it has taken `steps`."""
    metrics = folder / "metrics.jsonl"
    metrics.touch()
    flags = ["--mesh", "2x2", "--steps", str(2 * steps), "--metrics", str(metrics)]
    flags += ["--checkpoint", str(folder / "saved"), "--checkpoint-every", "100"]
    samples: dict[int, list[Usage]] = {}
    with (
        subprocess.Popen([program, *train, *flags], stderr=subprocess.DEVNULL) as job,
        metrics.open() as lines,
    ):
        taken = 0
        try:
            while taken < steps:
                if job.poll() is not None:
                    sys.exit(f"the job ended with status {job.returncode} after {taken} steps")
                time.sleep(0.1)
                taken += lines.read().count("\n")
                for pid in (samples or [job.pid, *children_of(job.pid)]) if taken else []:
                    samples.setdefault(pid, []).append(usage_of(pid))
        finally:
            job.kill()
    names = ["Launcher", "Worker 0", "Worker 1"]
    rows = zip(names, samples.values(), strict=True)
    return [report(f"{name}, {steps:,} steps", series) for name, series in rows]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--jobs", type=int, default=200, help="0 for none")
    parser.add_argument("--steps", type=int, default=10_000, help="0 for none")
    arguments = parser.parse_args()
    os.environ["PIPESHARD_TOKEN"] = secrets.token_hex(16)
    print("| Process | Memory, MiB | Threads | Descriptors |\n|---|---|---|---|")
    flat = []
    with tempfile.TemporaryDirectory() as name:
        data = Path(name) / "squares.txt"
        data.write_text(" ".join(str(number**2) for number in range(1000)))
        train = ["train", MODEL, "--data", str(data), *LAYOUT]
        if arguments.jobs:
            flat += soak_daemons(arguments.program, train, Path(name), arguments.jobs)
        if arguments.steps:
            flat += soak_job(arguments.program, train, Path(name), arguments.steps)
    if not all(flat):
        sys.exit(f"Not flat: a process grew by more than {ALLOWED_GROWTH}")


if __name__ == "__main__":
    main()

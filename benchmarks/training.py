#!/usr/bin/env python3
"""Times a training step of Pipeshard and of PyTorch, in turn, on the same two cores.

Run it with a Python that has benchmarks/requirements.txt, on a machine with nothing else to do.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PEER = HERE / "peers" / "torch_peer.py"
CORES = 2
# These repeat the peer's own settings.
WARMUP, STEPS = 3, 9
BATCH_AND_MICROBATCHES = {"gpt": (16, 8), "tiny": (32, 32)}


@dataclass
class Measurement:
    step_seconds: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.step_seconds:8.4f} s {self.peak_mib:6.0f} MiB"


def note_peaks(pid: int, peaks: dict[int, int]) -> None:
    """Records the peak resident KiB of a process and its descendants, while they live."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                peaks[pid] = int(line.split()[1])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                note_peaks(int(child), peaks)


def measure_ours(program: Path, workload: str, layout: str, folder: Path) -> Measurement:
    batch, microbatches = BATCH_AND_MICROBATCHES[workload]
    metrics = folder / "metrics.jsonl"
    flags = (
        f"{layout.format(microbatches=microbatches)} --batch {batch} --steps {WARMUP + STEPS}"
        " --loss cross-entropy --optimizer adamw --lr 1e-3 --weight-decay 0.01"
    )
    command = [program, "train", folder / f"{workload}.onnx", *flags.split()]
    command += ["--data", folder / f"{workload}.safetensors", "--metrics", metrics]
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        while process.poll() is None:
            note_peaks(process.pid, peaks)
            time.sleep(0.02 if workload == "tiny" else 0.5)
        if process.returncode != 0:
            log.seek(0)
            sys.exit(log.read())
    seconds = [json.loads(line)["step_seconds"] for line in metrics.read_text().splitlines()]
    return Measurement(statistics.median(seconds[WARMUP:]), sum(peaks.values()) / 1024)


def run_peer(*arguments: str) -> str:
    done = subprocess.run([sys.executable, str(PEER), *arguments], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done.stdout


def measure_peer(mode: str, workload: str) -> Measurement:
    result = json.loads(run_peer(mode, workload).splitlines()[-1])
    return Measurement(result["step_seconds"], result["peak_mib"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=HERE.parent / "build/bin/pipeshard")
    parser.add_argument("--workload", choices=BATCH_AND_MICROBATCHES, default="gpt")
    parser.add_argument("--peer", default="1f1b", help="a mode of peers/torch_peer.py")
    parser.add_argument(
        "--layout", default="--mesh 2x1 --stages 2 --schedule 1f1b --microbatches {microbatches}"
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])

    speedups, memory_ratios = [], []
    with tempfile.TemporaryDirectory() as folder:
        run_peer("export", args.workload, folder)
        for number in range(1, args.rounds + 1):
            ours = measure_ours(args.program, args.workload, args.layout, Path(folder))
            peer = measure_peer(args.peer, args.workload)
            speedups.append(peer.step_seconds / ours.step_seconds)
            memory_ratios.append(ours.peak_mib / peer.peak_mib)
            print(
                f"round {number}: Pipeshard {ours}, PyTorch {peer}, {speedups[-1]:.2f}x", flush=True
            )
    print(
        f"median: {statistics.median(speedups):.2f}x as fast as PyTorch's {args.peer},"
        f" in {statistics.median(memory_ratios):.2f} of its memory"
    )


if __name__ == "__main__":
    main()

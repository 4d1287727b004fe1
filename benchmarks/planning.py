#!/usr/bin/env python3
"""Measures the time and the peak memory of compiling two large plans, on two cores."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from program import describe, explain, keep_to_two_cores, parser_for


@dataclass(frozen=True)
class Case:
    name: str
    words: str
    target_seconds: float
    target_gib: float


CASES = [
    Case(
        "39B on 64 V100",
        "gpt:layers=48,hidden=8192,heads=64,seq=1024,vocab=51200 --batch 1024"
        " --mesh 8x8 --device v100-16gb --network-gbps 25",
        target_seconds=10,
        target_gib=2,
    ),
    Case(
        "175B on 1024 H100",
        "gpt:layers=96,hidden=12288,heads=96,seq=2048,vocab=51200 --batch 1536"
        " --mesh 128x8 --device h100-80gb --network-gbps 3200",
        target_seconds=60,
        target_gib=4,
    ),
]


def measure(program: Path, case: Case, plan: Path) -> tuple[float, float]:
    """The wall seconds and the peak resident GiB of the whole command."""
    flags = f"{case.words} --precision bf16 --optimizer adamw".split()
    with tempfile.TemporaryFile("w+") as log:
        start = time.monotonic()
        process = subprocess.Popen([program, "compile", *flags, "-o", plan], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start
        if status != 0:
            log.seek(0)
            sys.exit(f"{case.name} did not compile\n{log.read()}")
    return seconds, usage.ru_maxrss / 2**20


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    keep_to_two_cores()
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder) / "plan"
        for case in CASES:
            rounds = [measure(args.program, case, plan) for _ in range(args.rounds)]
            seconds = statistics.median(seconds for seconds, _ in rounds)
            gib = max(gib for _, gib in rounds)
            facts = explain(args.program, plan)
            print(
                f"{case.name}: {seconds:.1f} s (target {case.target_seconds}),"
                f" {gib:.2f} GiB (target {case.target_gib}),"
                f" a plan of {plan.stat().st_size / 2**20:.1f} MiB\n"
                f"  {describe(facts)}; {facts['predicted_step_seconds']:.2f} s a step, simulated",
                flush=True,
            )


if __name__ == "__main__":
    main()

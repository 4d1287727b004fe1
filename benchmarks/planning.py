#!/usr/bin/env python3
"""Measures the time and the peak memory of compiling large plans, on two cores."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from program import describe, explain, keep_to_two_cores, parser_for

LLAMA_8B = "llama:layers=32,hidden=4096,heads=32,kv_heads=8,ffn=14336,vocab=128256,seq=8192"
LLAMA_70B = "llama:layers=80,hidden=8192,heads=64,kv_heads=8,ffn=28672,vocab=128256,seq=8192"
LLAMA_405B = "llama:layers=126,hidden=16384,heads=128,kv_heads=8,ffn=53248,vocab=128256,seq=8192"
CASES = {
    "GPT 39B on 64 V100": "gpt:layers=48,hidden=8192,heads=64,seq=1024,vocab=51200 --batch 1024"
    " --mesh 8x8 --device v100-16gb --network-gbps 25",
    "Llama 405B on 16,384 H100": f"{LLAMA_405B} --batch 2048 --mesh 2048x8 --device h100-80gb",
    "Llama 8B, one padded row of 131,072 tokens, on 64 H100": LLAMA_8B.replace(
        "8192", "131072,mask=1"
    )
    + " --batch 1 --mesh 8x8 --device h100-80gb",
    "Mixtral 8x7B on 64 H100": "llama:layers=32,hidden=4096,heads=32,kv_heads=8,ffn=14336,seq=4096"
    ",vocab=32000,experts=8,top_k=2 --batch 256 --mesh 8x8 --device h100-80gb",
}


def measure(program: Path, words: str, plan: Path) -> tuple[float, float]:
    """The wall seconds and the peak resident GiB of the whole command."""
    flags = f"{words} --precision bf16 --optimizer adamw".split()
    with tempfile.TemporaryFile("w+") as log:
        start = time.monotonic()
        process = subprocess.Popen([program, "compile", *flags, "-o", plan], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start
        if status != 0:
            log.seek(0)
            sys.exit(f"{words} did not compile\n{log.read()}")
    return seconds, usage.ru_maxrss / 2**20


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    keep_to_two_cores()
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder) / "plan"
        for name, words in CASES.items():
            rounds = [measure(args.program, words, plan) for _ in range(args.rounds)]
            seconds = statistics.median(seconds for seconds, _ in rounds)
            gib = max(gib for _, gib in rounds)
            facts = explain(args.program, plan)
            print(
                f"{name}: {seconds:.1f} s, {gib:.2f} GiB,"
                f" a plan of {plan.stat().st_size / 2**20:.1f} MiB\n  {describe(facts)}\n"
                f"  {facts['predicted_step_seconds']:.2f} s a step"
                f" and {facts['share_of_peak']:.0%} of the peak, simulated",
                flush=True,
            )


if __name__ == "__main__":
    main()

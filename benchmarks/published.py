#!/usr/bin/env python3
"""Replays the layouts of published H100 runs in the simulator, with `h100-80gb-published`.

The runs are from NVIDIA/dgxc-benchmarking v24.11.1 (NeMo) and karpathy/llm.c. None recomputed
anything, so a replay is given the memory for that. The second figure is with the device's own.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from planning import LLAMA_8B, LLAMA_70B, LLAMA_405B
from program import call, explain, parser_for

MOST_ERROR = 0.1
LAYOUT_8B = "--stages 1 --shard zero1=4,context=2 --microbatches 32"
LAYOUT_70B = (
    "--stages 20 --schedule interleaved --microbatches 64 --shard zero1={},context=2,tensor=4"
)
LAYOUT_405B = (
    "--stages 63 --schedule interleaved --microbatches 63 --shard zero1=4,context=2,tensor=8"
)


@dataclass(frozen=True)
class Run:
    name: str
    words: str
    seconds: dict[str, float]  # By precision.


RUNS = [
    Run(
        "Llama 8B on 8",
        f"{LLAMA_8B} --batch 128 --mesh 1x8 {LAYOUT_8B}",
        {"bf16": 12.91, "fp8": 9.67},
    ),
    Run(
        "Llama 70B on 64",
        f"{LLAMA_70B} --batch 128 --mesh 8x8 {LAYOUT_70B.format(2)}",
        {"bf16": 14.72, "fp8": 10.46},
    ),
    Run(
        "Llama 70B on 2,048",
        f"{LLAMA_70B} --batch 4096 --mesh 256x8 {LAYOUT_70B.format(64)}",
        {"bf16": 14.84},
    ),
    Run(
        "Llama 405B on 576",
        f"{LLAMA_405B} --batch 252 --mesh 72x8 {LAYOUT_405B}",
        {"bf16": 17.20, "fp8": 11.24},
    ),
    Run(
        "GPT-2 1.5B on 8",
        "gpt:layers=48,hidden=1600,heads=25,seq=1024,vocab=50257 --batch 1024 --mesh 1x8"
        " --stages 1 --shard zero1 --microbatches 8",
        {"bf16": 2.80},
    ),
]


def simulate(program: Path, words: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder) / "plan"
        call(program, "compile", *words.split(), "--device", "h100-80gb-published", "-o", plan)
        return float(explain(program, plan)["predicted_step_seconds"])


def main() -> None:
    program = parser_for(__doc__).parse_args().program
    errors = []
    for run in RUNS:
        for precision, published in run.seconds.items():
            words = f"{run.words} --precision {precision}"
            replay = simulate(program, f"{words} --recompute none --device-memory 200GiB")
            fitted = simulate(program, words)
            errors += [replay / published - 1, fitted / published - 1]
            print(
                f"{run.name}, {precision}: published {published:.2f} s, simulated {replay:.2f} s"
                f" ({errors[-2]:+.1%}), within its memory {fitted:.2f} s ({errors[-1]:+.1%})",
                flush=True,
            )
    if max(map(abs, errors)) > MOST_ERROR:
        sys.exit(f"a replay is off by more than {MOST_ERROR:.0%}")


if __name__ == "__main__":
    main()

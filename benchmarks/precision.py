#!/usr/bin/env python3
"""Trains the demo for 200 steps in each precision, and compares the losses at the end."""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from program import call, keep_to_two_cores, parser_for

DEMO = (
    "gpt:layers=2,hidden=128,heads=4,seq=64,vocab=256 --mesh 2x1 --stages 2 --microbatches 4"
    " --batch 32 --optimizer adamw --steps 200"
)
RATE = 3e-3
# Float32 with a slightly different rate shows how far any small change moves the end.
CONTROL_RATES = (0.99 * RATE, 1.01 * RATE)
TARGETS = {"bf16": 0.02, "fp8": 0.05}
# One batch's loss is noisy, so the end is a mean over this many steps.
LAST_STEPS = 10


def train(program: Path, folder: Path, precision: str, seed: int, lr: float = RATE) -> list[float]:
    metrics = folder / "metrics.jsonl"
    flags = f"{DEMO} --lr {lr} --precision {precision} --seed {seed}".split()
    call(program, "train", *flags, "--data", folder / "demo.txt", "--metrics", metrics)
    return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]


def compare(program: Path, folder: Path, seed: int) -> bool:
    """Prints a line for each precision, and returns whether all met their targets."""
    exact = train(program, folder, "fp32", seed)
    exact_end = statistics.mean(exact[-LAST_STEPS:])
    print(f"seed {seed}, fp32: {exact_end:.4f}")
    for lr in CONTROL_RATES:
        end = statistics.mean(train(program, folder, "fp32", seed, lr)[-LAST_STEPS:])
        print(f"seed {seed}, fp32 at a rate of {lr:.3g}: {end:.4f}, {end / exact_end - 1:+.2%}")
    all_met = True
    for precision, target in TARGETS.items():
        losses = train(program, folder, precision, seed)
        end = statistics.mean(losses[-LAST_STEPS:])
        met = abs(end / exact_end - 1) <= target
        print(
            f"seed {seed}, {precision}: {end:.4f}, {end / exact_end - 1:+.2%}"
            f" (target {target:.0%}, {'met' if met else 'missed'});"
            f" the last step alone {losses[-1] / exact[-1] - 1:+.2%}"
        )
        all_met &= met
    return all_met


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    keep_to_two_cores()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(Path(__file__).resolve().parent.parent / "LICENSE", folder / "demo.txt")
        met = [compare(arguments.program, folder, seed) for seed in arguments.seeds]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()

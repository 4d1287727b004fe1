#!/usr/bin/env python3
"""Shows how a GPT's step and memory grow with ten times the layers, batch or microbatches."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from measure import measure_ours
from program import call, keep_to_two_cores, parser_for

TEXT = Path(__file__).resolve().parent.parent / "CMakeLists.txt"  # Any text will do.


@dataclass
class Size:
    layers: int = 4
    batch: int = 8
    microbatches: int = 4

    def words(self) -> list[str | Path]:
        model = f"gpt:layers={self.layers},hidden=256,heads=4,seq=64,vocab=256"
        flags = f"--mesh 2x1 --stages 2 --schedule 1f1b --microbatches {self.microbatches}"
        return ["train", model, "--data", TEXT, "--batch", str(self.batch), *flags.split()]


SIZES = {
    "The base": Size(),
    "Ten times the layers": Size(layers=40),
    "Ten times the batch, in as many microbatches": Size(batch=80),
    "Ten times the microbatches, of the same size": Size(batch=80, microbatches=40),
}


def measure(program: Path, size: Size) -> tuple[float, float, float]:
    """The seconds of a step, the peak MiB, and the other seconds of a run of one step."""
    words = [*size.words(), "--optimizer", "adamw"]
    result = measure_ours([program, *words], 9)
    start = time.perf_counter()
    call(program, *words, "--steps", "1")
    return result.step_seconds, result.peak_mib, time.perf_counter() - start - result.step_seconds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    keep_to_two_cores()
    rounds = [[measure(args.program, size) for size in SIZES.values()] for _ in range(args.rounds)]
    print("| | Step, s | Peak memory, MiB | Start and exit, s |\n|---|---|---|---|")
    for row, name in enumerate(SIZES):
        cells = []
        for column in range(3):
            value = statistics.median(each[row][column] for each in rounds)
            ratio = statistics.median(each[row][column] / each[0][column] for each in rounds)
            cells.append(f"{value:.3g} ({ratio:.1f}x)")
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Times the `gpt` step of this build and of another, in turn, on several layouts.

Run this with a Python that has benchmarks/requirements.txt, on a machine with nothing else to do.
"""

import statistics
import tempfile
from pathlib import Path

from measure import measure_ours, peer_result
from program import keep_to_two_cores, parser_for
from training import TWO_STAGES, Contest

ROUNDS, STEPS = 3, 4
LAYOUTS = ["", TWO_STAGES, "--mesh 2x1 --stages 1 --shard data"]
LAYOUTS += [f"--mesh 1x2 --stages 1 --shard {kind}" for kind in ("zero1", "zero3", "tensor")]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("other", type=Path, help="the other build's program")
    args = parser.parse_args()
    keep_to_two_cores()
    with tempfile.TemporaryDirectory() as folder:
        sizes = peer_result("torch_peer.py", "export", "gpt", folder)
        contest = Contest(args.program, "gpt", Path(folder), sizes)

        def seconds(program: Path, layout: str) -> float:
            return measure_ours([program, *contest.words(layout)], STEPS).step_seconds

        for layout in LAYOUTS:
            ratios = [
                seconds(args.program, layout) / seconds(args.other, layout) for _ in range(ROUNDS)
            ]
            print(
                f"{layout or 'automatic'}: {statistics.median(ratios):.2f} of the other's time"
                f" ({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()

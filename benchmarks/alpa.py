#!/usr/bin/env python3
"""Simulates Alpa's published GPT plans beside the automatic ones. Nothing runs on a GPU.

Alpa's plans are replayed as fixed choices: its meshes and microbatches under 1F1B, with every layer
recomputed and the optimizer's state sharded. The cuts are Pipeshard's.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from program import call, describe, explain, parser_for

SEQUENCE, VOCABULARY, GPUS_IN_A_HOST = 1024, 51200, 8


@dataclass(frozen=True)
class Published:
    name: str
    hidden: int
    layers: int
    heads: int
    microbatches: int
    meshes: list[tuple[int, int]]  # Data by tensor.
    batch: int = 1024

    @property
    def gpus(self) -> int:
        return sum(rows * columns for rows, columns in self.meshes)

    def seconds_at(self, tflops: float) -> float:
        """A step at that rate for each GPU, by Megatron's count, which includes recomputation."""
        layers = 96 * self.layers * self.hidden * (self.hidden + SEQUENCE / 6)
        flops = self.batch * SEQUENCE * (layers + 6 * self.hidden * VOCABULARY)
        return flops / (self.gpus * tflops * 1e12)

    def problem(self) -> list[str]:
        in_a_host = min(self.gpus, GPUS_IN_A_HOST)
        return (
            f"gpt:layers={self.layers},hidden={self.hidden},heads={self.heads},seq={SEQUENCE},"
            f"vocab={VOCABULARY} --batch {self.batch} --precision bf16 --optimizer adamw"
            f" --mesh {self.gpus // in_a_host}x{in_a_host} --device v100-16gb --network-gbps 25"
        ).split()

    def choices(self) -> list[str]:
        meshes = ",".join(f"{rows}x{columns}" for rows, columns in self.meshes)
        return (
            f"--meshes {meshes} --microbatches {self.microbatches} --schedule 1f1b"
            " --recompute all --shard zero1,tensor"
        ).split()


# With the TFLOP/s that Alpa reports for each GPU.
PLANS = [
    (Published("1.3B", 2048, 24, 32, 128, [(2, 1)] * 2), 58.2),
    (Published("2.6B", 2560, 32, 32, 128, [(2, 1), (2, 1), (4, 1)]), 61.6),
    (Published("6.7B", 4096, 32, 32, 64, [(2, 4)] * 2), 60.0),
    (Published("15B", 5120, 48, 40, 128, [(2, 4)] * 4), 59.9),
    (Published("39B", 8192, 48, 64, 1024, [(1, 4)] * 16), 57.0),
]
DESCRIBED = Published("2.6B at batch 32", 2560, 32, 32, 4, [(2, 2)] * 2, batch=32)
DESCRIBED_SECONDS, DESCRIBED_GB = 2.464, 8.745


def simulate(program: Path, words: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder) / "plan"
        call(program, "compile", *words, "-o", plan)
        return explain(program, plan)


def peak_gib(facts: dict[str, Any]) -> float:
    return float(max(mesh["peak_bytes"] for mesh in facts["meshes"]) / 2**30)


def main() -> None:
    args = parser_for(__doc__).parse_args()
    for published, tflops in PLANS:
        replayed = simulate(args.program, published.problem() + published.choices())
        ours = simulate(args.program, published.problem())
        theirs_seconds, our_seconds = (plan["predicted_step_seconds"] for plan in (replayed, ours))
        print(
            f"{published.name} on {published.gpus} GPUs, simulated:"
            f" Alpa's plan {theirs_seconds:.2f} s and {peak_gib(replayed):.1f} GiB,"
            f" ours {our_seconds:.2f} s and {peak_gib(ours):.1f} GiB,"
            f" {theirs_seconds / our_seconds:.3f}x as fast"
            f" (Alpa's published rate means {published.seconds_at(tflops):.2f} s)\n"
            f"  {describe(ours)}",
            flush=True,
        )
    replayed = simulate(args.program, DESCRIBED.problem() + DESCRIBED.choices())
    print(
        f"{DESCRIBED.name}: simulated {replayed['predicted_step_seconds']:.3f} s and"
        f" {peak_gib(replayed):.2f} GiB; Alpa measured {DESCRIBED_SECONDS} s and {DESCRIBED_GB} GB"
    )


if __name__ == "__main__":
    main()

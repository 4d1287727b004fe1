#!/usr/bin/env python3
"""Times training steps on one GPU, in Pipeshard and in compiled PyTorch, in turn.

Both train transformers' own model, from the same weights and on the same batches. It needs torch,
transformers and onnxscript.
"""

import argparse
import collections
import gc
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from gpu_peer import TorchTrainer
from gpu_works import CLIP, DECAY, RATE, WORKS, Work, write_files
from program import call, explain, parser_for

Steps = list[dict[str, float]]


def step_seconds(steps: Steps) -> float:
    return statistics.median(step["step_seconds"] for step in steps[len(steps) // 3 :])


class OurTrainer:
    def __init__(self, program: Path, folder: Path, work: Work, flags: list[str]) -> None:
        self.program, self.folder, self.work = program, folder, work
        plan = self.plan = folder / "plan"
        flags = [*flags, "--device=cuda", "--loss=next-token", f"--batch={work.rows}"]
        call(program, "compile", folder / "model.onnx", *flags, "-o", plan)
        self.facts = explain(program, plan)

    def train(self, steps: int, *flags: str) -> Steps:
        metrics = self.folder / "metrics.jsonl"
        update = [f"--lr={RATE}", f"--weight-decay={DECAY}", f"--clip-norm={CLIP}"]
        files = [f"--data={self.folder}/data.safetensors", f"--trace={self.folder}/trace.json"]
        words = [*update, *files, *flags, f"--steps={steps}", f"--metrics={metrics}"]
        call(self.program, "run", self.plan, *words)
        return [json.loads(line) for line in metrics.read_text().splitlines()]

    def slices_by_step(self, category: str) -> list[list[Any]]:
        """Those of the latest run's trace, without its first step."""
        by_step = collections.defaultdict(list)
        for event in json.loads((self.folder / "trace.json").read_text())["traceEvents"]:
            if event.get("cat") == category and event["args"]["step"] > 1:
                by_step[event["args"]["step"]].append(event)
        return list(by_step.values())

    def host_share(self) -> float:
        """Of the time from one step's start to the next, in which no task is on the GPU."""
        steps = self.slices_by_step("task")
        return statistics.median(
            float(1 - sum(task["dur"] for task in tasks) / (later[0]["ts"] - tasks[0]["ts"]))
            for tasks, later in zip(steps, steps[1:], strict=False)
        )

    def print_slowest_kernels(self, count: int) -> None:
        self.train(3, "--trace-kernels")
        times = collections.defaultdict(list)
        for kernel in self.slices_by_step("kernel")[-1]:
            inputs, outputs = kernel["args"]["inputs"], kernel["args"]["outputs"]
            times[f"{kernel['name']} {inputs} -> {outputs}"].append(kernel["dur"])
        for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))[:count]:
            print(f"  {sum(each) / 1000:7.2f} ms {len(each):4} x {name:.150}")


def largest_difference(ours: Steps, theirs: Steps, key: str) -> float:
    return max(abs(a[key] / b[key] - 1) for a, b in zip(ours, theirs, strict=True))


def measure(name: str, args: argparse.Namespace) -> None:
    work, folder = WORKS[name], args.folder / name
    ours = OurTrainer(args.program, folder, work, args.flags.split())
    peer = None if args.alone else TorchTrainer(folder, work.rows, RATE, DECAY, CLIP)
    our_rounds, their_rounds = [], []
    for _ in range(args.rounds):
        our_rounds.append(ours.train(work.steps))
        if peer:
            their_rounds.append(peer.train())
    seconds = statistics.median(map(step_seconds, our_rounds))
    print(
        f"{name}: {1000 * seconds:.1f} ms, {work.flops() / seconds / args.peak:.1%} of the peak,"
        f" {ours.facts['meshes'][0]['peak_bytes'] / 2**30:.1f} GiB; host {ours.host_share():.1%};"
        f" simulated {1000 * ours.facts['predicted_step_seconds']:.1f} ms"
    )
    if peer:
        pairs = zip(our_rounds, their_rounds, strict=True)
        ratios = sorted(step_seconds(theirs) / step_seconds(own) for own, theirs in pairs)
        first = our_rounds[0], their_rounds[0]
        print(
            f"  PyTorch: {1000 * statistics.median(map(step_seconds, their_rounds)):.1f} ms,"
            f" {peer.peak_bytes / 2**30:.1f} GiB; we are {statistics.median(ratios):.2f}x as fast"
            f" ({ratios[0]:.2f} to {ratios[-1]:.2f})\n"
            f"  losses differ by at most {largest_difference(*first, 'loss'):.1e}, and the first"
            f" gradient norm by {largest_difference(first[0][:1], first[1][:1], 'grad_norm'):.1e}"
        )
    if args.kernels:
        ours.print_slowest_kernels(args.kernels)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flags", default="--precision=bf16", help="for pipeshard compile")
    parser.add_argument("--alone", action="store_true", help="leave PyTorch out")
    parser.add_argument("--kernels", type=int, default=10, help="how many of the slowest to list")
    parser.add_argument("--peak", type=float, default=989e12, help="bf16 FLOP/s; an H100's")
    parser.add_argument("--folder", type=Path, help="keeps the models for a later run")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {args.flags}")
    with tempfile.TemporaryDirectory() as scratch:
        args.folder = args.folder or Path(scratch)
        write_files({args.folder / name: WORKS[name] for name in args.works})
        for name in args.works:
            gc.collect()
            torch.cuda.empty_cache()
            measure(name, args)


if __name__ == "__main__":
    main()

"""Repeats a run's first steps in PyTorch, and compares the losses and the step times."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

STEPS = 10
WARM_UP_STEPS = 2
TOLERANCE = 1e-3


def train(args: argparse.Namespace) -> Iterator[dict[str, float]]:
    model = AutoModelForCausalLM.from_pretrained(args.folder, dtype=torch.float32)
    model.eval()  # No dropout, as in the export.
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)
    rows = load_file(args.data)["input_ids"]
    for step in range(STEPS):
        batch = rows[(torch.arange(args.batch) + step * args.batch) % len(rows)]
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        yield {"loss": loss.item(), "step_seconds": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the pretrained model")
    parser.add_argument("data")
    parser.add_argument("metrics", type=Path, help="what pipeshard train --metrics wrote")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    args = parser.parse_args()

    ours = [json.loads(line) for line in args.metrics.read_text().splitlines()[:STEPS]]
    if len(ours) < STEPS:
        parser.error(f"{args.metrics} has fewer than {STEPS} steps")
    theirs = list(train(args))
    print("step  Pipeshard    PyTorch  difference")
    differences = []
    for step, (our, their) in enumerate(zip(ours, theirs, strict=True), 1):
        differences.append(abs(our["loss"] - their["loss"]))
        print(f"{step:4} {our['loss']:10.6f} {their['loss']:10.6f} {differences[-1]:11.1e}")
    for name, steps in (("Pipeshard", ours), ("PyTorch", theirs)):
        seconds = statistics.median(step["step_seconds"] for step in steps[WARM_UP_STEPS:])
        print(f"{name}: {seconds:.2f} s a step")
    if not all(difference <= TOLERANCE for difference in differences):
        sys.exit(f"the losses differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()

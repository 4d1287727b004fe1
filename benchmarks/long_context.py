#!/usr/bin/env python3
"""What long rows cost on two cores: memory, a split sequence, and packed documents.

The model has four of SmolLM2-135M's layers, 8,192 tokens and random weights. Run this with a Python
that has the package and transformers.
"""

import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from fine_tuning import peak_mib
from program import children_of, run_parts
from python_package import MIB, SIZES, Batch, seconds

import pipeshard

ROUNDS = 5
VOCABULARY = 8192


def compiled(batch: Batch, dropout: float = 0, **layout: Any) -> pipeshard.Plan:
    torch.manual_seed(0)
    sizes = SIZES | dict(num_hidden_layers=4, vocab_size=VOCABULARY)
    config = transformers.LlamaConfig(**sizes, use_cache=False, attention_dropout=dropout)
    model = transformers.LlamaForCausalLM(config).train()
    return pipeshard.compile(model, torch.optim.AdamW(model.parameters(), 1e-4), batch, **layout)


def row(length: int) -> Batch:
    tokens = torch.randint(0, VOCABULARY, (1, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def memory() -> None:
    def measure(length: int) -> tuple[float, float]:
        batch = row(length) | {"attention_mask": (torch.arange(length)[None] < 0.9 * length).long()}
        plan = compiled(batch, dropout=0.1, mesh="1x1", recompute="none")
        planned = plan.summary()["meshes"][0]["memory_bytes"]
        with plan.launch() as job:
            job.step(batch)
            peak = peak_mib(children_of(os.getpid()))
        passes = (planned["activations"] + planned["temporary"]) / MIB
        print(f"{length} tokens: the worker {peak:.0f} MiB, of which passes take {passes:.0f}")
        return peak, passes

    short, long = measure(1024), measure(10240)
    peak, passes = long[0] / short[0], long[1] / short[1]
    print(f"Ten times the tokens: {peak:.1f}x the worker's peak, {passes:.1f}x in the passes")


def context() -> None:
    batch = row(8192)
    with (
        compiled(batch, mesh="1x1").launch() as one,
        compiled(batch, mesh="1x2", stages=1, shard="context").launch() as two,
    ):
        rounds = [(seconds(one.step, batch), seconds(two.step, batch)) for _ in range(ROUNDS + 1)]
    ratios = [alone / split for alone, split in rounds[1:]]
    alone, split = map(statistics.median, zip(*rounds[1:], strict=True))
    print(
        f"8,192 tokens: {alone:.2f} s on one device, {split:.2f} s on two:"
        f" {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def attention_seconds(plan: pipeshard.Plan, batch: Batch) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        with plan.launch(trace=trace, trace_kernels=True) as job:
            job.step(batch)
        events = json.loads(trace.read_text())["traceEvents"]
    return 1e-6 * float(sum(e["dur"] for e in events if e["name"].startswith("attention")))


def packed() -> None:
    whole = row(4096) | {"position_ids": torch.arange(4096)[None]}
    eight = whole | {"position_ids": whole["position_ids"] % 512}
    plan = compiled(eight, mesh="1x1")
    rounds = [[attention_seconds(plan, batch) for batch in (eight, whole)] for _ in range(ROUNDS)]
    ratios = [many / one for many, one in rounds]
    many, one = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"Attention over 4,096 tokens: {many:.2f} s for eight documents, {one:.2f} s for one:"
        f" {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    run_parts(__doc__, memory, context, packed)

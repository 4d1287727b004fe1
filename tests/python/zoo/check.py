#!/usr/bin/env python3
"""Trains models through the `pipeshard` Python package, and compares each step with PyTorch's.

    check.py SUITE [NAME ...] [--layout NAME ...] [--device cuda]

A NAME is a model such as causal/llama, or a function of habits.py. Exits 0 when every run agrees.
"""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import habits
import models
import torch
from habits import Case

import pipeshard

SCALAR_TOLERANCE = 0.05  # Times the case's tolerance: 1e-4 by default.
ROUNDING = 2e-7  # Of a tensor's norm.

LAYOUTS: dict[str, dict[str, Any]] = {
    "one": dict(mesh="1x1"),
    "pipeline": dict(mesh="2x1", stages=2, microbatches=3),
    "data": dict(mesh="1x3", stages=1, shard="zero3", microbatches=1),
    "tensor": dict(mesh="1x2", stages=1, shard="tensor"),
    "auto": dict(mesh="2x2"),
    "context": dict(mesh="1x2", stages=1, shard="context"),
    "expert": dict(mesh="1x2", stages=1, shard="expert"),
    "mixed": dict(mesh="2x8", stages=2, microbatches=2, shard="data=2,context=2,tensor=2"),
}
DECODERS = [
    f"causal/{name}"
    for name in "llama qwen2 qwen3 mistral gemma2 gemma3_text phi3 olmo2 smollm3 gpt2 "
    "gpt_neox opt bloom falcon starcoder2 cohere glm4 lfm2".split()
]
OTHERS = (
    "masked/bert masked/roberta masked/modernbert masked/deberta-v2 masked/mpnet classify/distilbert "
    "classify/llama tag/xlm-roberta answer/bert translate/t5 translate/bart translate/marian speech/whisper "
    "image/vit image/dinov2 image/swin image/convnext image/segformer"
).split()
NORMED = ["image/resnet", "image/regnet"]
EXPERTS = [
    f"causal/{name}" for name in "mixtral qwen3_moe qwen2_moe deepseek_v3 gpt_oss olmoe".split()
]
SUITES: dict[
    str, list[tuple[list[str], list[str] | None]]
] = {  # None: the layouts that the habit names.
    "models": [(DECODERS + OTHERS, ["one", "pipeline", "data", "tensor"])],
    "habits": [([habit.__name__ for habit in habits.HABITS], None)],
    "coupled": [
        ([habit.__name__ for habit in habits.COUPLED], None),
        (NORMED, ["one", "data", "auto"]),
    ],
    "muon": [(["muon"], None)],
    "context": [
        (DECODERS[:6] + ["causal/lfm2", "masked/modernbert"], ["context", "mixed"]),
        (["packed_documents"], None),
    ],
    "experts": [
        (EXPERTS, ["one", "expert", "pipeline", "auto"]),
        (["balance_loss", "one_expert_takes_all"], None),
    ],
}


class Mismatch(Exception):
    pass


def make(name: str) -> Case:
    torch.manual_seed(0)
    return Case(*models.make(name)) if "/" in name else getattr(habits, name)()


def loss_of(case: Case, batch: models.Batch) -> torch.Tensor:
    return case.loss(case.model, batch) if case.loss else case.model(**batch).loss


def pytorch_steps(case: Case) -> Iterator[tuple[float, float]]:
    made = case.optimizer(case.model)
    optimizers = made if isinstance(made, list) else [made]
    scheduler = case.scheduler and case.scheduler(made)
    optimized = [
        p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
    ]
    for batch in case.batches:
        case.model.zero_grad()
        loss = loss_of(case, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(optimized, case.clip_norm or float("inf"))
        for stepped in [*optimizers, *([scheduler] if scheduler else [])]:
            stepped.step()
        yield loss.item(), norm.item()


def pipeshard_steps(case: Case, layout: dict[str, Any]) -> Iterator[tuple[float, float]]:
    optimizer = case.optimizer(case.model)
    scheduler = case.scheduler and case.scheduler(optimizer)
    plan = pipeshard.compile(
        case.model, optimizer, case.batches[0], loss=case.loss, clip_norm=case.clip_norm, **layout
    )
    summary = plan.summary()
    hosts, devices = map(int, layout["mesh"].split("x"))
    if "stages" in layout and (len(summary["stages"]), summary["devices"]) != (
        layout["stages"],
        hosts * devices,
    ):
        raise Mismatch(
            f"the plan has {len(summary['stages'])} stages on {summary['devices']} devices"
        )
    if summary["microbatches"] != layout.get("microbatches", summary["microbatches"]):
        raise Mismatch(f"the plan has {summary['microbatches']} microbatches")
    for kind in ("context", "expert"):
        if kind in layout.get("shard", "") and not all(
            stage["axes"].get(kind) == 2 for stage in summary["stages"]
        ):
            raise Mismatch(f"a stage has no {kind} axis of 2 devices")
    with plan.launch() as job:
        for batch in case.batches:
            result = job.step(batch)
            if scheduler:
                scheduler.step()
            yield result.loss, result.grad_norm


def compare(name: str, layout: str, device: str | None) -> None:
    want, got = make(name), make(name)
    before = {key: value.clone() for key, value in want.model.state_dict().items()}
    steps = zip(
        list(pipeshard_steps(got, LAYOUTS[layout] | {"device": device})),
        pytorch_steps(want),
        strict=True,
    )
    for step, (ours, theirs) in enumerate(steps, 1):
        for what, a, b in zip(("loss", "grad_norm"), ours, theirs):
            if not abs(a - b) <= SCALAR_TOLERANCE * want.tolerance * abs(b):
                raise Mismatch(f"{what} at step {step} is {a:.7g}, want {b:.7g}")
    state = got.model.state_dict()
    for key, after in want.model.state_dict().items():
        error, change = (state[key].double() - after).norm(), (after.double() - before[key]).norm()
        if not error <= want.tolerance * change + ROUNDING * (1 + after.double().norm()):
            raise Mismatch(f"{key} is off by {error:.3g}, and should have changed by {change:.3g}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("names", nargs="*", help="in place of the suite's own")
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS)
    parser.add_argument("--device")
    args = parser.parse_args()
    groups = SUITES[args.suite]
    layouts_of = {name: layouts for names, layouts in groups for name in names}
    runs = [
        (name, layout)
        for name in args.names or layouts_of
        for layout in args.layout or layouts_of.get(name, groups[0][1]) or make(name).layouts
    ]
    failed = 0
    for name, layout in runs:
        try:
            compare(name, layout, args.device)
        except Exception as error:  # A refusal is a failure too.
            failed += 1
            print(
                f"FAIL {name} [{layout}]: {type(error).__name__}: {' '.join(str(error).split())[:300]}",
                flush=True,
            )
    print(f"{len(runs) - failed} passed, {failed} failed")
    return 1 if failed or not runs else 0


if __name__ == "__main__":
    sys.exit(main())

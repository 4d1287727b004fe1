"""Runs an example as it stands, then in plain float32 PyTorch, and compares the losses."""

import argparse
import contextlib
import os
import runpy
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import pipeshard
import pipeshard.hf


@dataclass
class EagerJob:
    """Stands for a plan and its job."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[Any, Any], Any]
    clip_norm: float | None
    losses: list[float]

    def launch(self) -> "contextlib.nullcontext[EagerJob]":
        return contextlib.nullcontext(self)

    def batches(self, loader: Iterable[Any]) -> Iterable[Any]:
        return loader

    def step(self, batch: Any) -> pipeshard.StepResult:
        result = self.loss(self.model, batch)
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm or torch.inf)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())
        numbers = {name: value.item() for name, value in metrics.items()}
        return pipeshard.StepResult(len(self.losses), loss.item(), norm.item(), numbers)


def run(script: Path, losses: list[float]) -> list[float]:
    """A Trainer's losses are those that it has logged, of its evaluations too."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        trainer = runpy.run_path(str(script)).get("trainer")
    if trainer is None:
        return losses
    return [
        log[key] for log in trainer.state.log_history for key in log.keys() & {"loss", "eval_loss"}
    ]


def kill_a_worker() -> None:
    lists = Path("/proc/self/task").glob("*/children")
    children = [pid for each in lists for pid in each.read_text().split()]
    workers = [pid for pid in children if Path(f"/proc/{pid}/exe").resolve().name == "pipeshard"]
    os.kill(int(workers[-1]), signal.SIGKILL)


def in_pipeshard(script: Path, killed_before: int | None) -> list[float]:
    losses: list[float] = []
    own_step = pipeshard.Job.step

    def step(job: pipeshard.Job, *batches: Any) -> pipeshard.StepResult:
        if len(losses) + 1 == killed_before:
            kill_a_worker()
        result = own_step(job, *batches)
        losses.append(result.loss)
        return result

    with mock.patch("pipeshard.Job.step", step):
        return run(script, losses)


def in_pytorch(script: Path) -> list[float]:
    losses: list[float] = []

    def compile_nothing(model: Any, optimizer: Any, _: object, **options: Any) -> EagerJob:
        loss = options.get("loss", lambda model, batch: model(**batch).loss)
        return EagerJob(model.float(), optimizer, loss, options.get("clip_norm"), losses)

    def trainer(parallel: object, **options: Any) -> transformers.Trainer:
        return transformers.Trainer(**options)

    with (
        mock.patch("pipeshard.compile", compile_nothing),
        mock.patch("pipeshard.hf.Trainer", trainer),
    ):
        return run(script, losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", type=Path)
    parser.add_argument("--kill", type=int, metavar="STEP", help="kill a worker before this step")
    parser.add_argument("--tolerance", type=float, default=1e-3)
    args = parser.parse_args()
    script = args.script.resolve()
    pairs = list(zip(in_pipeshard(script, args.kill), in_pytorch(script), strict=True))
    print(" Pipeshard    PyTorch  difference")
    for ours, theirs in pairs:
        print(f"{ours:10.6f} {theirs:10.6f} {abs(ours - theirs):11.1e}")
    if not pairs or not all(abs(ours - theirs) <= args.tolerance for ours, theirs in pairs):
        sys.exit(f"the losses differ by more than {args.tolerance}")


if __name__ == "__main__":
    main()

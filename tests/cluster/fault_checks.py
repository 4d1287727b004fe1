"""What must hold after a fault. Each check raises Violation."""

import json
import math
import subprocess
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from network import Node

TOLERANCE = 1e-4  # Of a loss. Layouts differ in the order of their sums.


class Violation(AssertionError):
    pass


def wait_for(
    condition: Callable[[], object], seconds: float, what: str, period: float = 0.02
) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise Violation(f"hang: no {what} after {seconds:g} s")
        time.sleep(period)


def whole_lines(path: Path) -> list[str]:
    return path.read_text(errors="replace").split("\n")[:-1] if path.exists() else []


def check_losses(metrics: Path, expected: Sequence[float]) -> float:
    """Returns the largest relative difference."""
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    steps = [line["step"] for line in lines]
    if steps != list(range(1, len(expected) + 1)):
        raise Violation(f"wrong result: the metrics have the steps {steps}")
    pairs = [(line["loss"], wanted) for line, wanted in zip(lines, expected, strict=True)]
    for step, (loss, wanted) in enumerate(pairs, 1):
        if loss is None or not math.isclose(loss, wanted, rel_tol=TOLERANCE):
            raise Violation(f"wrong result: step {step} has the loss {loss}, not {wanted}")
    return float(max(abs(loss / wanted - 1) for loss, wanted in pairs))


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in folder.glob("step-" + "[0-9]" * 8))


def check_checkpoints(program: Path, folder: Path, newest: int) -> None:
    """One is of step `newest` or later, all match their checksums, and none was found damaged."""
    if max(saved_steps(folder), default=0) < newest:
        raise Violation(f"lost checkpoint: {folder} has none of step {newest} or later")
    for path in folder.glob("*.damaged*"):
        raise Violation(f"lost checkpoint: {path}")
    for step in saved_steps(folder):
        output = folder.with_suffix(".safetensors")
        words = [str(program), "weights", f"{folder}/step-{step:08}", "-o", str(output)]
        done = subprocess.run(words, capture_output=True, text=True)
        if done.returncode != 0:
            raise Violation(f"lost checkpoint: {done.stderr}")


def check_not_repeated(metrics: Path, saved_lines: Sequence[str]) -> None:
    """A line holds its step's time, so that of a step which ran again is another."""
    if whole_lines(metrics)[: len(saved_lines)] != list(saved_lines):
        raise Violation(f"lost checkpoint: the job went back before step {len(saved_lines)}")


def check_processes(nodes: Sequence[Node], daemons: Collection[int], seconds: float) -> None:
    def differences() -> set[int]:
        return {pid for node in nodes for pid in node.processes()} ^ set(daemons)

    try:
        wait_for(lambda: not differences(), seconds, "end")
    except Violation:
        kinds = ["ended daemon" if pid in daemons else "stray process" for pid in differences()]
        raise Violation(", ".join(kinds)) from None


def check_serves(next_job: Callable[[], subprocess.CompletedProcess[str]], seconds: float) -> None:
    """The daemons are free if they take another job."""
    deadline = time.monotonic() + seconds
    while (done := next_job()).returncode != 0:
        if time.monotonic() > deadline:
            raise Violation(f"daemons not free: {done.stderr}")
        time.sleep(1)

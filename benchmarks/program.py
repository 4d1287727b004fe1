"""Runs the pipeshard program for the benchmarks."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

CORES = 2


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    default = Path(__file__).resolve().parent.parent / "build/bin/pipeshard"
    parser.add_argument("--program", type=Path, default=default)
    return parser


def keep_to_two_cores() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])


def run_parts(description: str | None, *functions: Callable[[], None]) -> None:
    """Runs a benchmark's parts on two cores: all, or those that --only names."""
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    keep_to_two_cores()
    for name in parser.parse_args().only:
        parts[name]()


def call(program: Path, *words: str | Path) -> str:
    """Returns the standard output. A failure ends the benchmark."""
    done = subprocess.run([program, *words], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, words))}\n{done.stderr}")
    return done.stdout


def children_of(pid: int) -> list[int]:
    children = []
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):  # It has ended.
            if f"\nPPid:\t{pid}\n" in path.read_text():
                children.append(int(path.parent.name))
    return sorted(children)


def explain(program: Path, plan: Path) -> dict[str, Any]:
    facts: dict[str, Any] = json.loads(call(program, "explain", plan, "--json"))
    return facts


def describe(facts: dict[str, Any]) -> str:
    """A plan's layout in one line."""
    axes = {stage["mesh"]: stage["axes"] for stage in facts["stages"]}
    shapes = [
        " x ".join(f"{kind} {size}" for kind, size in own.items()) or "one device"
        for own in axes.values()
    ]
    meshes = " + ".join(f"{shapes.count(shape)} of {shape}" for shape in dict.fromkeys(shapes))
    stages = facts["stages"]
    state = "/".join(sorted({stage["state_sharding"] for stage in stages}))
    recomputed = sum(stage["recomputed_layers"] for stage in stages)
    layers = stages[-1]["first_layer"] + stages[-1]["layers"]
    return (
        f"{meshes}, {facts['schedule']}, {facts['microbatches']} microbatches,"
        f" state sharding {state}, {recomputed} of {layers} layers recomputed"
    )

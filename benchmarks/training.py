#!/usr/bin/env python3
"""Times training steps of Pipeshard and of its peers, in turn, on the same two cores.

Each of a workload's peers runs once, to find the fastest. Then come the rounds. Run this with a
Python that has benchmarks/requirements.txt, on a machine with nothing else to do.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import Measurement, measure_ours, measure_peer, peer_result
from program import call, keep_to_two_cores, parser_for

TORCH_MODES = ["eager", "compile", "ddp", "ddp-compile", "fsdp", "1f1b"]
GPT_MODES = [*TORCH_MODES, "1f1b-compile", "jax-1", "jax-2"]
TWO_STAGES = "--mesh 2x1 --stages 2"
TRAINING = "--loss cross-entropy --optimizer adamw --lr 1e-3 --weight-decay 0.01"
SURVEY_STEPS = 3

Figures = dict[str, float]


@dataclass
class Contest:
    """A workload, exported to a folder."""

    program: Path
    name: str
    folder: Path
    sizes: dict[str, Any]

    def words(self, layout: str) -> list[str | Path]:
        flags = f"{layout} {TRAINING} --batch {self.sizes['batch']}".split()
        data = self.folder / f"{self.name}.safetensors"
        return ["train", self.folder / f"{self.name}.onnx", "--data", data, *flags]

    def ours(self, layout: str, steps: int) -> Measurement:
        result = measure_ours([self.program, *self.words(layout)], steps)
        print(f"  Pipeshard {layout or 'automatic'}: {result}", flush=True)
        return result

    def peer(self, mode: str, steps: int) -> Measurement:
        result = measure_peer(mode, self.name, steps)
        print(f"  {mode}: {result}", flush=True)
        return result

    def survey(self, modes: list[str]) -> tuple[str, float]:
        """The fastest mode, and the least memory of any."""
        results = {mode: self.peer(mode, SURVEY_STEPS) for mode in modes}
        fastest = min(modes, key=lambda mode: results[mode].step_seconds)
        return fastest, min(result.peak_mib for result in results.values())


def speedup(name: str, ours: float, theirs: float) -> Figures:
    return {f"{name}: ours, s": ours, f"{name}: theirs, s": theirs, f"{name}: ratio": theirs / ours}


def gpt_round(contest: Contest) -> Callable[[], Figures]:
    fastest, least_mib = contest.survey(GPT_MODES)

    def run() -> Figures:
        automatic, best = contest.ours("", 9), contest.peer(fastest, 9)
        onednn = peer_result("onednn_peer.py")["flops_per_second"]
        piped, peer_piped = contest.ours(TWO_STAGES, 9), contest.peer("1f1b", 9)
        rate = contest.sizes["flops"] / automatic.step_seconds
        return {
            **speedup(f"against {fastest}", automatic.step_seconds, best.step_seconds),
            **speedup("two stages against 1f1b", piped.step_seconds, peer_piped.step_seconds),
            "useful GFLOP/s": rate / 1e9,
            "oneDNN's GFLOP/s": onednn / 1e9,
            "share of oneDNN's rate": rate / onednn,
            "peak MiB": automatic.peak_mib,
            "share of the leanest peer's memory": automatic.peak_mib / least_mib,
            "peak MiB of two stages": piped.peak_mib,
        }

    return run


def tiny_round(contest: Contest) -> Callable[[], Figures]:
    layout = f"{TWO_STAGES} --schedule 1f1b --microbatches {contest.sizes['microbatches']}"

    def run() -> Figures:
        ours, theirs = contest.ours(layout, 9), contest.peer("1f1b", 9)
        start = time.time()
        call(contest.program, *contest.words(layout), "--steps", "1")  # Its exit counts too.
        middle = time.time()
        end = peer_result("torch_peer.py", "1f1b", contest.name, "1")["first_step_ended"]
        return {
            **speedup("against 1f1b", ours.step_seconds, theirs.step_seconds),
            **speedup("to the end of the first step", middle - start, end - middle),
        }

    return run


def large_round(contest: Contest) -> Callable[[], Figures]:
    fastest, _ = contest.survey(TORCH_MODES)

    def run() -> Figures:
        ours, theirs = contest.ours("", 5), contest.peer(fastest, 5)
        return speedup(f"against {fastest}", ours.step_seconds, theirs.step_seconds)

    return run


ROUNDS = {"gpt": gpt_round, "tiny": tiny_round, "llama": large_round, "resnet": large_round}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    keep_to_two_cores()
    for name in args.workloads:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            sizes = peer_result("torch_peer.py", "export", name, folder)
            run_round = ROUNDS[name](Contest(args.program, name, Path(folder), sizes))
            rounds = [run_round() for _ in range(args.rounds)]
        for key in rounds[0]:
            values = [figures[key] for figures in rounds]
            median = statistics.median(values)
            print(f"{name}, {key}: {median:.4g} ({min(values):.4g} to {max(values):.4g})")


if __name__ == "__main__":
    main()

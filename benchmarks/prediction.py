#!/usr/bin/env python3
"""Compares predicted step times and memory with real runs on two devices.

Run it with a Python that has benchmarks/requirements.txt, on a machine with nothing else to do.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy
from measure import note_peaks
from onnx import TensorProto, helper, numpy_helper, save_model
from program import call, describe, explain, keep_to_two_cores, parser_for
from safetensors.numpy import save_file

WARMUP, STEPS = 2, 5
MLP_LAYERS, MLP_WIDTH, MLP_BATCH = 8, 1024, 256


@dataclass(frozen=True)
class Model:
    words: str
    mesh: str
    data: str = "text.txt"


MODELS = {
    "deep": Model("gpt:layers=8,hidden=256,heads=4,seq=128 --batch 8", "2x1"),
    "wide": Model("gpt:layers=4,hidden=768,heads=12,seq=16,vocab=2048 --batch 4", "1x2"),
    "long": Model("gpt:layers=4,hidden=128,heads=4,seq=512,vocab=8192 --batch 4", "1x2"),
    "mlp": Model(f"mlp.onnx --loss mse --batch {MLP_BATCH}", "2x1", "mlp.safetensors"),
}
# Its devices hold almost nothing, so its workers' memory is what a worker takes for itself.
EMPTY = "gpt:layers=2,hidden=8,heads=2,seq=8 --batch 2 --shard data"
LAYOUTS = {
    "auto": "",
    "data": "--stages 1 --shard data --microbatches 1",
    "zero1": "--stages 1 --shard zero1 --microbatches 1",
    "zero3": "--stages 1 --shard zero3 --microbatches 2",
    "tensor": "--stages 1 --shard tensor --microbatches 1",
    "gpipe": "--stages 2 --schedule gpipe --microbatches 2 --recompute all",
    "1f1b": "--stages 2 --schedule 1f1b --microbatches 4",
    "interleaved": "--stages 4 --schedule interleaved --microbatches 4",
    "zb-h1": "--stages 2 --schedule zb-h1 --microbatches 4",
    "zb-v": "--stages 4 --schedule zb-v --microbatches 4",
}


@dataclass(frozen=True)
class Run:
    layout: str
    predicted_seconds: float
    seconds: float
    predicted_mib: float
    resident_mib: float  # The sum of the workers' peaks.


def write_inputs(folder: Path) -> None:
    random = numpy.random.default_rng(0)
    (folder / "text.txt").write_text("".join(map(chr, random.integers(32, 127, 1 << 16))))

    def draw(rows: int) -> numpy.ndarray:
        return random.normal(0, MLP_WIDTH**-0.5, (rows, MLP_WIDTH)).astype(numpy.float32)

    nodes, weights = [], []
    for i in range(MLP_LAYERS):
        weights.append(numpy_helper.from_array(draw(MLP_WIDTH), f"w{i}"))
        nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"y{i}"]))
        nodes.append(helper.make_node("Tanh", [f"y{i}"], [f"x{i + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["batch", MLP_WIDTH])
        for i in (0, MLP_LAYERS)
    )
    graph = helper.make_graph(nodes, "mlp", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    save_model(model, folder / "mlp.onnx")
    save_file({"x0": draw(MLP_BATCH), "labels": draw(MLP_BATCH)}, folder / "mlp.safetensors")


def measure(program: Path, words: str, data: str, folder: Path) -> Run:
    plan, metrics = folder / "plan", folder / "metrics.jsonl"
    flags = [str(folder / word) if word.endswith(".onnx") else word for word in words.split()]
    call(program, "compile", *flags, "--cluster", folder / "cluster", "-o", plan)
    facts = explain(program, plan)
    steps = WARMUP + max(STEPS, round(0.3 / facts["predicted_step_seconds"]))
    command = [program, "run", plan, "--data", folder / data, "--metrics", metrics]
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*map(str, command), f"--steps={steps}"], stdout=log, stderr=log)
        while process.poll() is None:
            note_peaks(process.pid, peaks)
            time.sleep(0.1)
        if process.returncode != 0:
            log.seek(0)
            sys.exit(log.read())
    del peaks[process.pid]
    seconds = [json.loads(line)["step_seconds"] for line in metrics.read_text().splitlines()]
    return Run(
        describe(facts),
        facts["predicted_step_seconds"],
        statistics.median(seconds[WARMUP:]),
        sum(mesh["peak_bytes"] * len(mesh["devices"]) for mesh in facts["meshes"]) / 2**20,
        sum(peaks.values()) / 1024,
    )


def report(name: str, runs: dict[str, list[Run]]) -> list[tuple[float, float]]:
    """Prints the medians over the rounds, and returns each layout's errors of time and memory."""
    median = statistics.median
    empty_mib = median(run.resident_mib - run.predicted_mib for run in runs.pop("empty"))
    print(f"{name}: predicted against measured; the workers take {empty_mib:.0f} MiB themselves")
    errors, seconds = [], {}
    for layout, rounds in runs.items():
        seconds[layout] = median(run.seconds for run in rounds)
        time_error = median(run.predicted_seconds / run.seconds for run in rounds) - 1
        memory_error = median(r.predicted_mib / (r.resident_mib - empty_mib) for r in rounds) - 1
        errors.append((abs(time_error), abs(memory_error)))
        print(
            f"  {layout:12} {median(run.predicted_seconds for run in rounds) * 1e3:6.1f}"
            f" {seconds[layout] * 1e3:6.1f} ms {time_error:+7.1%}"
            f" {median(run.predicted_mib for run in rounds):6.0f}"
            f" {median(run.resident_mib for run in rounds) - empty_mib:6.0f} MiB"
            f" {memory_error:+6.1%}"
        )
    best = min(seconds, key=seconds.__getitem__)
    print(f"  auto takes {seconds['auto'] / seconds[best]:.3f} of the time of the best, {best}")
    print(f"  auto is {'; or '.join(sorted({run.layout for run in runs['auto']}))}", flush=True)
    return errors


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    keep_to_two_cores()
    errors = []
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        write_inputs(folder)
        for name in args.models:
            model = MODELS[name]
            runs = defaultdict(list)
            for _ in range(args.rounds):
                call(args.program, "profile", "--mesh", model.mesh, "-o", folder / "cluster")
                runs["empty"].append(measure(args.program, EMPTY, "text.txt", folder))
                for layout, flags in LAYOUTS.items():
                    words = f"{model.words} {flags}"
                    runs[layout].append(measure(args.program, words, model.data, folder))
            errors += report(name, runs)
    for what, sizes in zip(("step time", "memory"), zip(*errors, strict=True), strict=True):
        print(
            f"error of {what} in {len(sizes)} cases:"
            f" median {statistics.median(sizes):.1%}, largest {max(sizes):.1%}"
        )


if __name__ == "__main__":
    main()

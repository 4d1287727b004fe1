#!/usr/bin/env python3
"""Checks Pipeshard on this machine's GPUs, and times it. It is `check` in the GPU bundle."""

import argparse
import contextlib
import ctypes
import importlib.util
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROGRAM = HERE / "bin/pipeshard"


@dataclass
class Part:
    name: str
    seconds: int
    command: list[str | Path]
    shown_lines: int = 1  # Of the end of its output.
    needs: tuple[str, ...] = ()  # Python packages.


def list_parts() -> list[Part]:
    """The most telling come first. Two hosts of one device also fit on a single GPU."""
    cases: list[str | Path] = [sys.executable, HERE / "cases/check.py", PROGRAM, "--device", "cuda"]
    cases += ["--verbose"]
    pipeline = ["--layout", "--mesh 2x1 --stages 2 --microbatches 4"]
    sharded = ["--layout", "--mesh 2x1 --stages 1 --shard tensor"]
    step: list[str | Path] = [sys.executable, HERE / "benchmarks/gpu_step.py", "--program", PROGRAM]
    zoo: list[str | Path] = [sys.executable, HERE / "zoo/check.py", "--device", "cuda"]
    habits, models = [*zoo, "habits", "--layout", "one"], [*zoo, "models", "--layout", "pipeline"]
    packed: list[str | Path] = [HERE / "bin/kernel_test", "--gtest_filter=*TakesPackedRows/Cuda"]
    return [
        Part("libraries", 20, [sys.executable, HERE / "scripts/gpu_libraries.py"], shown_lines=5),
        Part("training", 40, [*cases, "--case", "gpt2", "--layout", "--mesh 1x1"]),
        Part("kernels", 240, [HERE / "bin/kernel_test", "--gtest_filter=*/Cuda"]),
        Part("unpacked", 30, ["env", "PIPESHARD_CUDA_WITHOUT=cudnn-packing", *packed]),
        Part("collectives", 120, [HERE / "bin/devices_test", "--gtest_filter=*/Cuda"]),
        Part("cases", 300, [*cases, "--suite", "models", *pipeline]),
        Part("sharded", 90, [*cases, "--case", "tangle", "gpt2", "llama_padded", *sharded]),
        Part("paths", 180, [sys.executable, HERE / "cases/check_gpu_paths.py", PROGRAM]),
        Part(
            "distributed",
            90,
            [sys.executable, HERE / "distributed/check_gpus.py"],
            needs=("torch",),
        ),
        Part("habits", 300, habits, needs=("torch", "transformers", "peft")),
        Part("models", 600, models, needs=("torch", "transformers")),
        Part("step", 600, step, shown_lines=53, needs=("torch", "transformers", "onnxscript")),
    ]


def why_no_gpu() -> str | None:
    """Asks the driver, so that a back end that cannot start is a failure and not a skip."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver"
    count = ctypes.c_int(0)
    error = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return f"the driver finds no GPU (error {error})" if error or count.value == 0 else None


def wheel_folders() -> list[Path]:
    """Where PyTorch's wheels keep NVIDIA's libraries."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or []
    return [Path(root, name, "lib") for root in roots for name in ("cu13", "nccl", "cudnn")]


def environment() -> dict[str, str]:
    paths = [HERE / "lib", os.environ.get("LD_LIBRARY_PATH"), *wheel_folders()]
    return {
        # The suites fail rather than skip when the module is named.
        "PIPESHARD_CUDA_MODULE": str(HERE / "lib/libpipeshard_cuda.so"),
        **os.environ,
        "LD_LIBRARY_PATH": ":".join(str(path) for path in paths if path),
        # The bundle's UCX must not load the plug-ins of this machine's.
        "UCX_MODULE_DIR": str(HERE / "lib"),
        "PYTHONPATH": ":".join([str(HERE / "python"), *filter(None, [os.getenv("PYTHONPATH")])]),
        "PIPESHARD_WORKER": str(PROGRAM),
        "PYTHONUNBUFFERED": "1",
    }


def end_of(log: Path, lines: int) -> str:
    return "\n".join(log.read_text(errors="replace").strip().splitlines()[-lines:])


def run(part: Part, log: Path) -> tuple[str, str]:
    """Returns the verdict, and what to show of the part's output."""
    if missing := [name for name in part.needs if importlib.util.find_spec(name) is None]:
        return "skipped", f"{sys.executable} has no {missing[0]}"
    with log.open("w") as output:
        process = subprocess.Popen(
            part.command,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment(),
            start_new_session=True,
        )
    try:
        status = process.wait(part.seconds)
    except subprocess.TimeoutExpired:
        return "FAILED", f"unfinished after {part.seconds} s, at: {end_of(log, 1)}; see {log}"
    except KeyboardInterrupt:
        sys.exit(f"cut short at: {end_of(log, 1)}; see {log}")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if status == 0 and "[  PASSED  ] 0 tests" in log.read_text(errors="replace"):
        return "FAILED", f"no test ran; see {log}"
    if status == 0:
        return "passed", "\n" * (part.shown_lines > 1) + end_of(log, part.shown_lines)
    return "FAILED", f"exit status {status}; see {log}"


def main() -> int:
    parts = {part.name: part for part in list_parts()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--logs", type=Path, default=Path("logs"), help="a folder for the output")
    args = parser.parse_args()
    module = os.environ.get("PIPESHARD_CUDA_MODULE")
    if module:
        print(f"The back end is {module}, and not the bundle's.")
    reason = None if module else why_no_gpu()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    args.logs.mkdir(parents=True, exist_ok=True)
    verdicts = []
    for name in args.only:
        start = time.monotonic()
        log = args.logs / f"{name}.log"
        print(f"{name:12} ", end="", flush=True)  # So a run that is killed shows where it was.
        verdict, detail = ("skipped", reason) if reason else run(parts[name], log)
        print(f"{verdict:8} {time.monotonic() - start:4.0f} s  {detail}", flush=True)
        verdicts.append(verdict)
    print(", ".join(f"{verdicts.count(v)} {v.lower()}" for v in ("passed", "FAILED", "skipped")))
    return int("FAILED" in verdicts)


if __name__ == "__main__":
    sys.exit(main())

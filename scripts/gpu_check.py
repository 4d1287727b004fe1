#!/usr/bin/env python3
"""Checks Pipeshard on this machine's GPUs, in under 8 minutes. It is `check` in the GPU bundle."""

import argparse
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROGRAM = HERE / "bin/pipeshard"
SKIPPED = 77  # The exit status of a part that cannot run.


@dataclass
class Part:
    name: str
    seconds: int
    command: list[str | Path]


def list_parts() -> list[Part]:
    """Their deadlines add up to 465 seconds. Two hosts of one device also fit on a single GPU."""
    on_gpus = ["--gtest_filter=*/Cuda", "--gtest_brief=1"]
    cases: list[str | Path] = [sys.executable, HERE / "cases/check.py", PROGRAM, "--device", "cuda"]
    pipeline = ["--layout", "--mesh 2x1 --stages 2 --microbatches 4"]
    sharded = ["--layout", "--mesh 2x1 --stages 1 --shard tensor"]
    step = [HERE / "benchmarks/gpu_step.py", "--program", PROGRAM]
    return [
        Part("kernels", 100, [HERE / "bin/kernel_test", *on_gpus]),
        Part("collectives", 70, [HERE / "bin/devices_test", *on_gpus]),
        Part("cases", 130, [*cases, "--suite", "models", *pipeline]),
        Part("sharded", 45, [*cases, "--case", "tangle", "gpt2", "llama_padded", *sharded]),
        Part("step", 70, [sys.executable, *map(str, step)]),
        Part("torch", 50, [sys.executable, HERE / "benchmarks/gpu_step.py", "--torch"]),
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


def environment_for(part: Part) -> dict[str, str]:
    if part.name == "torch":  # It needs the machine's own libraries.
        return dict(os.environ)
    paths = [str(HERE / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    # The suites fail rather than skip when the module is named.
    return {
        "PIPESHARD_CUDA_MODULE": str(HERE / "lib/libpipeshard_cuda.so"),
        **os.environ,
        "LD_LIBRARY_PATH": ":".join(filter(None, paths)),
    }


def run(part: Part, log: Path) -> tuple[str, str]:
    """Returns the verdict and the part's last line."""
    with log.open("w") as output:
        process = subprocess.Popen(
            part.command,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment_for(part),
            start_new_session=True,
        )
    try:
        status = process.wait(part.seconds)
    except subprocess.TimeoutExpired:
        return "FAILED", f"unfinished after {part.seconds} s; see {log}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    if status in (0, SKIPPED):
        return "passed" if status == 0 else "skipped", last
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
    args.logs.mkdir(parents=True, exist_ok=True)
    verdicts = []
    for name in args.only:
        start = time.monotonic()
        log = args.logs / f"{name}.log"
        verdict, detail = ("skipped", reason) if reason else run(parts[name], log)
        print(f"{name:12} {verdict:8} {time.monotonic() - start:4.0f} s  {detail}", flush=True)
        verdicts.append(verdict)
    print(", ".join(f"{verdicts.count(v)} {v.lower()}" for v in ("passed", "FAILED", "skipped")))
    return int("FAILED" in verdicts)


if __name__ == "__main__":
    sys.exit(main())

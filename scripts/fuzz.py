#!/usr/bin/env python3
"""Runs the coverage-guided fuzzers of tests/fuzz, and fails if one finds something.

With --seconds, each target keeps its corpus, its log and its findings in a folder of its own, and
the next run goes on from there. `PROGRAM --target=NAME FILE` repeats a finding.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build-asan"
# The most bytes of an input. Text formats are slow to explore with more.
TARGETS = {
    "onnx": 1 << 18,
    "plan": 1 << 18,
    "manifest": 1 << 14,
    "safetensors": 1 << 12,
    "npy": 1 << 10,
    "cluster": 1 << 12,
    "text": 1 << 10,
    "job": 1 << 18,
    "kernel": 1 << 14,
}
LIMITS = ["-timeout=60", "-rss_limit_mb=4096"]
# One large input takes as long as hundreds of small ones.
SEARCH = ["-entropic_scale_per_exec_time=1"]
# What depends on addresses or on the clock would make one run differ from the next.
REPEATABLE = ["-seed=1", "-use_cmp=0", "-reload=0"]


def summary(log: str) -> str:
    stats = dict(re.findall(r"^stat::(\w+): +(\d+)$", log, re.M))
    edges = re.findall(r"^#\d+\s+(?:INITED|DONE) +cov: (\d+)", log, re.M)
    text = f"{stats['number_of_executed_units']} runs, {stats['accepted']} accepted"
    if stats["run_on_a_device"] != "0":
        text += f", {stats['run_on_a_device']} run on a device"
    return f"{text}, {edges[-1]} edges ({edges[0]} at the start)"


def fuzz(program: Path, target: str, folder: Path, flags: list[str]) -> bool:
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    command = [str(program), f"--target={target}", f"--seeds={corpus}", str(corpus), *flags]
    command += [*LIMITS, f"-max_len={TARGETS[target]}", "-print_final_stats=1", "-print_funcs=0"]
    command.append(f"-artifact_prefix={folder}/")
    # Some targets flush each file that they write, which takes no time in memory.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=memory) as scratch, (folder / "log").open("wb") as output:
        variables = {"UBSAN_OPTIONS": "print_stacktrace=1", **os.environ, "TMPDIR": scratch}
        status = subprocess.call(command, env=variables, stdout=output, stderr=output)
    log = (folder / "log").read_text(errors="replace")
    if status != 0:
        report = [line for line in log.splitlines() if not re.match(r"#\d", line)]
        print(f"{target}: FAILED", *report, sep="\n", flush=True)
        return False
    print(f"{target}: {summary(log)}", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"by default all: {', '.join(TARGETS)}")
    parser.add_argument("--program", type=Path, default=BUILD / "bin/fuzzer")
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--seconds", type=int, help="for each target")
    budget.add_argument("--runs", type=int, help="for each target, from its seeds alone")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - TARGETS.keys():
        parser.error(f"there is no target {', '.join(sorted(unknown))}")
    kept = arguments.program.resolve().parent.parent / "fuzz"

    def run(target: str) -> bool:
        if arguments.runs is None:
            flags = [f"-max_total_time={arguments.seconds}", *SEARCH]
            return fuzz(arguments.program, target, kept / target, flags)
        folder = kept / f"{target}-test"
        for earlier in folder.glob("corpus/*"):
            earlier.unlink()
        return fuzz(arguments.program, target, folder, [f"-runs={arguments.runs}", *REPEATABLE])

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(run, arguments.targets or TARGETS))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

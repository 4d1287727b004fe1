#!/usr/bin/env python3
"""Runs the plans, checkpoints and cluster files of earlier releases, and compares the losses.

    check.py build/bin/pipeshard

Each folder here is named after the commit that wrote it. Exits 0 when every file still works.
"""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def problem(binary: Path, folder: Path, command: str, want: list[float]) -> str | None:
    # A copy, since resuming writes. Plans name models by relative paths.
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "released", folder.name)
        shutil.copytree(folder, copy)
        subprocess.run(["chmod", "-R", "u+w", copy], check=True)
        Path(scratch, "cases").symlink_to(HERE.parent / "cases")
        done = subprocess.run(
            [binary, *command.split(), "--metrics", "out.jsonl"],
            cwd=copy,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            return f"exit {done.returncode}: {done.stderr.strip()[-300:]}"
        got = [json.loads(line)["loss"] for line in (copy / "out.jsonl").read_text().splitlines()]
    same = len(got) == len(want) and all(
        math.isclose(a, b, rel_tol=2e-5) for a, b in zip(got, want, strict=True)
    )
    return None if same else f"losses {got}, want {want}"


def main() -> int:
    binary = Path(sys.argv[1]).resolve()
    runs = [
        (path.parent, *run)
        for path in HERE.glob("*/losses.json")
        for run in json.loads(path.read_text()).items()
    ]
    failed = 0
    for folder, command, want in runs:
        if said := problem(binary, folder, command, want):
            failed += 1
            print(f"FAIL {folder.name} [{command}]: {said}")
    print(f"{len(runs) - failed} passed, {failed} failed")
    return 1 if failed or not runs else 0


if __name__ == "__main__":
    sys.exit(main())

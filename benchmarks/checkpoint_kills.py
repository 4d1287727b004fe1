"""Kills a run while it writes checkpoints in the background, and resumes it, again and again.

It fails if a checkpoint that was whole is lost, or if a loss differs from an unbroken run's.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

from program import call, children_of, parser_for

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/cluster"))
from fault_checks import whole_lines

TEXT = Path(__file__).resolve().parent.parent / "LICENSE"
TRAIN = (
    "train gpt:layers=4,hidden=384,heads=4,seq=16,vocab=256 --data text.txt --batch 2 --mesh 2x1"
)
SAVING = "--checkpoint saved --checkpoint-every 2 --resume --metrics broken"
HANG_SECONDS = 120


def newest(pattern: str) -> int:
    return max((int(path.stem[5:]) for path in Path("saved").glob(pattern)), default=0)


def whole_step() -> int:
    return newest("step-????????")


def is_writing() -> bool:
    return newest("step-*.partial") > whole_step()


def losses(path: str) -> list[float]:
    return [json.loads(line)["loss"] for line in whole_lines(Path(path))]


def kill_during_write(job: subprocess.Popen[bytes], victim: str, draws: random.Random) -> None:
    """Once the run has a checkpoint of its own, and has gone on beside the next."""
    first, deadline = whole_step(), time.monotonic() + HANG_SECONDS
    while not (whole_step() > first and is_writing()):
        if job.poll() is not None or time.monotonic() > deadline:
            sys.exit(Path("log").read_text())
        time.sleep(0.002)
    workers = children_of(job.pid)
    time.sleep(draws.uniform(0, 0.2))
    targets = {"launcher": [job.pid], "worker": [draws.choice(workers)], "all": [*workers, job.pid]}
    for pid in targets[victim]:
        os.kill(pid, signal.SIGKILL)


def break_once(program: Path, victim: str, draws: random.Random) -> bool:
    """Returns whether that has cut a write short."""
    words = [str(program), *f"{TRAIN} {SAVING} --steps 100000".split()]
    with open("log", "w") as log, subprocess.Popen(words, stdout=log, stderr=log) as job:
        try:
            kill_during_write(job, victim, draws)
            step, was_writing = whole_step(), is_writing()
            job.wait(HANG_SECONDS)
        finally:
            job.kill()
    call(program, "weights", f"saved/step-{step:08}", "-o", "weights")
    return was_writing and whole_step() == step


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--kills", type=int, default=50, help="that cut a write short")
    arguments = parser.parse_args()
    program, draws, kills = arguments.program.resolve(), random.Random(0), Counter[str]()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("text.txt").write_bytes(TEXT.read_bytes())
        while kills.total() < arguments.kills:
            victim = draws.choice(["launcher", "worker", "all"])
            kills[victim] += break_once(program, victim, draws)
        steps = whole_step() + 4
        call(program, *f"{TRAIN} {SAVING} --steps {steps}".split())
        call(program, *f"{TRAIN} --steps {steps} --metrics unbroken".split())
        if damaged := list(Path("saved").glob("*.damaged*")):
            sys.exit(f"damaged: {damaged}")
        if len(losses("broken")) != steps or losses("broken") != losses("unbroken"):
            sys.exit("the losses differ from an unbroken run's")
    print(f"Writes cut short: {dict(kills)}. All {steps} losses are an unbroken run's.")


if __name__ == "__main__":
    main()

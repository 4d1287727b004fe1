"""How soon the model of `make demo` trains again after a worker is killed.

The time runs from the kill to the end of a step that the job had not taken before, so it includes
the steps since the last checkpoint. It fails if any run takes more than 15 s.
"""

import json
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from program import children_of, parser_for

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/cluster"))
from daemons import Daemon, write_cluster
from fault_checks import wait_for, whole_lines

TEXT = Path(__file__).resolve().parent.parent / "LICENSE"
DEMO = (
    "train gpt:layers=2,hidden=128,heads=4,seq=64,vocab=256 --data demo.txt --stages 2"
    " --microbatches 4 --batch 32 --optimizer adamw --lr 3e-3 --steps 300"
    " --checkpoint saved --checkpoint-every 10 --max-restarts 1 --metrics metrics.jsonl"
)
KILLED_AFTER_STEP = 15
LIMIT_SECONDS = 15
HANG_SECONDS = 120
LOCAL, RETURNS, GONE = "A local worker", "A daemon that comes back", "A daemon that stays away"


def seconds_to_train_again(program: Path, victim: str) -> float:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "demo.txt").write_bytes(TEXT.read_bytes())
        hardware = ["--mesh", "2x1"]
        if victim != LOCAL:
            command = [str(program), "worker", "--folder", str(folder)]
            logs = [folder / f"daemon-{host}.log" for host in range(2)]
            daemons = [stack.enter_context(Daemon(command, log, os.environ)) for log in logs]
            addresses = [daemon.address for daemon in daemons]
            hardware = ["--cluster", str(write_cluster(folder / "hosts", addresses))]
        log = folder / "launcher.log"
        words = [str(program), *DEMO.split(), *hardware]
        output = stack.enter_context(log.open("w"))
        job = stack.enter_context(subprocess.Popen(words, cwd=folder, stdout=output, stderr=output))
        stack.callback(job.kill)

        def last_step() -> int:
            if job.poll() is not None:
                sys.exit(log.read_text())
            lines = whole_lines(folder / "metrics.jsonl")
            return int(json.loads(lines[-1])["step"]) if lines else 0

        wait_for(lambda: last_step() >= KILLED_AFTER_STEP, HANG_SECONDS, "training")
        killed_at = time.monotonic()
        if victim == LOCAL:
            os.kill(children_of(job.pid)[1], signal.SIGKILL)
        else:
            daemons[1].kill()
        reached = last_step() + 1  # One more may have ended, and have no line yet.
        if victim == RETURNS:
            daemons[1].start()
        wait_for(lambda: "going on from" in log.read_text(), HANG_SECONDS, "restart")
        wait_for(lambda: last_step() > reached, HANG_SECONDS, "new step")
        return time.monotonic() - killed_at


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["PIPESHARD_TOKEN"] = secrets.token_hex(16)
    print("| Killed | Training again: median | Longest |\n|---|---|---|")
    longest = 0.0
    for victim in (LOCAL, RETURNS, GONE):
        program = arguments.program.resolve()
        times = [seconds_to_train_again(program, victim) for _ in range(arguments.runs)]
        print(f"| {victim} | {statistics.median(times):.1f} s | {max(times):.1f} s |", flush=True)
        longest = max(longest, *times)
    if longest > LIMIT_SECONDS:
        sys.exit(f"A run took more than {LIMIT_SECONDS} s")


if __name__ == "__main__":
    main()

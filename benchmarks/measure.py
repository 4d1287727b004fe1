"""Times the steps of one training run, ours or a peer's, and finds its peak memory."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PEERS = Path(__file__).resolve().parent / "peers"
WARMUP = 3  # Steps that are not timed, as in the peers.


@dataclass
class Measurement:
    step_seconds: float
    peak_mib: float  # The sum of each process's peak resident size.

    def __str__(self) -> str:
        return f"{self.step_seconds:.4g} s, {self.peak_mib:.0f} MiB"


def note_peaks(pid: int, peaks: dict[int, int]) -> None:
    """Records the peak resident KiB of a process and its descendants, while they live."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                peaks[pid] = int(line.split()[1])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                note_peaks(int(child), peaks)


def measure_ours(command: list[str | Path], steps: int) -> Measurement:
    """Runs a `train` command for that many timed steps."""
    peaks: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        metrics = Path(folder) / "metrics.jsonl"
        command = [*command, "--steps", str(WARMUP + steps), "--metrics", metrics]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        pause = 0.01
        while process.poll() is None:
            note_peaks(process.pid, peaks)
            time.sleep(pause := min(0.25, 1.2 * pause))
        if process.returncode != 0:
            log.seek(0)
            sys.exit(log.read())
        seconds = [json.loads(line)["step_seconds"] for line in metrics.read_text().splitlines()]
    return Measurement(statistics.median(seconds[WARMUP:]), sum(peaks.values()) / 1024)


def peer_result(script: str, *arguments: str) -> dict[str, Any]:
    command = [sys.executable, str(PEERS / script), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return result


def measure_peer(mode: str, workload: str, steps: int) -> Measurement:
    """The mode is one of torch_peer.py, or jax-DEVICES."""
    if mode.startswith("jax-"):
        result = peer_result("jax_peer.py", mode.removeprefix("jax-"), str(steps))
    else:
        result = peer_result("torch_peer.py", mode, workload, str(steps))
    return Measurement(result["step_seconds"], result["peak_mib"])

"""One run of the fault campaign: a job suffers one fault, and must end as an unbroken one does."""

import os
import random
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import fault_checks as checks
from fault_job import HANG_SECONDS, STEPS, Reference, WatchedJob

FAULTS = ["kill", "stop", "cut host", "cut pair", "kill launcher"]
MOMENTS = ["launch", "step", "save"]
LAYOUTS = [
    ((2, 1), "--stages 2 --microbatches 2 --schedule 1f1b"),
    ((3, 1), "--stages 3 --microbatches 4 --schedule zb-h1"),
    ((2, 1), "--stages 4 --microbatches 2 --schedule interleaved"),
    ((3, 1), "--stages 1 --shard zero3 --microbatches 1"),
    ((2, 2), "--stages 2 --shard tensor --microbatches 2"),
    ((4, 1), "--stages 2 --shard zero1 --microbatches 2"),
]
SETTLE_SECONDS = 30


@dataclass(frozen=True)
class Draw:
    fault: str
    moment: str
    mesh: tuple[int, int]
    layout: str
    host: int
    has_daemons: bool = True
    transport: str = "auto"
    resumes: bool = False  # Whether the job starts from a checkpoint.
    position: float = 0.5  # From 0 to 1: how far into the launch, or into the run.
    back_after: float | None = None  # Seconds until the fault is undone, if ever.


def draw(seed: int, index: int) -> Draw:
    """Any 15 runs in a row have each fault at each moment."""
    dice = random.Random(f"{seed}/{index}")
    fault = FAULTS[index % len(FAULTS)]
    mesh, layout = dice.choice(LAYOUTS)
    has_daemons = fault.startswith("cut") or dice.random() < 0.75
    back_after = dice.uniform(0, 12) if has_daemons and dice.random() < 0.5 else None
    return Draw(
        fault=fault,
        moment=MOMENTS[index % len(MOMENTS)],
        mesh=mesh,
        layout=layout,
        host=dice.randrange(mesh[0]),
        has_daemons=has_daemons,
        transport=dice.choice(["auto", "auto", "grpc"]),
        resumes=dice.random() < 0.5,
        position=dice.random(),
        back_after=dice.uniform(0, 1) if fault == "kill launcher" else back_after,
    )


@dataclass
class Outcome:
    landed: str = "nowhere"  # The moment that the job was in.
    notice_seconds: float | None = None  # From the fault to the launcher's first complaint.
    train_seconds: float | None = None  # From the fault to the first new step after that.
    recompiled: bool = False  # Whether it went on with fewer hosts.
    loss_difference: float = 0
    violation: str | None = None


class FaultRun:
    def __init__(self, job: WatchedJob, drawn: Draw, folder: Path, outcome: Outcome) -> None:
        self._job = job
        self._drawn = drawn
        self._linked = folder / "linked"
        self._outcome = outcome
        self._is_repaired = False
        self._earlier_lines: set[str] | None = None

    def play(self) -> None:
        job = self._job
        if self._drawn.resumes:
            job.take_over_begun_run()
        job.launch()
        self._hold_launcher_at_moment()
        self._strike()
        checks.wait_for(self._follow, HANG_SECONDS, "end of the job")
        self._repair()
        if job.launcher.returncode != 0:
            raise checks.Violation(f"no recovery: status {job.launcher.returncode}")

    def check(self, reference: Reference) -> None:
        job = self._job
        self._outcome.recompiled = "compiling again" in job.log.read_text()
        self._outcome.loss_difference = checks.check_losses(job.metrics, reference.losses)
        if job.daemons:
            checks.check_serves(job.run_next_job, SETTLE_SECONDS)
        nodes = [*job.network.hosts, job.network.launcher]
        daemons = [daemon.process.pid for daemon in job.daemons]
        checks.check_processes(nodes, daemons, SETTLE_SECONDS)
        # Last, so that a worker that woke up has had its chance to do harm.
        checks.check_not_repeated(job.metrics, self._saved_lines)
        checks.check_checkpoints(reference.program, self._linked, len(self._saved_lines))
        checks.check_checkpoints(reference.program, job.checkpoints, STEPS)

    def _hold_launcher_at_moment(self) -> None:
        """A save takes milliseconds, so the launcher is stopped while the fault is placed."""
        job, drawn = self._job, self._drawn
        self._spin_until(lambda: job.worker(drawn.host) is not None)
        victim = job.worker(drawn.host)
        assert victim
        self._victim = victim
        if drawn.moment == "launch":
            time.sleep(0.1 * drawn.position**2)
        else:
            self._spin_until(lambda: job.steps() > drawn.position * STEPS / 2)
        while True:
            self._spin_until(lambda: drawn.moment in ("launch", job.moment()) or self._is_late())
            job.launcher.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, job.launcher.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            if drawn.moment in ("launch", job.moment()) or self._is_late():
                return
            job.launcher.send_signal(signal.SIGCONT)

    def _is_late(self) -> bool:
        return self._job.steps() > 0.8 * STEPS

    def _spin_until(self, condition: Callable[[], bool]) -> None:
        checks.wait_for(
            lambda: condition() or self._job.has_ended(), HANG_SECONDS, "moment", period=0.001
        )
        if self._job.has_ended():
            raise checks.Violation("no fault: the job ended first")

    def _strike(self) -> None:
        job, host = self._job, self._drawn.host
        nodes = job.network.hosts
        self._outcome.landed = job.moment()
        self._earlier_complaints = len(job.complaints())
        self._struck_at = time.monotonic()
        match self._drawn.fault:
            case "kill":
                os.kill(self._victim, signal.SIGKILL)
            case "stop":
                os.kill(self._victim, signal.SIGSTOP)
            case "cut host":
                job.network.cut(nodes[host])
            case "cut pair":
                job.network.cut(nodes[host], nodes[(host + 1) % len(nodes)])
            case "kill launcher":
                job.launcher.kill()
                job.launcher.wait()
                self._earlier_lines = set(checks.whole_lines(job.metrics))
        saved = job.link_newest_checkpoint(self._linked)
        self._saved_lines = checks.whole_lines(job.metrics)[:saved]
        job.launcher.send_signal(signal.SIGCONT)

    def _follow(self) -> bool:
        """Notes what has happened, and undoes the fault when it is due. True at the job's end."""
        job, outcome, back_after = self._job, self._outcome, self._drawn.back_after
        seconds = time.monotonic() - self._struck_at
        if back_after is not None and seconds > back_after:
            self._repair()
        has_ended = job.has_ended() and (self._is_repaired or self._drawn.fault != "kill launcher")
        lines = set(checks.whole_lines(job.metrics))
        if self._earlier_lines is None:
            if len(job.complaints()) > self._earlier_complaints:
                outcome.notice_seconds = seconds
                self._earlier_lines = lines
        elif outcome.train_seconds is None and lines - self._earlier_lines:
            outcome.train_seconds = seconds
        return has_ended

    def _repair(self) -> None:
        if self._is_repaired:
            return
        self._is_repaired = True
        job = self._job
        match self._drawn.fault:
            case "kill" if job.daemons:
                job.daemons[self._drawn.host].kill()
                job.daemons[self._drawn.host].start()
            case "stop" if job.daemons:
                os.kill(self._victim, signal.SIGCONT)
            case "cut host" | "cut pair":
                job.network.heal()
            case "kill launcher":
                job.launch()


def run(reference: Reference, drawn: Draw, folder: Path) -> Outcome:
    """`folder` is made, and keeps the job's files and logs."""
    folder.mkdir()
    outcome = Outcome()
    layout = f"{drawn.layout} --transport {drawn.transport}"
    with ExitStack() as stack:
        job = WatchedJob(stack, reference, folder, drawn.mesh, layout, drawn.has_daemons)
        fault_run = FaultRun(job, drawn, folder, outcome)
        try:
            fault_run.play()
            fault_run.check(reference)
        except checks.Violation as violation:
            outcome.violation = str(violation)
        except subprocess.TimeoutExpired:
            outcome.violation = "hang: the next job did not end"
    return outcome

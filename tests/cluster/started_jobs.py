"""What the tests of ssh and of Slurm share: jobs that start their own workers elsewhere."""

import os
import secrets
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

from support import (
    TINY_GPT,
    ProgramTest,
    allow_interrupts,
    command_line,
    live_processes,
    read_metrics,
    wait_until,
)

PATIENCE = 90
FOREVER = ["--steps", 10**9]


def words_of(pid, part):
    """Of a process's "cmdline" or "environ"; none once it has ended."""
    try:
        return Path(f"/proc/{pid}/{part}").read_text(errors="replace").split("\0")[:-1]
    except OSError:
        return []


def variables_of(pid):
    return dict(word.partition("=")[::2] for word in words_of(pid, "environ"))


class StartedJobTest(ProgramTest):
    """The processes of a test's jobs are those with `self.mark` in their environment."""

    def setUp(self):
        super().setUp()
        name, value = "PIPESHARD_TEST_MARK", secrets.token_hex(8)
        self.mark = f"{name}={value}"
        self.enterContext(mock.patch.dict(os.environ, {name: value}))
        self.private = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.servers = self.enterContext(ExitStack())
        self.addCleanup(self.kill_processes)
        self.log = self.private / "launcher.log"
        # These jobs take any number of steps, and AdamW would let rounding grow without bound.
        self.optimizer = ["--optimizer", "sgd", "--momentum", 0.5]
        self.data = ["--data", self.book, "--lr", 0.01]
        self.model = [TINY_GPT, *self.optimizer, *self.data]
        self.saved = self.folder / "saved"

    def processes(self):
        return [pid for pid in live_processes() if self.mark in words_of(pid, "environ")]

    def kill_processes(self):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def workers(self):
        return [pid for pid in self.processes() if words_of(pid, "cmdline")[1:2] == ["worker"]]

    def launch(self, *words, enter=()):
        """Its errors go to `self.log`."""
        with self.log.open("w") as log:
            job = subprocess.Popen(
                [*enter, *command_line([*words, "--metrics", self.metrics])],
                cwd=self.folder,
                stdout=subprocess.DEVNULL,
                stderr=log,
                preexec_fn=allow_interrupts,
            )
        self.addCleanup(job.wait)
        self.addCleanup(job.kill)
        return job

    def train(self, *words, enter=()):
        """Returns a job that has taken a few steps, and never runs out of them."""
        job = self.launch("train", *self.model, *FOREVER, *words, enter=enter)
        self.wait_for(job, lambda: self.steps_taken() > 4)
        self.assertIn("the workers run on", self.log.read_text())
        return job

    def wait_for(self, job, condition):
        wait_until(lambda: job.poll() is not None or condition(), PATIENCE)
        self.assertIsNone(job.poll(), self.log.read_text())

    def wait_for_new_workers(self, job, old, count):
        """Until `count` others train."""
        self.wait_for(job, lambda: self.log.read_text().count("the workers run on") == 2)
        steps = self.steps_taken()
        self.wait_for(job, lambda: self.steps_taken() > steps + 4)
        self.assertEqual(len(set(self.workers()) - set(old)), count)

    def assert_nothing_is_left(self):
        def left():
            return [words_of(pid, "cmdline") for pid in self.processes()]

        with suppress(AssertionError):
            wait_until(lambda: not left(), PATIENCE)
        self.assertEqual(left(), [])

    def assert_ends(self, job, status, *parts):
        self.assertEqual(job.wait(PATIENCE), status, self.log.read_text())
        for part in parts:
            self.assertIn(part, self.log.read_text())
        self.assert_nothing_is_left()

    def assert_last_step_is_saved(self):
        self.assertIn(f"step {self.steps_taken()} is saved in", self.log.read_text())

    def assert_trained_as_one_device(self, limit=2000):
        """Each step is in the metrics once. Rounding adds up, so only early losses are compared."""
        steps = read_metrics(self.metrics)
        self.assertEqual([step["step"] for step in steps], list(range(1, len(steps) + 1)))
        count = min(len(steps), limit)
        expected = self.losses("train", *self.model, "--mesh", "1x1", "--steps", count)
        for step, loss in zip(steps, expected, strict=False):
            self.assertAlmostEqual(step["loss"], loss, delta=1e-4 * loss, msg=step["step"])

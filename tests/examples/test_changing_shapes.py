"""examples/changing_shapes.cc, whose path is in $EXAMPLE."""

import os
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path


def children_of(process):
    lists = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(word) for path in lists for word in path.read_text().split()]


def train(kill_at=None):
    """Returns the exit status, the last loss that was printed for each step, and the messages."""
    losses = {}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([os.environ["EXAMPLE"], folder], **pipes) as process,
    ):
        for line in process.stdout:
            step, loss = line.split(": loss ")
            if step == kill_at and step not in losses:
                os.kill(children_of(process)[0], signal.SIGKILL)
            losses[step] = float(loss)
        messages = process.stderr.read()
    return process.returncode, losses, messages


class ChangingShapesTest(unittest.TestCase):
    def test_it_learns_and_a_killed_worker_changes_nothing(self):
        status, want, messages = train()
        self.assertEqual((status, messages), (0, ""))
        self.assertLess(want["step 400"], 0.05)
        status, got, messages = train(kill_at="step 60")
        self.assertEqual(status, 0, messages)
        self.assertIn("going on from the checkpoint of step", messages)
        self.assertEqual(got, want)

"""A job that trains until its test ends it, so that a fault never comes too late."""

import os
import signal

from cluster_support import ClusterTest
from support import live_processes, read_metrics, wait_until

MODEL = "gpt:layers=3,hidden=16,heads=2,seq=8"
PATIENCE = 120


def children_of(process):
    return sorted(pid for pid, parent in live_processes().items() if parent == process.pid)


class EndlessJobTest(ClusterTest):
    def setUp(self):
        super().setUp()
        self.saved = self.folder.resolve() / "saved"
        self.saving = ["--checkpoint", self.saved, "--checkpoint-every", 5]
        self.optimizer = ["--optimizer", "sgd", "--momentum", 0.5]
        self.data = ["--data", self.book, "--shuffle", "--lr", 0.01]
        self.train = ["train", MODEL, *self.optimizer, *self.data]

    def begin(self, *words, node=None, **options):
        """Returns once the job is past its first checkpoint."""
        self.log = self.logs / "launcher.log"
        words = [*words, "--steps", 10**9, "--metrics", self.metrics]
        with self.log.open("w") as log:
            self.job = self.start(*words, stderr=log, enter=node.enter if node else (), **options)
        self.wait_for(lambda: self.steps_taken() > 7)

    def errors(self):
        return self.log.read_text()

    def wait_for(self, condition):
        try:
            wait_until(lambda: condition() or self.job.poll() is not None, PATIENCE)
        finally:
            self.assertTrue(condition(), self.errors())

    def wait_until_it_trains_again(self, times=1):
        self.wait_for(lambda: self.errors().count("note: going on from") == times)
        self.wait_for(lambda: "\nstep " in self.errors().rpartition("note: going on from")[2])

    def kill_worker(self, host):
        os.kill(children_of(self.job)[host], signal.SIGKILL)

    def assert_fails(self):
        self.assertEqual(self.job.wait(PATIENCE), 1, self.errors())
        return self.errors()

    def assert_as_if_unbroken(self):
        """Ends the job some steps later."""
        enough = self.steps_taken() + 10
        self.wait_for(lambda: self.steps_taken() > enough)
        self.job.terminate()
        self.assertEqual(self.job.wait(PATIENCE), -signal.SIGTERM, self.errors())
        self.assert_unbroken(read_metrics(self.metrics))

    def assert_unbroken(self, lines):
        self.assertEqual([line["step"] for line in lines], list(range(1, len(lines) + 1)))
        expected = self.losses(*self.train, "--mesh", "1x1", "--steps", len(lines))
        self.assert_same_losses([line["loss"] for line in lines], expected)

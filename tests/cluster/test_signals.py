"""A scheduler's signal to a job whose workers are on this machine."""

import os
import signal

from started_jobs import FOREVER, StartedJobTest
from support import TWO_WORKERS


class SignalTest(StartedJobTest):
    def assert_saves_on(self, number):
        flags = [*TWO_WORKERS, *FOREVER, "--checkpoint", self.saved]
        job = self.launch("train", *self.model, *flags)
        self.wait_for(job, self.steps_taken)
        workers = self.workers()
        self.assertEqual(len(workers), 2)
        for pid in (job.pid, *workers):
            os.kill(pid, number)
        self.assert_ends(job, -number)
        self.assert_last_step_is_saved()

    def test_sigterm_to_the_launcher_and_its_workers(self):
        self.assert_saves_on(signal.SIGTERM)

    def test_sigusr1_to_the_launcher_and_its_workers(self):
        self.assert_saves_on(signal.SIGUSR1)

"""Jobs with --max-restarts that lose a worker, a node or their allocation of a real Slurm."""

import os
import signal

from slurm_jobs import ALL_STATES, SlurmCase
from started_jobs import variables_of, words_of
from support import live_processes, wait_until


class RecoveryTest(SlurmCase):
    def setUp(self):
        super().setUp()
        restarts = ["--checkpoint", self.saved, "--checkpoint-every", 3, "--max-restarts", 1]
        self.job = self.train(*self.two_nodes, *restarts)
        self.old = self.workers()

    def assert_goes_on(self, workers):
        self.wait_for_new_workers(self.job, self.old, workers)
        self.assertEqual(self.slurm.jobs(states=ALL_STATES), ["1"])
        self.job.send_signal(signal.SIGUSR1)
        self.assert_ends(self.job, -signal.SIGUSR1)
        self.assert_last_step_is_saved()
        self.assertEqual(self.slurm.jobs(), [])
        self.assert_trained_as_one_device()

    def crash(self, node):
        """Its slurmd, the step's slurmstepd, the keeper and the worker."""
        parents = live_processes()
        worker = self.worker_on(node)
        keeper = int(variables_of(worker)["SLURM_TASK_PID"])
        self.assertEqual(parents[worker], keeper)
        self.assertIn("slurmstepd", words_of(parents[keeper], "cmdline")[0])
        self.slurm.nodes[node].kill()
        for pid in (parents[keeper], worker):
            os.kill(pid, signal.SIGKILL)

    def test_a_killed_worker_is_started_again(self):
        os.kill(self.worker_on("n1"), signal.SIGKILL)
        self.assert_goes_on(workers=2)

    def test_a_node_that_slurm_takes_down_is_forgotten(self):
        self.slurm.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
        self.assert_goes_on(workers=1)

    def test_a_node_that_crashes_is_forgotten_before_slurm_knows(self):
        self.crash("n1")
        self.assert_goes_on(workers=1)

    def test_a_signal_to_the_workers_alone_saves_and_ends_the_job(self):
        self.slurm.run("scancel", "--signal=USR1", "1")
        self.assert_ends(self.job, 1)
        self.assert_last_step_is_saved()
        self.assert_nodes_are_back()

    def test_a_cancelled_allocation_saves_and_ends_the_job(self):
        self.slurm.run("scancel", "1")
        self.assert_ends(self.job, 1)
        self.assert_last_step_is_saved()
        wait_until(lambda: self.slurm.jobs("%T", ALL_STATES) == ["CANCELLED"])

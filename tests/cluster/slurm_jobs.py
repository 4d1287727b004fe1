"""Tests that each have a two-node Slurm of their own."""

import os
from unittest import mock

from cluster_support import skip_or_fail
from servers import LIVE_STATES, Slurm
from started_jobs import PATIENCE, StartedJobTest, variables_of
from support import wait_until

ALL_STATES = "all"


class SlurmCase(StartedJobTest):
    def setUp(self):
        if reason := Slurm.why_not():
            skip_or_fail(reason)
        super().setUp()
        self.slurm = Slurm(self.servers, self.private)
        # These tests may themselves run in a job of another Slurm.
        prefixes = ("SLURM", "SALLOC", "SBATCH", "SRUN")
        own = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
        self.enterContext(mock.patch.dict(os.environ, own | self.slurm.variables, clear=True))
        self.two_nodes = ["--slurm", "--mesh", "2x1", "--shard", "data"]

    def worker_on(self, node):
        (pid,) = [pid for pid in self.workers() if variables_of(pid)["SLURMD_NODENAME"] == node]
        return pid

    def assert_nodes_are_back(self):
        wait_until(lambda: not self.slurm.jobs(states=f"{LIVE_STATES},COMPLETING"), PATIENCE)
        self.assert_nothing_is_left()

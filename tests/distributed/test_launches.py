"""Whole processes, as torchrun starts them, and on several hosts."""

import os
import subprocess
import sys
import unittest
from contextlib import ExitStack
from pathlib import Path

from cluster_support import require_namespaces
from network import Network

SCRIPT = Path(__file__).with_name("script.py")


class LaunchesTest(unittest.TestCase):
    def test_under_torchrun_unfinished_work_does_not_hold_the_exit(self):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        where = ["--standalone", "--local-addr=127.0.0.1"]
        done = subprocess.run(
            [*torchrun, *where, SCRIPT, "unfinished"], capture_output=True, text=True, timeout=300
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertNotIn("Traceback", done.stderr)
        first, second = done.stdout.split()
        self.assertEqual(first, second)

    def test_two_ranks_share_a_host_and_the_third_has_its_own(self):
        require_namespaces()
        with Network(2) as network, ExitStack() as stack:
            near, far = network.hosts
            meeting = {"MASTER_ADDR": near.ip, "MASTER_PORT": "29500", "WORLD_SIZE": "3"}
            ranks = [
                subprocess.Popen(
                    [*host.enter, sys.executable, SCRIPT],
                    env=os.environ | meeting | {"RANK": str(rank)},
                    stdout=subprocess.PIPE,
                    text=True,
                )
                for rank, host in enumerate([near, near, far])
            ]
            for rank in ranks:
                stack.callback(rank.kill)
            totals = {rank.communicate(timeout=300)[0] for rank in ranks}
            self.assertEqual(([rank.returncode for rank in ranks], len(totals)), ([0] * 3, 1))
            # The gradients cross once.
            self.assertAlmostEqual(far.sent_bytes() / (4 * 500 * 501), 1, delta=0.2)


if __name__ == "__main__":
    unittest.main()

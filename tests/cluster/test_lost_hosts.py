"""Jobs that lose a daemon."""

import os
import signal

from endless_job import MODEL, PATIENCE, EndlessJobTest
from support import read_metrics


class LostHostTest(EndlessJobTest):
    def start_hosts(self, count, nodes=None):
        self.daemons = [self.start_daemon(node=node) for node in nodes or [None] * count]
        return ["--cluster", self.cluster_file(self.daemons)]

    def test_a_daemon_that_comes_back_is_used_again(self):
        self.begin(*self.train, *self.start_hosts(2), "--stages", 2, "--max-restarts", 1)
        self.job.send_signal(signal.SIGSTOP)  # However long the daemon takes to start.
        self.daemons[1].kill()
        self.daemons[1].start()
        self.job.send_signal(signal.SIGCONT)
        self.wait_until_it_trains_again()
        self.assert_as_if_unbroken()
        self.assertNotIn("compiling again", self.errors())

    def test_a_host_that_is_gone_takes_only_the_flags_that_no_longer_fit(self):
        layout = ["--stages", 3, "--microbatches", 3, "--schedule", "gpipe"]
        self.begin(*self.train, *self.start_hosts(3), *layout, *self.saving, "--max-restarts", 1)
        self.daemons[1].kill()
        self.wait_until_it_trains_again()
        self.assert_as_if_unbroken()
        after = self.errors().partition("compiling again for the remaining 2 hosts")[2]
        self.assertRegex(after, r"(?s)warning: dropping --stages .*gpipe")
        self.assertIn("3 microbatches", after)

    def test_a_host_that_is_gone_at_the_launch(self):
        hosts = self.start_hosts(2)
        self.daemons[0].kill()
        self.begin(*self.train, *hosts, "--max-restarts", 1)
        self.assert_as_if_unbroken()
        self.assertIn(self.daemons[0].address, self.errors())

    def test_a_saved_plan_needs_all_of_its_hosts(self):
        hosts = self.start_hosts(2)
        self.call("compile", MODEL, *hosts, "--stages", 2, "-o", "plan")
        self.begin("run", "plan", *hosts, *self.data, "--max-restarts", 3)
        self.daemons[1].kill()
        self.assertIn("host 1 is gone: a saved plan needs all of its hosts", self.assert_fails())

    def test_a_replaced_worker_that_wakes_up_does_no_harm(self):
        flags = ["--shard", "zero1", *self.saving, "--max-restarts", 1]
        self.begin(*self.train, *self.start_hosts(3), *flags)
        os.kill(self.daemons[2].process.pid, signal.SIGSTOP)
        self.wait_until_it_trains_again()
        os.kill(self.daemons[2].process.pid, signal.SIGCONT)
        alone = self.cluster_file(self.daemons[2:])
        self.wait_for(lambda: self.start(*self.train, "--cluster", alone, "--steps", 1).wait() == 0)
        self.assert_as_if_unbroken()
        self.assertEqual(self.errors().count("note: restart"), 1)

    def test_the_job_saves_and_leaves_a_worker_that_drains(self):
        self.begin(*self.train, *self.start_hosts(2), "--stages", 2, "--checkpoint", self.saved)
        self.daemons[1].process.terminate()
        errors = self.assert_fails()
        self.assertIn("the worker of host 1 has been told to end", errors)
        self.assertIn(f"step {read_metrics(self.metrics)[-1]['step']} is saved in", errors)
        self.assertEqual(self.daemons[1].process.wait(PATIENCE), 0)

    def test_the_job_saves_and_goes_on_without_a_worker_that_drains(self):
        flags = ["--stages", 2, "--checkpoint", self.saved, "--max-restarts", 1]
        self.begin(*self.train, *self.start_hosts(2), *flags)
        self.daemons[0].process.terminate()
        self.wait_until_it_trains_again()
        self.assert_as_if_unbroken()
        self.assertIn("going on from the checkpoint of step", self.errors())

    def test_a_host_that_only_its_peers_cannot_reach(self):
        network = self.start_network(3)
        flags = ["--stages", 3, *self.saving, "--max-restarts", 2]
        self.begin(*self.train, *self.start_hosts(3, network.hosts), *flags, node=network.launcher)
        for other in (0, 2):
            network.cut(network.hosts[1], network.hosts[other])
        self.wait_until_it_trains_again()
        self.assert_as_if_unbroken()
        self.assertRegex(self.errors(), r"warning: .*host \d.* cannot reach host \d at 192\.0\.2")
        self.assertIn("compiling again for the remaining 2 hosts", self.errors())

"""Devices that are slow or stuck, while their workers still answer."""

import ctypes
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

from cluster_support import skip_or_fail
from endless_job import EndlessJobTest, children_of
from support import TWO_WORKERS

# Its devices' threads do far more than any other.
BUSY_MODEL = "gpt:layers=2,hidden=128,heads=4,seq=64"
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207
WAIT_FOR_THREADS = 0x40000000


@contextmanager
def device_held(worker):
    """Stops the thread of a worker's one device, and no other."""

    def ticks(task):
        return sum(map(int, (task / "stat").read_text().rpartition(")")[2].split()[11:13]))

    def ptrace(request):
        return ctypes.CDLL(None).ptrace(request, thread, None, None)

    thread = int(max(Path(f"/proc/{worker}/task").iterdir(), key=ticks).name)
    if ptrace(PTRACE_SEIZE) != 0:
        skip_or_fail("holding one thread needs ptrace")
    ptrace(PTRACE_INTERRUPT)
    os.waitpid(thread, WAIT_FOR_THREADS)
    try:
        yield
    finally:
        ptrace(PTRACE_DETACH)


class SlowDeviceTest(EndlessJobTest):
    def begin_busy_job(self, *flags, **options):
        self.begin("train", BUSY_MODEL, "--data", self.book, "--batch", 16, *flags, **options)
        self.wait_for(lambda: self.steps_taken() > 20)

    def start_two_daemons(self, nodes=(None, None)):
        self.daemons = [self.start_daemon(node=node) for node in nodes]
        return ["--cluster", self.cluster_file(self.daemons), "--stages", 2]

    def test_a_stuck_device_is_named_and_takes_no_restart(self):
        self.begin_busy_job(*self.start_two_daemons(), "--timeout", 3, "--max-restarts", 1)
        with device_held(self.daemons[1].process.pid):
            errors = self.assert_fails()
        self.assertIn("nothing moved for 3", errors)
        self.assertRegex(errors, r"host 1, device 1, mesh 1: .*(in a kernel|does not respond)")
        self.assertRegex(errors, r"host 0, device 0, mesh 0: .* waits for .*device 1 on host 1")
        self.assertNotIn("restart", errors)

    def test_a_slow_step_is_no_lost_worker(self):
        network = self.start_network(2)
        self.begin_busy_job(*self.start_two_daemons(network.hosts), node=network.launcher)
        with device_held(self.daemons[1].process.pid):
            time.sleep(12)
        steps = self.steps_taken()
        self.wait_for(lambda: self.steps_taken() > steps + 3)
        self.assertNotIn("warning", self.errors())

    def test_a_host_that_stays_slow_is_named(self):
        if len(os.sched_getaffinity(0)) < 2:
            self.skipTest("devices that share a core are not compared")
        self.begin_busy_job(*TWO_WORKERS)
        worker = children_of(self.job)[1]

        def hold_back():
            os.kill(worker, signal.SIGSTOP)
            time.sleep(0.05)
            os.kill(worker, signal.SIGCONT)
            time.sleep(0.005)
            return "slower than planned" in self.errors()

        self.wait_for(hold_back)
        self.assertRegex(self.errors(), r"warning: host 1 \(.*\) is slower than planned: device 1")

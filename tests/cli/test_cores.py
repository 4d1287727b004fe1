"""Which cores a job's devices run on."""

import os
import unittest

from support import TINY_GPT, ProgramTest, live_processes, wait_until

CORES = sorted(os.sched_getaffinity(0))[:2]


@unittest.skipIf(len(CORES) < 2, "it needs two cores")
class CoresTest(ProgramTest):
    def cores_of_pinned_threads(self, *layout):
        self.metrics.unlink(missing_ok=True)
        words = ["train", TINY_GPT, "--data", self.book, *layout, "--steps", 10**6]
        on_two_cores = ["taskset", "--cpu-list", ",".join(map(str, CORES))]
        job = self.start(*words, "--metrics", self.metrics, enter=on_two_cores)
        wait_until(self.steps_taken)
        workers = [pid for pid, parent in live_processes().items() if parent == job.pid]
        masks = [mask_of(int(name)) for pid in workers for name in os.listdir(f"/proc/{pid}/task")]
        job.kill()
        job.wait()
        return sorted(min(mask) for mask in masks if len(mask) == 1)

    def test_devices_that_fill_the_cores_have_one_each(self):
        self.assertEqual(self.cores_of_pinned_threads("--mesh", "1x2", "--stages", 2), CORES)
        self.assertEqual(self.cores_of_pinned_threads("--mesh", "2x1", "--stages", 2), CORES)

    def test_fewer_or_more_devices_are_left_to_the_system(self):
        self.assertEqual(self.cores_of_pinned_threads("--mesh", "1x1"), [])
        self.assertEqual(self.cores_of_pinned_threads("--mesh", "2x2", "--shard", "data"), [])


def mask_of(thread):
    try:
        return os.sched_getaffinity(thread)
    except ProcessLookupError:  # gRPC's threads come and go.
        return set()

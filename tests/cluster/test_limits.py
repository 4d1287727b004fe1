"""Workers with too little memory or too few descriptors."""

import os
import resource
import subprocess

from cluster_support import ClusterTest, require_namespaces
from support import TINY_GPT, command_line, wait_until

# In a mount namespace of its own, the command sees a cgroup of 4 MiB, of either version.
SMALL_CGROUP = [
    *["unshare", "--mount", "sh", "-c"],
    "mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory"
    " && echo 4194304 | tee /sys/fs/cgroup/memory.max >/sys/fs/cgroup/memory/memory.limit_in_bytes"
    ' && exec "$@"',
    "sh",
]


class Wrapper:
    """In place of a node: what goes before a daemon's command."""

    def __init__(self, enter):
        self.enter = enter
        self.ip = "127.0.0.1"


class LimitTest(ClusterTest):
    def setUp(self):
        super().setUp()
        self.train = ["train", TINY_GPT, "--data", self.book, "--stages", 2, "--steps", 1]

    def test_a_daemon_with_too_few_descriptors_says_so_and_lives(self):
        daemons = [self.start_daemon(), self.start_daemon()]
        words = [*self.train, "--cluster", self.cluster_file(daemons), "--max-restarts", 1]
        descriptors = f"/proc/{daemons[1].process.pid}/fd"
        idle = len(os.listdir(descriptors))
        resource.prlimit(daemons[1].process.pid, resource.RLIMIT_NOFILE, (16, 1000))
        self.call(*words)
        # While the first job's are still open, it could not even accept a connection.
        wait_until(lambda: len(os.listdir(descriptors)) <= idle)
        resource.prlimit(daemons[1].process.pid, resource.RLIMIT_NOFILE, (16, 16))
        self.assert_refused(words, "host 1", "file descriptors, and its limit is 16", "ulimit -n")
        self.assertIsNone(daemons[1].process.poll())

    def test_the_cgroup_of_a_daemon_is_named(self):
        require_namespaces()
        daemons = [self.start_daemon(), self.start_daemon(node=Wrapper(SMALL_CGROUP))]
        words = [*self.train, "--batch", 4096, "--cluster", self.cluster_file(daemons)]
        self.assert_refused(words, "host 1", "4.0 MiB free", "cgroup")

    def test_the_cgroup_of_local_workers_is_named(self):
        require_namespaces()
        self.plan(TINY_GPT, "--mesh", "2x1")
        words = [*SMALL_CGROUP, *command_line(["run", "plan", "--data", self.book])]
        done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True, timeout=120)
        self.assertEqual(done.returncode, 2, done.stderr)
        self.assertRegex(done.stderr, r"cgroup /\S* has 4.0 MiB free")

"""Jobs with too little shared memory. Each has namespaces of its own, which end with it."""

import shutil
import subprocess
import unittest

from support import TINY_GPT, TWO_WORKERS, ProgramTest, command_line, read_metrics


@unittest.skipUnless(shutil.which("unshare"), "it needs the program unshare")
class SharedMemoryTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.train = ["train", TINY_GPT, "--data", self.book, *TWO_WORKERS, "--steps", 3]

    def train_after(self, setup, *flags):
        """Runs the shell command `setup`, and then trains, in new mount and IPC namespaces."""
        shell = ["unshare", "--mount", "--ipc", "sh", "-c"]
        options = {"cwd": self.folder, "capture_output": True, "text": True, "timeout": 120}
        trial = subprocess.run([*shell, setup], check=False, **options)
        if trial.returncode != 0:
            self.skipTest(f"cannot limit shared memory here: {trial.stderr.strip()}")
        words = command_line([*self.train, "--metrics", self.metrics, *flags])
        script = f'{setup} && exec "$@"'
        return subprocess.run([*shell, script, "sh", *words], check=False, **options)

    def assert_trained_as_usual(self, done):
        self.assertEqual(done.returncode, 0, done.stderr)
        got = [step["loss"] for step in read_metrics(self.metrics)]
        self.assertEqual(got, self.losses(*self.train))

    def test_a_dev_shm_without_room_for_a_file_changes_nothing(self):
        done = self.train_after("mount -t tmpfs -o size=4k,nr_inodes=1 none /dev/shm")
        self.assert_trained_as_usual(done)

    def test_each_limit_on_segments_is_named(self):
        # No page, too few pages, too small a segment, and segments for only one of the workers.
        for limit, value in [("shmall", 0), ("shmall", 20), ("shmmax", 10**6), ("shmmni", 3)]:
            with self.subTest(limit=limit, value=value):
                done = self.train_after(f"echo {value} > /proc/sys/kernel/{limit}")
                self.assertEqual(done.returncode, 1, done.stderr)
                self.assertRegex(done.stderr, r"host \d: .*too little shared memory.*transport tcp")
                self.assertNotIn("connection was lost", done.stderr)

    def test_tcp_needs_no_segment(self):
        done = self.train_after("echo 0 > /proc/sys/kernel/shmall", "--transport", "tcp")
        self.assert_trained_as_usual(done)

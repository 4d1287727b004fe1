"""Workers that may not use the launcher's folders, or do not see them."""

import os
import resource
import subprocess
import tempfile
from pathlib import Path

from cluster_support import ClusterTest, require_namespaces
from daemons import Daemon, environment_with
from support import MLP_DATA, MLP_FLAGS, MLP_MODEL, PROGRAM, TINY_GPT, read_metrics, wait_until

RELAYED = "go through the launcher"
PIPELINE = ["--stages", 2, "--microbatches", 2, "--shard", "zero3"]


class UnsharedTest(ClusterTest):
    def setUp(self):
        super().setUp()
        self.elsewhere = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.saved = self.folder / "saved"

    def start_apart(self, count):
        return [self.start_daemon(folder=self.elsewhere) for _ in range(count)]

    def train(self, daemons, steps, *flags, devices=2, model=TINY_GPT):
        cluster = ["--cluster", self.cluster_file(daemons, devices)]
        outputs = ["--checkpoint", self.saved, "--metrics", self.metrics]
        return ["train", model, "--data", self.book, *cluster, "--steps", steps, *outputs, *flags]

    def assert_unbroken(self, steps):
        got = [step["loss"] for step in read_metrics(self.metrics)]
        alone = ["train", TINY_GPT, "--data", self.book, "--mesh", "1x1", "--steps", steps]
        self.assert_same_losses(got, self.losses(*alone))

    def newest_files(self):
        return {path.name: path.read_bytes() for path in max(self.saved.glob("step-*")).iterdir()}

    def test_the_checkpoint_is_the_one_that_workers_would_write(self):
        sharing = [self.start_daemon(), self.start_daemon()]
        self.assertNotIn(RELAYED, self.call(*self.train(sharing, 3, *PIPELINE)).stderr)
        expected = self.newest_files()
        self.saved = self.folder / "relayed"
        done = self.call(*self.train(self.start_apart(2), 3, *PIPELINE))
        self.assertRegex(done.stderr, f"hosts 0, 1 {RELAYED}.*relayed is not shared: .*--folder")
        self.assertEqual(self.newest_files(), expected)
        self.assertEqual(sorted(os.listdir(self.saved)), [".lock", "step-00000003"])
        self.assertEqual(os.listdir(self.elsewhere), [])

    def test_a_run_resumes_on_other_meshes_with_any_mix_of_hosts(self):
        apart, sharing = self.start_apart(3), self.start_daemon()
        self.call(*self.train(apart[:2], 2, *PIPELINE))
        tensor = ["--resume", "--stages", 1, "--shard", "tensor"]
        done = self.call(*self.train([sharing, apart[0]], 4, *tensor, devices=1))
        self.assertIn(f"checkpoints of host 1 {RELAYED}", done.stderr)
        self.call(*self.train(apart, 6, "--resume", "--stages", 1, "--shard", "zero1"))
        self.call(*self.train([sharing], 8, "--resume", devices=1))
        self.assert_unbroken(8)

    def test_a_job_outlives_a_host_whose_checkpoints_it_relays(self):
        daemons = self.start_apart(3)
        flags = ["--checkpoint-every", 1, "--max-restarts", 1, "--shard", "zero1", "--stages", 1]
        job = self.start(*self.train(daemons, 30, *flags, devices=1))
        wait_until(lambda: job.poll() is not None or self.steps_taken() > 2, 120)
        daemons[1].kill()
        errors = job.communicate(timeout=120)[1]
        self.assertEqual(job.returncode, 0, errors)
        self.assertIn(f"hosts 0, 1, 2 {RELAYED}", errors)
        self.assertIn(f"hosts 0, 1 {RELAYED}", errors)
        self.assert_unbroken(30)

    def test_a_folder_of_the_same_name_is_not_taken_for_a_shared_one(self):
        require_namespaces()
        hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"']
        words = [*hide, self.folder, PROGRAM, "worker", "--folder", self.folder]
        daemon = self.enterContext(Daemon(words, self.logs / "log", environment_with(self.token)))
        done = self.call(*self.train([daemon], 2))
        self.assertRegex(done.stderr, f"{RELAYED}.*cannot read a file that the launcher made")
        self.call(*self.train([daemon], 4, "--resume"))
        self.assert_unbroken(4)

    def test_a_checkpoint_behind_a_link_is_read_by_the_launcher(self):
        daemons = [self.start_daemon()]
        self.call(*self.train(daemons, 2))
        checkpoint = self.saved / "step-00000002"
        checkpoint.symlink_to(checkpoint.rename(self.elsewhere / "moved"))
        done = self.call(*self.train(daemons, 4, "--resume"))
        self.assertIn("the launcher read the checkpoint for host 0", done.stderr)
        self.assert_unbroken(4)

    def test_a_damaged_checkpoint_is_passed_over(self):
        daemons = self.start_apart(2)
        self.call(*self.train(daemons, 4, *PIPELINE, "--checkpoint-every", 2))
        file = max((self.saved / "step-00000004").glob("*.safetensors"))
        raw = file.read_bytes()
        file.write_bytes(raw[:-1] + bytes([raw[-1] ^ 1]))
        done = self.call(*self.train(daemons, 5, *PIPELINE, "--resume"))
        self.assertRegex(done.stderr, "step-00000004 is damaged .*checksum")
        self.assert_unbroken(5)

    def test_a_save_that_the_launcher_cannot_write_leaves_training_running(self):
        words = self.train(self.start_apart(1), 10**9, "--checkpoint-every", 5)
        errors = self.logs / "errors"
        with errors.open("w") as stream:
            job = self.start(*words, "--resume", stderr=stream, restore_signals=False)
        wait_until(lambda: self.steps_taken() > 0, 120)
        limit = self.metrics.stat().st_size + 60_000
        resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (limit, limit))
        wait_until(lambda: errors.read_text().count("File too large") >= 2, 120)

    def test_weights_come_and_go_through_the_launcher(self):
        mlp = [MLP_MODEL, "--data", MLP_DATA, "--stages", 2, "--microbatches", 2]
        cluster = ["--cluster", self.cluster_file(self.start_apart(2))]
        results = []
        for hardware in (cluster, ["--mesh", "2x1"]):
            self.call("train", *mlp, *hardware, *MLP_FLAGS, "--steps", 2, "--save", self.weights)
            trained = ["--weights", self.weights]
            self.call("infer", *mlp, *hardware, "--batch", 8, *trained, "--save", "y")
            results.append((self.weights.read_bytes(), (self.folder / "y").read_bytes()))
        self.assertEqual(results[0], results[1])

    def test_the_launcher_holds_only_pieces_of_a_large_checkpoint(self):
        daemons = self.start_apart(1)
        model = "gpt:layers=2,hidden=1024,heads=2,seq=8"
        for steps in (1, 2):
            words = self.train(daemons, steps, "--batch", 1, "--resume", devices=1, model=model)
            job = self.start(*words, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(job.pid, 0)
            self.assertEqual(status, 0)
            files = (self.saved / f"step-{steps:08}").iterdir()
            size = sum(path.stat().st_size for path in files)
            self.assertGreater(size, 280 << 20)
            self.assertLess(usage.ru_maxrss << 10, size / 2)
        self.assertEqual([step["step"] for step in read_metrics(self.metrics)], [1, 2])

    def test_a_daemon_refuses_a_folder_that_is_not_there(self):
        worker = ["worker", "--listen", "127.0.0.1:0", "--folder", self.folder, "--folder"]
        self.assert_refused([*worker, "absent"], "--folder 'absent'", "No such file")
        self.assert_refused([*worker, self.book], "is not a folder")

    def test_local_workers_write_their_own_tiles(self):
        words = ["train", TINY_GPT, "--data", self.book, "--mesh", "2x1", "--checkpoint", "saved"]
        self.assertNotIn("launcher", self.call(*words, "--steps", 1).stderr)
        self.assertNotIn("launcher", self.call(*words, "--steps", 2, "--resume").stderr)

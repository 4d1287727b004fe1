"""Checkpoints when their storage fails, and when their model is gone."""

import resource
import time

from support import TINY_GPT, TWO_WORKERS, ProgramTest, hanging_at, wait_until, write_tensors
from tiny_onnx import write_external_model


class CheckpointStorageTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.saved = self.folder.resolve() / "saved"
        self.plain = ["train", TINY_GPT, "--data", self.book, *TWO_WORKERS]
        self.train = [*self.plain, "--checkpoint", self.saved, "--resume"]

    def test_a_kill_in_the_middle_of_a_save_loses_only_that_save(self):
        self.call(*self.train, "--steps", 2)
        draft = self.saved / "step-00000004.partial"
        job = self.start(*self.train, "--steps", 4, env=hanging_at(draft))
        wait_until(draft.exists)
        job.kill()
        job.communicate(timeout=30)
        got = self.losses(*self.train, "--steps", 5)
        self.assertEqual(got, self.losses(*self.plain, "--steps", 5)[2:])
        self.assertFalse(draft.exists())

    def test_a_file_at_which_a_worker_hangs_is_named(self):
        draft = self.saved / "step-00000001.partial"
        words = [*self.train, "--steps", 1, "--timeout", 2]
        done = self.call(*words, status=1, env=hanging_at(draft))
        self.assertIn(f"host 0: writing {draft}/host-0.safetensors has made no", done.stderr)

    def test_a_file_that_hangs_while_it_is_restored_is_named(self):
        self.call(*self.train, "--steps", 1)
        tiles = self.saved / "step-00000001/host-1.safetensors"
        done = self.call(*self.train, "--timeout", 2, status=1, env=hanging_at(tiles))
        self.assertIn(f"reading {tiles} has made no progress", done.stderr)

    def test_the_deadline_of_slow_storage_follows_its_progress(self):
        slow = hanging_at(self.saved / "step-00000001.partial") | {"HUNG_MILLISECONDS": "200"}
        began = time.monotonic()
        self.call(*self.train, "--steps", 1, "--timeout", 2, env=slow)
        self.assertGreater(time.monotonic() - began, 6)

    def test_a_folder_that_is_not_empty_or_not_writable_is_refused(self):
        self.call(*self.train, "--steps", 1)
        self.assert_refused([*self.plain, "--checkpoint", self.saved], "is not empty", "--resume")
        self.assert_refused([*self.plain, "--checkpoint", self.book / "saved"], "cannot write")

    def test_too_little_room_is_refused_before_the_first_step(self):
        def limit_files():
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

        done = self.call(*self.train, "--metrics", self.metrics, status=2, preexec_fn=limit_files)
        self.assertIn(f"bytes to {self.saved}", done.stderr)
        self.assertFalse(self.metrics.exists())

    def test_a_weight_that_no_device_holds_is_extracted_without_the_model(self):
        model = write_external_model(self.folder)
        rows = ("F32", [2, 1, 2], [1, 2, 3, 4])
        data = write_tensors(self.folder / "data.safetensors", {"x": rows, "labels": rows})
        words = ["train", model, "--data", data, "--batch", 2, "--loss", "mse", "--mesh", "1x1"]
        self.call(*words, "--checkpoint", self.saved, "--save", self.weights)
        self.assertTrue((self.saved / "step-00000001/launcher-frozen.safetensors").exists())
        model.unlink()
        (self.folder / "model.data").unlink()
        self.call("weights", self.saved, "-o", "extracted")
        self.assertEqual((self.folder / "extracted").read_bytes(), self.weights.read_bytes())

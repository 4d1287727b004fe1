"""`pipeshard status`, and what asking for GPUs does without the CUDA back end."""

import json
import os

from support import TINY_GPT, ProgramTest


class WithoutTheModuleTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.without = os.environ | {"PIPESHARD_CUDA_MODULE": "absent.so"}

    def test_status_shows_the_machine_and_why_it_has_no_gpus(self):
        status = json.loads(self.call("status", "--json", env=self.without).stdout)
        self.assertEqual(status["cores"], len(os.sched_getaffinity(0)))
        self.assertGreater(status["free_bytes"], 0)
        self.assertEqual(status["gpus"], [])
        self.assertIn("there is no absent.so", status["no_gpus"])
        self.assertIn(f"none: {status['no_gpus']}", self.call("status", env=self.without).stdout)

    def test_plans_for_gpus_compile_and_do_not_run(self):
        done = self.call("compile", TINY_GPT, "--device", "cuda", "-o", "plan", env=self.without)
        self.assertIn("assumes the figures of h100-80gb", done.stderr)
        (self.folder / "mixed").write_text('hosts { devices: 1 } hosts { devices: 1 kind: "cuda" }')
        data = ["--data", self.book]
        for words in (
            ["run", "plan", *data],
            ["train", TINY_GPT, "--device", "cuda", *data],
            ["train", TINY_GPT, "--device", "a100-80gb", "--mesh", "1x2", *data],
            ["train", TINY_GPT, "--cluster", "mixed", *data],
            ["infer", TINY_GPT, "--device", "cuda", *data, "--save", "out"],
            ["profile", "--device", "cuda", "-o", "out"],
        ):
            self.assert_refused(words, "cannot run on GPUs", "absent.so", env=self.without)

    def test_a_module_that_does_not_load(self):
        broken = os.environ | {"PIPESHARD_CUDA_MODULE": str(self.book)}
        words = ["train", TINY_GPT, "--device", "cuda", "--data", self.book]
        self.assert_refused(words, "cannot be loaded", "book.txt", env=broken)

"""Checkpoints, as the commands use them."""

import json
import os
import resource
import signal
import time

from support import (
    TINY_GPT,
    TWO_WORKERS,
    ProgramTest,
    allow_interrupts,
    hanging_at,
    live_processes,
    read_metrics,
    wait_until,
)

FOREVER = ["--steps", 10**9]


class ResumeTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.saved = self.folder / "saved"
        self.plain = ["train", TINY_GPT, "--data", self.book, *TWO_WORKERS, "--shuffle"]
        self.train = [*self.plain, "--checkpoint", self.saved]

    def checkpoints(self):
        return sorted(path for path in self.saved.iterdir() if path.is_dir())

    def start_training(self, *flags, **options):
        words = [*self.train, *FOREVER, "--metrics", self.metrics, *flags]
        job = self.start(*words, preexec_fn=allow_interrupts, **options)
        taken = self.steps_taken()
        wait_until(lambda: job.poll() is not None or self.steps_taken() > taken + 5)
        return job

    def assert_resumes_exactly(self):
        steps = ["--steps", self.steps_taken() + 3]
        got = self.losses(*self.train, "--resume", *steps, "--save", self.weights)
        numbers = [step["step"] for step in read_metrics(self.metrics)]
        self.assertEqual(numbers, list(range(1, steps[1] + 1)))
        self.assertEqual(got, self.losses(*self.plain, *steps, "--save", "unbroken"))
        self.assertEqual(self.weights.read_bytes(), (self.folder / "unbroken").read_bytes())

    def test_a_finished_run_goes_on_into_another_pass_with_its_data_renamed(self):
        self.losses(*self.train, "--resume", "--steps", 27)
        self.plain[3] = self.train[3] = self.book.rename(self.folder / "other.txt")
        self.assert_resumes_exactly()

    def test_a_killed_run_repeats_no_line_of_metrics(self):
        job = self.start_training("--checkpoint-every", 4)
        job.kill()
        job.communicate()
        with self.metrics.open("a") as metrics:
            metrics.write('{"step":')
        self.assert_resumes_exactly()

    def test_signals_save_the_last_step(self):
        for number in (signal.SIGINT, signal.SIGTERM):
            job = self.start_training("--resume")
            job.send_signal(number)
            _, errors = job.communicate(timeout=30)
            self.assertEqual(job.returncode, -number, errors)
            self.assertIn(f"step {self.steps_taken()} is saved", errors)
        self.assert_resumes_exactly()

    def test_a_second_signal_ends_a_save_that_hangs(self):
        job = self.start_training(env=hanging_at(self.saved.resolve()))
        job.terminate()
        self.assertTrue(any("Interrupt again" in line for line in job.stderr))
        time.sleep(0.5)
        self.assertIsNone(job.poll())
        job.send_signal(signal.SIGINT)
        self.assertEqual(job.wait(10), -signal.SIGINT)

    def test_truncated_data_loses_no_step(self):
        text = self.book.read_bytes()
        job = self.start_training()
        os.truncate(self.book, 100)
        _, errors = job.communicate(timeout=30)
        self.assertEqual(job.returncode, 1)
        self.assertIn("book.txt was truncated", errors)
        self.assertIn(f"step {self.steps_taken()} is saved", errors)
        self.book.write_bytes(text)
        self.assert_resumes_exactly()

    def test_the_newest_stay_and_each_gives_its_weights(self):
        flags = ["--checkpoint-every", 2, "--checkpoint-keep", 2, "--save", self.weights]
        self.call(*self.train, "--steps", 7, *flags)
        self.call(*self.plain, "--steps", 6, "--save", "earlier")
        older, _ = self.checkpoints()
        for checkpoint, want in [(self.saved, self.weights), (older, self.folder / "earlier")]:
            self.call("weights", checkpoint, "-o", "got")
            self.assertEqual((self.folder / "got").read_bytes(), want.read_bytes())
        for path in older.iterdir():
            self.assert_refused(["weights", self.saved, "-o", path], str(path))
        self.assert_refused(["weights", "missing", "-o", "got"], "missing")

    def test_a_failed_save_is_a_warning_until_the_last(self):
        job = self.start_training("--checkpoint-every", 2)
        for worker in (pid for pid, parent in live_processes().items() if parent == job.pid):
            resource.prlimit(worker, resource.RLIMIT_FSIZE, (4096, 4096))
        for _ in range(2):
            self.assertTrue(any("warning: the checkpoint of step" in line for line in job.stderr))
        job.terminate()
        self.assertRegex(job.stderr.read(), r"error: interrupted\nstep \d+ was not saved")
        job.wait()
        self.assert_resumes_exactly()

    def test_what_differs_is_named(self):
        self.call(*self.train, "--steps", 2)
        resume = [*self.train, "--resume"]
        self.assert_refused(self.train, "--resume")
        self.assert_refused([*resume, "--batch", 4], "batch")
        self.assert_refused([*resume, "--optimizer", "lamb"], "lamb", "adamw")
        self.assert_refused([*resume, "--seed", 1], "seed")
        in_order = [word.replace("shuffle", "shuffle=false") for word in map(str, resume)]
        self.assert_refused(in_order, "order of the rows")
        self.assert_refused([*resume, "--data", self.book], "number of rows")
        self.assertIn("past the last step", self.call(*resume, "--steps", 1, status=2).stderr)
        self.book.write_text(self.book.read_text().replace("fox", "cat", 1))
        self.assert_refused(resume, "data's fingerprint")

    def test_a_trace_has_the_steps_of_the_job(self):
        self.call(*self.train, "--steps", 5)
        self.call(*self.train, "--resume", "--steps", 17, "--trace", "trace.json")
        events = json.loads((self.folder / "trace.json").read_text())["traceEvents"]
        steps = {event["args"]["step"] for event in events if event["ph"] == "X"}
        self.assertEqual(steps, {6, *range(10, 18)})

    def test_other_betas_are_named(self):
        self.call(*self.train, "--steps", 1)
        resume = [*self.train, "--resume", "--steps", 2]
        self.assert_refused([*resume, "--betas", "0.8,0.999"], "beta1 is 0.9 there and 0.8 here")
        self.assert_refused([*resume, "--betas", "0.9,0.9990001"], "0.999 there and 0.9990001 here")
        self.assertEqual(len(self.losses(*resume, "--betas", "0.90,0.999", "--eps", 1e-6)), 1)

    def test_another_momentum_is_named(self):
        sgd = [*self.train, "--resume", "--optimizer", "sgd"]
        self.call(*sgd, "--momentum", 0.9, "--steps", 1)
        self.assert_refused([*sgd, "--momentum", 0.5], "momentum is 0.9 there and 0.5 here")
        self.assert_refused([*sgd, "--momentum", 0], "momentum is 0.9 there and 0 here")

    def test_train_and_run_resume_each_other(self):
        betas = ["--betas", "0.8,0.9"]
        self.call("compile", TINY_GPT, *TWO_WORKERS, *betas, "-o", "plan")
        run = ["run", "plan", "--data", self.book, "--shuffle", "--checkpoint", self.saved]
        train = [*self.train, *betas]
        for step, words in enumerate([train, run, train], 1):
            self.losses(*words, "--resume", "--steps", step)
        self.assertEqual([line["step"] for line in read_metrics(self.metrics)], [1, 2, 3])
        self.call("compile", TINY_GPT, *TWO_WORKERS, "-o", "plan")
        self.assert_refused([*run, "--resume"], "beta1 is 0.8 there and 0.9 here")

    def test_a_folder_that_another_job_holds(self):
        job = self.start_training()
        self.assertIn("another job", self.call(*self.train, "--resume", status=2).stderr)
        self.assertIsNone(job.poll())

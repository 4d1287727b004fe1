"""Jobs that lose a worker of this machine."""

import json
import os
import signal

from endless_job import MODEL, PATIENCE, EndlessJobTest, children_of
from support import TWO_WORKERS, hanging_at, read_metrics, read_tensors, wait_until


class LocalRestartTest(EndlessJobTest):
    def test_each_kill_takes_a_restart_from_the_newest_checkpoint(self):
        self.begin(*self.train, *TWO_WORKERS, *self.saving, "--max-restarts", 2)
        for host in (0, 1):
            self.kill_worker(host)
            self.wait_until_it_trains_again(times=host + 1)
        self.assert_as_if_unbroken()
        self.assertRegex(self.errors(), r"warning: .* failed: the worker of host \d was ended")
        self.assertRegex(self.errors(), r"restart 2 of 2\n.*from the checkpoint of step \d*[05]\n")

    def test_a_job_that_mostly_evaluates_and_is_traced(self):
        flags = ["--eval-data", self.book, "--eval-every", 1, "--trace", "trace.json"]
        self.begin(*self.train, *TWO_WORKERS, *self.saving, *flags, "--max-restarts", 1)
        self.kill_worker(1)
        self.wait_until_it_trains_again()
        self.wait_for(lambda: self.steps_taken() > 12)
        self.job.terminate()
        self.assertEqual(self.job.wait(PATIENCE), -signal.SIGTERM, self.errors())
        lines = read_metrics(self.metrics)
        self.assertTrue(all("eval_loss" in line for line in lines[:12]))
        self.assertTrue(json.loads((self.folder / "trace.json").read_text())["traceEvents"])
        self.assert_unbroken(lines)

    def test_a_saved_plan_restarts_too(self):
        self.call("compile", MODEL, *self.optimizer, *TWO_WORKERS, "-o", "plan")
        self.begin("run", "plan", *self.data, *self.saving, "--max-restarts", 1)
        self.kill_worker(1)
        self.wait_until_it_trains_again()
        self.assert_as_if_unbroken()

    def test_the_restarts_run_out(self):
        self.begin(*self.train, *TWO_WORKERS, "--max-restarts", 1)
        self.kill_worker(0)
        self.wait_until_it_trains_again()
        self.kill_worker(0)
        errors = self.assert_fails()
        self.assertIn("note: going on from the start", errors)
        self.assertRegex(errors, r"(?s)error: step \d+ failed: .*--max-restarts 1 is used up")
        self.assert_unbroken(read_metrics(self.metrics))

    def test_a_stream_of_metrics_gets_each_step_once(self):
        flags = ["--steps", 10**9, "--metrics", "/dev/stdout", "--max-restarts", 1]
        self.job = self.start(*self.train, *TWO_WORKERS, *flags)
        lines = [json.loads(self.job.stdout.readline()) for _ in range(5)]
        self.kill_worker(1)
        # More than the pipe held at the kill.
        lines += [json.loads(self.job.stdout.readline()) for _ in range(500)]
        self.job.terminate()
        self.assertIn("going on from the start", self.job.communicate(timeout=PATIENCE)[1])
        self.assert_unbroken(lines)

    def test_a_kill_during_a_save(self):
        words = [*self.train, *TWO_WORKERS, "--steps", 15]
        self.call(*words, "--save", "unbroken")
        for step in (10, 15):
            with self.subTest(step=step):
                draft = self.folder.resolve() / f"saved-{step}/step-{step:08}.partial"
                flags = ["--checkpoint", draft.parent, "--checkpoint-every", 5, "--max-restarts", 1]
                flags += ["--metrics", self.metrics, "--save", self.weights]
                self.job = self.start(*words, *flags, env=hanging_at(draft))
                wait_until(draft.exists, PATIENCE)
                self.kill_worker(1)
                output, errors = self.job.communicate(timeout=PATIENCE)
                self.assertEqual(self.job.returncode, 0, errors)
                self.assertIn(f"from the checkpoint of step {step - 5}\n", errors)
                self.assertEqual(errors.count("warning: "), 1, errors)
                self.assertEqual(output.count("Trained 15 steps"), 1, output)
                self.assertEqual(list(draft.parent.glob("*.partial")), [])
                self.assertEqual(read_tensors(self.weights), read_tensors(self.folder / "unbroken"))
                self.assert_unbroken(read_metrics(self.metrics))

    def test_bad_data_takes_no_restart(self):
        self.begin(*self.train, *TWO_WORKERS, "--max-restarts", 1)
        self.book.write_text("")
        self.assertNotIn("restart", self.assert_fails())

    def test_the_report_of_a_frozen_worker_says_who_waits_for_it(self):
        # With two stages on each host, a transfer's stage does not follow from its mesh.
        layout = ["--mesh", "2x1", "--stages", 4, "--schedule", "interleaved", "--microbatches", 8]
        self.begin("train", "gpt:layers=4,hidden=64,heads=2,seq=64", "--data", self.book, *layout)
        os.kill(children_of(self.job)[1], signal.SIGSTOP)
        errors = self.assert_fails()
        self.assertRegex(errors, r"silent hosts: +1\n")
        place = r"(microbatch \d \(stage [02]|\(stages 0 and 2), instruction \d+\)"
        self.assertRegex(errors, rf"host 0, device 0, .*{place} waits for .*device 1 on host 1")

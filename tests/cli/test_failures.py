"""What goes wrong while a job runs."""

import math
import os
import resource
import signal
import time
from pathlib import Path

from support import (
    MLP_DATA,
    MLP_FLAGS,
    MLP_MODEL,
    TINY_GPT,
    TWO_WORKERS,
    ProgramTest,
    allow_interrupts,
    hanging_at,
    live_processes,
    read_metrics,
    read_tensors,
    wait_until,
    write_pairs,
    write_tensors,
)
from tiny_onnx import write_scaling_model


def listening_addresses(pid):
    """Of a process's TCP sockets, in the kernel's hexadecimal form."""
    held = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    listening = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]
    return [row[1].partition(":")[0] for row in listening]


def in_host_order(workers):
    """Workers start in the order of their hosts, and process numbers may wrap around."""
    first, second = sorted(workers)
    return [first, second] if second - first < 10_000 else [second, first]


class RunningJobTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.weights.write_text("earlier weights")
        flags = ["--steps", 10**9, "--metrics", self.metrics, "--save", self.weights]
        words = ["train", TINY_GPT, "--data", self.book, *TWO_WORKERS, *flags]
        self.job = self.start(*words, preexec_fn=allow_interrupts)
        wait_until(lambda: self.job.poll() is not None or self.steps_taken() > 0)
        children = [pid for pid, parent in live_processes().items() if parent == self.job.pid]
        self.workers = in_host_order(children)

    def assert_ends_cleanly(self, status, saves=False):
        """Within 10 s, with no worker and no half-written file left. Returns standard error."""
        _, errors = self.job.communicate(timeout=10)
        self.assertEqual(self.job.returncode, status, errors)
        wait_until(lambda: live_processes().keys().isdisjoint(self.workers), seconds=5)
        spare = [self.folder / f"weights.step-{self.steps_taken()}.safetensors"] * saves
        self.assertEqual(set(self.files()), {self.book, self.metrics, self.weights, *spare})
        self.assertEqual(self.weights.read_text(), "earlier weights")
        self.assertEqual(read_metrics(self.metrics)[-1]["step"], self.steps_taken())
        return errors

    def test_workers_listen_on_loopback_only(self):
        loopback = {"0100007F", "0000000000000000FFFF00000100007F", "0" * 24 + "01000000"}
        for worker in self.workers:
            addresses = listening_addresses(worker)
            self.assertGreaterEqual(len(addresses), 2)  # Those of gRPC and of UCX.
            self.assertLessEqual(set(addresses), loopback)

    def test_workers_catch_no_signal_and_hold_no_file_in_shared_memory(self):
        for worker in self.workers:
            status = Path(f"/proc/{worker}/status").read_text()
            caught = int(status.partition("SigCgt:")[2].split()[0], 16)
            self.assertEqual(caught % 2**31, 0)  # The higher signals belong to the C library.
            self.assertNotIn("/dev/shm", Path(f"/proc/{worker}/maps").read_text())

    def test_a_dead_worker(self):
        os.kill(self.workers[1], signal.SIGKILL)
        errors = self.assert_ends_cleanly(1)
        self.assertRegex(errors, r"step \d+ failed: the worker of host 1 was ended by signal 9")
        self.assertIn("mesh 0 (device 0) on host 0", errors)
        self.assertIn("open tasks:", errors)

    def test_a_frozen_worker(self):
        os.kill(self.workers[0], signal.SIGSTOP)
        self.assertIn("the worker of host 0 was suspended", self.assert_ends_cleanly(1))

    def test_ctrl_c(self):
        self.job.send_signal(signal.SIGINT)
        self.assertIn("interrupted", self.assert_ends_cleanly(-signal.SIGINT, saves=True))

    def test_a_terminated_launcher(self):
        self.job.terminate()
        self.assert_ends_cleanly(-signal.SIGTERM, saves=True)

    def test_a_killed_launcher(self):
        self.job.kill()
        self.assert_ends_cleanly(-signal.SIGKILL)

    def test_data_that_is_truncated(self):
        self.book.write_text("")
        self.assertIn("book.txt was truncated", self.assert_ends_cleanly(1, saves=True))


class SuspendedJobTest(ProgramTest):
    def test_a_suspended_launcher_goes_on_after_more_than_the_timeout(self):
        flags = ["--steps", 500, "--timeout", 2]
        job = self.start("train", TINY_GPT, "--data", self.book, *TWO_WORKERS, *flags)
        self.assertTrue(any(line.startswith("step 1/") for line in job.stderr))
        job.send_signal(signal.SIGSTOP)
        time.sleep(3.5)
        job.send_signal(signal.SIGCONT)
        output, errors = job.communicate(timeout=60)
        self.assertIn("Trained 500 steps", output, errors)


class SkippedStepTest(ProgramTest):
    def test_non_finite_steps_stop_the_job(self):
        tensors = read_tensors(MLP_DATA)
        tensors["x"] = ("F32", [16, 19], [math.nan] * 304)
        data = write_tensors(self.folder / "data.safetensors", tensors)
        train = ["train", MLP_MODEL, "--data", data, *MLP_FLAGS, "--save", self.weights]
        done = self.call(*train, "--steps", 1000, "--metrics", self.metrics, status=1)
        self.assertIn("not finite in 10 steps in a row", done.stderr)
        first = read_metrics(self.metrics)[0]
        self.assertEqual((first["loss"], first["grad_norm"], first["skipped"]), (None, None, True))
        self.assertIn(
            "no step changed the weights", self.call(*train, "--steps", 2, status=1).stderr
        )
        self.assertFalse(self.weights.exists())

    def test_every_non_finite_step_is_warned_of_in_a_few_lines(self):
        data = write_pairs(self.folder / "data.safetensors", [1, math.inf])
        flags = ["--batch", 1, "--loss", "mse", "--steps", 200]
        done = self.call("train", write_scaling_model(self.folder), "--data", data, *flags)
        for step in range(2, 21, 2):
            self.assertIn(f"warning: step {step} was skipped", done.stderr)
        self.assertIn("90 of the steps from 22 to 200 were skipped", done.stderr)
        self.assertEqual(done.stderr.count("warning"), 11)

    def test_a_step_without_labels_changes_nothing(self):
        tensors = {"input_ids": ("I64", [1, 8], [1] * 8), "labels": ("I64", [1, 8], [-100] * 8)}
        data = write_tensors(self.folder / "data.safetensors", tensors)
        train = ["train", TINY_GPT, "--data", data, *TWO_WORKERS, "--weight-decay", 0.5]
        self.call(*train, "--steps", 0, "--save", "first.safetensors")
        self.assertEqual(self.losses(*train, "--steps", 12, "--save", self.weights), [0] * 12)
        self.assertTrue(all(step["skipped"] for step in read_metrics(self.metrics)))
        self.assertEqual(
            read_tensors(self.weights), read_tensors(self.folder / "first.safetensors")
        )


class HungStorageTest(ProgramTest):
    def assert_times_out(self, hung_path, message):
        words = ["train", MLP_MODEL, "--data", MLP_DATA, *MLP_FLAGS, "--steps", 2, "--timeout", 2]
        # The workers share standard error, so the call returns only once they have ended too.
        done = self.call(*words, "--save", self.weights, status=1, env=hanging_at(hung_path))
        self.assertIn(f"error: {message} has made no progress for 2", done.stderr)
        self.assertEqual(set(self.files()), {self.book})

    def test_reading_the_data(self):
        self.assert_times_out(MLP_DATA, f"reading {MLP_DATA}")

    def test_reading_the_first_weights(self):
        self.assert_times_out(MLP_MODEL, f"reading {MLP_MODEL}")

    def test_writing_the_weights(self):
        self.assert_times_out(self.folder.resolve(), f"writing {self.weights.resolve()}")


class LostOutputTest(ProgramTest):
    def train(self, *flags, **options):
        return self.call("train", TINY_GPT, "--data", self.book, "--steps", 20, *flags, **options)

    def test_standard_output_is_closed(self):
        done = self.train("--metrics", self.metrics, preexec_fn=lambda: os.close(1))
        self.assertIn("warning: cannot write to standard output", done.stderr)
        self.assertEqual(len(read_metrics(self.metrics)), 20)

    def test_nobody_reads_either_stream(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        self.train("--save", self.weights, stdout=writer, stderr=writer)
        self.assertTrue(read_tensors(self.weights))

    def test_the_metrics_disk_fills_up(self):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

        done = self.train("--metrics", self.metrics, preexec_fn=limit)
        self.assertEqual(done.stderr.count("metrics are lost"), 1)
        self.assertIn("Trained 20 steps", done.stdout)
        self.assertIn(len(read_metrics(self.metrics)), range(1, 20))

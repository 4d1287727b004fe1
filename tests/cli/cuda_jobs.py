"""Whole commands with --device cuda, on the stand-in that $PIPESHARD_CUDA_MODULE names."""

import json
import os
import re
import signal
from pathlib import Path

from support import TINY_GPT, ProgramTest, live_processes, wait_until

CUDA = ["--device", "cuda"]
TWO_STAGES = ["--mesh", "2x1", "--stages", "2", "--microbatches", "2"]
MIXED = 'hosts { devices: 2 kind: "cuda" } hosts { devices: 2 }'


def showing(gpus):
    return os.environ | {"CUDA_VISIBLE_DEVICES": gpus}


def environment_of(pid):
    entries = Path(f"/proc/{pid}/environ").read_text().split("\0")
    return dict(entry.split("=", 1) for entry in entries if entry)


class GpuTest(ProgramTest):
    def training(self, *words):
        return ["train", TINY_GPT, "--data", self.book, "--timeout", 60, *words]

    def train(self, *words, steps=3):
        return self.losses(*self.training("--steps", steps, "--lr", 0.01, *words))

    def cluster(self, text):
        (self.folder / "cluster").write_text(text)
        return ["--cluster", "cluster"]

    def assert_close(self, got, want, tolerance=2e-5):
        for a, b in zip(got, want, strict=True):
            self.assertAlmostEqual(a / b, 1, delta=tolerance)


class TrainingTest(GpuTest):
    def test_narrow_precisions_follow_the_cpus(self):
        layout = ["--mesh", "1x2", "--stages", "1", "--shard", "zero1"]
        exact = self.train(*layout)
        for precision, tolerance in (("bf16", 2**-10), ("fp8", 2**-8)):
            with self.subTest(precision):
                flags = [*layout, "--precision", precision]
                got = self.train(*flags, *CUDA)
                self.assert_close(got, self.train(*flags), tolerance)
                self.assertNotEqual(got, self.train(*layout, *CUDA))
                self.assert_close(got, exact, 2**-4)

    def test_tokens_reach_their_experts_by_all_to_all(self):
        mixture = "llama:layers=1,hidden=16,heads=2,seq=8,experts=5"
        training = ["train", mixture, "--data", self.book, "--steps", 3, "--batch", 4]
        split = ["--mesh", "3x1", "--stages", 1, "--shard", "expert", "--network-gbps", 0.001]
        got = self.losses(*training, *split, *CUDA, "--trace", "trace.json")
        self.assertIn("all-to-all of tokens", (self.folder / "trace.json").read_text())
        self.assert_close(got, self.losses(*training, "--mesh", "1x1"))

    def test_a_checkpoint_moves_between_gpus_and_cpus(self):
        resume = ["--checkpoint", "saved", "--resume"]
        self.train(*resume, *TWO_STAGES, *CUDA, steps=2)
        self.train(*resume, "--mesh", "1x1", steps=4)
        got = self.train(*resume, "--mesh", "1x2", "--shard", "zero3", *CUDA, steps=6)
        self.assert_close(got, self.train("--mesh", "1x1", steps=6))

    def test_gpus_and_cpus_train_together(self):
        want = self.train("--mesh", "1x1")
        three_hosts = 'hosts { devices: 2 } hosts { count: 2 devices: 1 kind: "cuda" }'
        for hosts, layout in (
            (MIXED, "--stages 2 --microbatches 2"),
            (MIXED, "--stages 2 --shard tensor --meshes 1x3,1x1"),
            (MIXED, "--stages 1 --shard zero3 --meshes 4x1"),
            (MIXED, "--stages 1 --shard data --transport grpc"),
            (three_hosts, "--stages 1 --shard tensor --meshes 1x4"),
        ):
            with self.subTest(layout):
                self.assert_close(self.train(*self.cluster(hosts), *layout.split()), want)

    def test_a_presets_plan_runs_and_is_traced(self):
        self.call("compile", TINY_GPT, *TWO_STAGES, "--device", "a100-80gb", "-o", "plan")
        flags = ["--data", self.book, "--steps", 3, "--lr", 0.01, "--trace", "trace"]
        self.assert_close(self.losses("run", "plan", *flags), self.train("--mesh", "1x1"))
        events = json.loads((self.folder / "trace").read_text())["traceEvents"]
        spans = [event for event in events if event["ph"] == "X"]
        self.assertEqual(len({span["pid"] for span in spans}), 2)
        self.assertGreaterEqual(min(span["dur"] for span in spans), 0)

    def test_a_trace_can_show_each_kernel(self):
        def spans(*flags):
            self.train(*CUDA, "--mesh", "1x1", "--trace", "trace", *flags, steps=1)
            events = json.loads((self.folder / "trace").read_text())["traceEvents"]
            return [event["name"] for event in events if event["ph"] == "X"]

        self.assertFalse([name for name in spans() if "attention" in name])
        self.assertTrue([name for name in spans("--trace-kernels") if "attention" in name])

    def test_a_slow_path_is_noted_once(self):
        def notes(hidden):
            model = f"gpt:layers=2,hidden={hidden},heads=2,seq=8"
            flags = ["--mesh", "1x1", "--precision", "bf16", "--data", self.book, "--steps", 1]
            return re.findall(
                "attention is not fused.*", self.call("train", model, *CUDA, *flags).stderr
            )

        self.assertEqual(notes(16), [])
        (note,) = notes(12)
        self.assertIn("multiples of 16 bytes", note)


class MachineTest(GpuTest):
    def test_status_and_the_mesh_follow_the_visible_gpus(self):
        def uuids(gpus):
            status = json.loads(self.call("status", "--json", env=showing(gpus)).stdout)
            return [gpu["uuid"] for gpu in status["gpus"]]

        self.assertEqual(len(set(uuids("0,1"))), 2)
        self.assertEqual(uuids("1"), uuids("0,1")[1:])
        self.assertRegex(self.call("status").stdout, r"GPU 1 .*, sm_90, .* free of ")
        done = self.call(*self.training(*CUDA, "--stages", 1, "--steps", 1), env=showing("0,1,2"))
        self.assertIn("on 3 devices of 1 host", done.stderr)
        self.assertNotIn(" share ", done.stderr)

    def test_only_different_hosts_share_a_gpu(self):
        done = self.call(*self.training(*CUDA, *TWO_STAGES, "--steps", 1), env=showing("1"))
        self.assertIn("note: 2 devices share 1 GPU", done.stderr)
        words = self.training(*CUDA, "--mesh", "1x2")
        self.assert_refused(words, "host 0 needs 2 GPUs", env=showing("1"))

    def test_the_real_module_loads_and_says_what_is_missing(self):
        real = showing("")
        del real["PIPESHARD_CUDA_MODULE"]
        reason = json.loads(self.call("status", "--json", env=real).stdout)["no_gpus"]
        self.assertRegex(reason, "driver|GPU")
        self.assertNotIn("back end", reason)
        self.assert_refused(self.training(*CUDA), reason, env=real)

    def test_a_plan_that_is_too_large_for_the_gpu(self):
        huge = "gpt:layers=8,hidden=16384,heads=2,seq=8"
        self.call("compile", huge, *CUDA, "--device-memory", "4000GiB", "-o", "plan")
        self.assert_refused(["run", "plan", "--data", self.book], "on GPU 0", "--device-memory")

    def test_profile_measures_the_gpus(self):
        self.call("profile", *CUDA, "-o", "machine", env=showing("0,1"))
        text = (self.folder / "machine").read_text()
        self.assertRegex(text, r'devices: 2\s+kind: "cuda"')
        # The stand-in computes on a core, so these are far below the figures that were assumed.
        for name in ("bf16_tflops", "gigabytes_per_second"):
            self.assertLess(float(re.search(rf"\s{name}: (\S+)", text)[1]), 200)
        self.assertEqual(self.plan(TINY_GPT, "--cluster", "machine")["hosts"], 1)


class FailureTest(GpuTest):
    def start_job(self, *words):
        flags = ["--steps", 10**9, "--metrics", self.metrics]
        job = self.start(*self.training(*words, *flags))
        wait_until(lambda: job.poll() is not None or self.steps_taken() > 0, seconds=90)
        return job, [pid for pid, parent in live_processes().items() if parent == job.pid]

    def assert_a_dead_worker_ends_the_job(self, job, workers):
        os.kill(workers[0], signal.SIGKILL)
        _, errors = job.communicate(timeout=10)
        self.assertEqual(job.returncode, 1, errors)
        self.assertRegex(errors, r"step \d+ failed: the worker of host \d was ended by signal 9")
        wait_until(lambda: live_processes().keys().isdisjoint(workers), seconds=5)

    def test_a_dead_worker_among_gpus(self):
        job, workers = self.start_job(*CUDA, *TWO_STAGES)
        module = Path(os.environ["PIPESHARD_CUDA_MODULE"]).name
        self.assertNotIn(module, Path(f"/proc/{job.pid}/maps").read_text())
        for worker in workers:
            self.assertIn(module, Path(f"/proc/{worker}/maps").read_text())
            self.assertEqual(environment_of(worker)["NCCL_SOCKET_IFNAME"], "lo")
        self.assert_a_dead_worker_ends_the_job(job, workers)

    def test_a_dead_worker_in_a_mixed_mesh(self):
        job, workers = self.start_job(*self.cluster(MIXED), "--stages", 1, "--shard", "data")
        self.assert_a_dead_worker_ends_the_job(job, workers)

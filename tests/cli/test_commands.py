"""What each command does with good input."""

import json
import math
import os
import pty
import resource
import shutil
import signal
import subprocess

from support import (
    CASES,
    MLP_DATA,
    MLP_FLAGS,
    MLP_MODEL,
    TINY_GPT,
    TWO_WORKERS,
    ProgramTest,
    read_metrics,
    read_tensors,
    write_tensors,
)
from tiny_onnx import write_external_model


class TrainTest(ProgramTest):
    def test_a_gpt_learns_a_text_over_two_workers(self):
        flags = ["--steps", 60, "--lr", 0.01, "--metrics", self.metrics, "--save", self.weights]
        done = self.call("train", TINY_GPT, "--data", self.book, *TWO_WORKERS, *flags)
        steps = read_metrics(self.metrics)
        self.assertEqual([step["step"] for step in steps], list(range(1, 61)))
        self.assertAlmostEqual(steps[0]["loss"], math.log(256), delta=0.1)
        self.assertLess(steps[-1]["loss"], steps[0]["loss"] / 2)
        self.assertEqual(steps[0]["lr"], 0.01)
        self.assertAlmostEqual(steps[0]["rows_per_second"] * steps[0]["step_seconds"], 8)
        self.assertAlmostEqual(steps[0]["tokens_per_second"] * steps[0]["step_seconds"], 64)
        self.assertIn("Plan: 2 stages", done.stderr)
        self.assertIn("step 60/60", done.stderr)
        self.assertNotRegex(done.stderr, r"[\r\x1b]")
        self.assertRegex(done.stdout, r"\ATrained 60 steps .*\nSaved the weights to .*\n\Z")

    def test_every_transport_gives_the_same_bits(self):
        def train(transport):
            layout = ["--mesh", "4x1", "--stages", 2, "--transport", transport]
            flags = ["--steps", 3, "--save", self.weights]
            self.call("train", TINY_GPT, "--data", self.book, *layout, *flags)
            return self.weights.read_bytes()

        self.assertEqual(len({train(transport) for transport in ("auto", "tcp", "grpc")}), 1)

    def test_the_seed_alone_decides_the_bits(self):
        def train(seed):
            flags = ["--steps", 3, "--seed", seed, "--save", self.weights]
            self.call("train", TINY_GPT, "--data", self.book, *TWO_WORKERS, *flags)
            return self.weights.read_bytes()

        self.assertEqual(train(7), train(7))
        self.assertNotEqual(train(7), train(8))

    def test_the_default_is_one_pass_over_the_data(self):
        flags = ["--data", MLP_DATA, "--batch", 5, "--loss", "mse"]
        self.assertEqual(len(self.losses("train", MLP_MODEL, *flags)), 4)

    def test_flags_as_people_type_them(self):
        typed = ["--mesh=2X1", "--stages", "02", "--steps", "010", "--optimizer", "AdamW"]
        typed += ["--lr", "1E-3", "--microbatches", "auto", "--schedule", "auto", "--shard", "auto"]
        train = ["train", TINY_GPT, "--data", self.book]
        self.assertEqual(
            self.losses(*train, *typed), self.losses(*train, *TWO_WORKERS, "--steps", 10)
        )

    def test_data_of_other_types_is_converted(self):
        for case, dtype, loss in [("mlp", "F64", "mse"), ("gpt2", "I32", "cross-entropy")]:
            original = CASES / case / "data.safetensors"
            tensors = {name: (dtype, *rest) for name, (_, *rest) in read_tensors(original).items()}
            converted = write_tensors(self.folder / "data.safetensors", tensors)
            train = ["train", CASES / case / "model.onnx", "--batch", 8, "--loss", loss, "--data"]
            self.assertEqual(self.losses(*train, converted), self.losses(*train, original))

    def test_external_and_unused_weights_are_saved(self):
        model = write_external_model(self.folder)
        tensors = {"x": ("F32", [1, 1, 2], [1, 0]), "labels": ("F32", [1, 1, 2], [0, 0])}
        data = write_tensors(self.folder / "data.safetensors", tensors)
        flags = ["--batch", 1, "--loss", "mse", "--optimizer", "sgd", "--lr", 0.25]
        self.call("train", model, "--data", data, *flags, "--save", self.weights)
        want = {"w": ("F32", [2, 2], [0.75, 0, 0, 1]), "spare": ("F32", [2], [5, 6])}
        self.assertEqual(read_tensors(self.weights), want)

    def test_unshifted_labels_are_refused(self):
        ids = ("I64", [1, 8], list(range(8)))
        data = write_tensors(self.folder / "data.safetensors", {"input_ids": ids, "labels": ids})
        train = ["train", TINY_GPT, "--data", data]
        self.assert_refused(train, "labels of the data equal 'input_ids'", "--loss next-token")
        self.assertNotIn("warning", self.call(*train, "--loss", "next-token").stderr)

    def test_metrics_can_share_standard_output(self):
        flags = ["--steps", 2, "--metrics", "/dev/stdout"]
        with self.metrics.open("w") as output:
            self.call("train", TINY_GPT, "--data", self.book, *flags, stdout=output)
        *steps, outcome = self.metrics.read_text().splitlines()
        self.assertEqual([json.loads(line)["step"] for line in steps], [1, 2])
        self.assertIn("Trained 2 steps", outcome)

    def test_a_terminal_gets_a_bar(self):
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        environment = {**os.environ, "TERM": "xterm"}
        self.call(
            "train", TINY_GPT, "--data", self.book, "--steps", 2, stderr=terminal, env=environment
        )
        self.assertRegex(os.read(screen, 4096).decode(), r"\r\[#+ +\] step 1/2  loss 5\.")

    def test_a_proxy_setting_does_not_divert_local_calls(self):
        proxies = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], "http://127.0.0.1:0")
        environment = {**os.environ, **proxies, "no_proxy": "", "no_grpc_proxy": ""}
        done = self.call("train", TINY_GPT, "--data", self.book, *TWO_WORKERS, env=environment)
        self.assertIn("Trained", done.stdout)


class PlanTest(ProgramTest):
    def test_a_saved_plan_runs_in_another_process_after_a_move(self):
        layout = [*MLP_FLAGS, *TWO_WORKERS]
        run = ["--data", MLP_DATA, "--steps", 3, "--lr", 0.01, "--clip-norm", 0.5]
        want = self.losses("train", MLP_MODEL, *layout, *run)

        first, second = self.folder / "first", self.folder / "größe 2; $HOME"
        first.mkdir()
        shutil.copy(MLP_MODEL, first)
        self.call("compile", "first/model.onnx", *layout, "-o", "first/model.plan")
        first.rename(second)
        self.assertEqual(self.losses("run", second / "model.plan", *run), want)

        (second / "model.onnx").unlink()
        self.assert_refused(["run", second / "model.plan", *run], "model.onnx", "--model")
        self.assertEqual(
            self.losses("run", second / "model.plan", "--model", MLP_MODEL, *run), want
        )

    def test_gpt_alone_has_the_documented_defaults(self):
        self.call("compile", "gpt", "-o", "short")
        self.call("compile", "gpt:layers=4,hidden=128,heads=4,seq=64,vocab=256", "-o", "long")
        self.assertEqual((self.folder / "short").read_bytes(), (self.folder / "long").read_bytes())

    def test_explain_shows_the_layout_that_was_asked_for(self):
        layout = ["--mesh", "2x2", "--stages", 2, "--microbatches", 4, "--schedule", "gpipe"]
        facts = self.plan(TINY_GPT, *layout)
        self.assertEqual(
            (facts["devices"], facts["microbatches"], facts["schedule"]), (4, 4, "gpipe")
        )
        self.assertEqual([stage["devices"] for stage in facts["stages"]], [[0, 1], [2, 3]])
        self.assertIn("F0 F1 F2 F3 B", self.call("explain", "plan").stdout)

    def test_compiles_for_a_mesh_far_larger_than_this_machine(self):
        def leave_no_room_for_workers():
            resource.setrlimit(resource.RLIMIT_NOFILE, (5, 5))
            resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

        model = "gpt:layers=48,hidden=8192,heads=64,seq=1024,vocab=51200"
        layout = ["--mesh", "128x8", "--stages", 16, "--microbatches", 16, "--batch", 1024]
        self.call("compile", model, *layout, "-o", "plan", preexec_fn=leave_no_room_for_workers)
        self.assertEqual(json.loads(self.call("explain", "plan", "--json").stdout)["devices"], 1024)
        self.assert_refused(["run", "plan", "--data", self.book], "of memory")


class WorkerTest(ProgramTest):
    def test_a_worker_outlives_its_input_and_stops_on_a_signal(self):
        for stop in (signal.SIGTERM, signal.SIGINT):
            worker = self.start("worker", "--listen", "127.0.0.1:0", stdin=subprocess.DEVNULL)
            self.assertRegex(worker.stdout.readline(), r"\Alistening on 127\.0\.0\.1:[1-9]\d*\n")
            self.assertRaises(subprocess.TimeoutExpired, worker.wait, 0.3)
            worker.send_signal(stop)
            self.assertEqual(worker.wait(10), 0)

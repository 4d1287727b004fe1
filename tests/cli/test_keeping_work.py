"""No failure, signal or mistyped flag destroys an earlier output or loses a run's progress."""

import json
import os
import re
import resource
import shutil
import signal
import socket

from support import (
    CASES,
    MLP_DATA,
    MLP_FLAGS,
    MLP_MODEL,
    TINY_GPT,
    ProgramTest,
    allow_interrupts,
    live_processes,
    read_metrics,
    read_tensors,
    wait_until,
    write_pairs,
    write_tensors,
)
from tiny_onnx import floats, write_external_model, write_mixed_model, write_scaling_model

FOREVER = ["--steps", 10**9]


class KeepingTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.train = ["train", TINY_GPT, "--data", self.book, "--mesh", "1x1"]

    def start_training(self, *flags, **options):
        words = [*self.train, "--metrics", self.metrics, *flags]
        job = self.start(*words, preexec_fn=allow_interrupts, **options)
        wait_until(lambda: job.poll() is not None or self.steps_taken() > 5)
        return job

    def assert_names_the_weights(self, errors):
        """Returns where they are, having compared them with an unbroken run's."""
        step, path = re.search(r"weights of step (\d+) are saved in (\S+);", errors).groups()
        self.call(*self.train, "--steps", step, "--save", "unbroken")
        path = self.folder / path
        self.assertEqual(path.read_bytes(), (self.folder / "unbroken").read_bytes())
        return path


class EarlierOutputsTest(KeepingTest):
    def setUp(self):
        super().setUp()
        self.outputs = ["--metrics", self.metrics, "--save", self.weights, "--trace", "trace.json"]

    def test_a_mistyped_folder_renames_them_aside(self):
        self.call(*self.train, *self.outputs, "--checkpoint", "saved", "--resume", "--steps", 3)
        before = self.files()
        for tag in ("earlier", "earlier-2"):
            words = [*self.train, *self.outputs, "--checkpoint", tag, "--resume", "--steps", 1]
            self.assertIn(f"weights.{tag}.safetensors", self.call(*words).stderr)
        for path in (self.metrics, self.weights, self.folder / "trace.json"):
            self.assertEqual(path.with_suffix(f".earlier{path.suffix}").read_bytes(), before[path])

    def test_only_damaged_checkpoints_are_refused(self):
        resume = [*self.train, *self.outputs, "--checkpoint", "saved", "--resume"]
        self.call(*resume, "--steps", 2, "--checkpoint-every", 1)
        for path in self.folder.glob("saved/*/host-0.safetensors"):
            path.write_bytes(path.read_bytes()[:-1] + b"?")
        self.assert_refused([*resume, "--steps", 4], "every checkpoint is damaged", "checksum")
        for path in self.folder.glob("saved/step-*"):
            path.rename(f"{path}.damaged")
        self.assert_refused(resume, "every checkpoint is damaged")

    def test_a_run_that_fails_keeps_them_and_one_that_succeeds_replaces_them(self):
        self.call(*self.train, *self.outputs, "--steps", 2)
        self.call(*self.train, *self.outputs, "--steps", 3)
        before = self.files()
        self.assertEqual(len(before), 4)
        errors = self.call(*self.train, *self.outputs, "--lr", 1e30, status=1).stderr
        self.assertIn("metrics.earlier.jsonl", errors)
        self.assertEqual(self.weights.read_bytes(), before[self.weights])
        self.assertLessEqual(set(before.values()), set(self.files().values()))


class ProgressTest(KeepingTest):
    def test_a_signal_saves_the_weights_under_a_new_name(self):
        self.weights.write_text("earlier")
        for number in (signal.SIGINT, signal.SIGTERM):
            self.metrics.unlink(missing_ok=True)
            job = self.start_training(*FOREVER, "--save", self.weights)
            job.send_signal(number)
            errors = job.communicate(timeout=30)[1]
            self.assertEqual(job.returncode, -number, errors)
            self.assert_names_the_weights(errors)
        self.assertEqual(self.weights.read_text(), "earlier")

    def finish_without(self, *folders, **options):
        """The folders vanish while the job is stopped."""
        job = self.start_training("--steps", 3000, "--save", folders[0] / "w", **options)
        job.send_signal(signal.SIGSTOP)
        for folder in folders:
            shutil.rmtree(folder)
        job.send_signal(signal.SIGCONT)
        errors = job.communicate(timeout=120)[1]
        self.assertEqual(job.returncode, 1, errors)
        return self.assert_names_the_weights(errors)

    def test_a_folder_that_vanishes(self):
        (self.folder / "out").mkdir()
        self.assertEqual(self.finish_without(self.folder / "out").parent, self.folder)

    def test_a_working_folder_that_vanishes_too(self):
        out, temporary = self.folder / "out", self.folder / "temporary"
        out.mkdir()
        temporary.mkdir()
        path = self.finish_without(out, cwd=out, env=os.environ | {"TMPDIR": str(temporary)})
        self.assertEqual(path.parent.parent, temporary)
        self.assertEqual(path.parent.stat().st_mode & 0o077, 0)

    def lose_worker_after_autosave(self, pattern, *flags):
        job = self.start_training(*FOREVER, "--autosave", 0.05, *flags)
        wait_until(lambda: list(self.folder.glob(pattern)))
        taken = self.steps_taken()
        wait_until(lambda: self.steps_taken() > taken + 2)
        (worker,) = (pid for pid, parent in live_processes().items() if parent == job.pid)
        os.kill(worker, signal.SIGKILL)
        return job.communicate(timeout=30)[1]

    def test_a_lost_worker_leaves_the_last_autosave(self):
        errors = self.lose_worker_after_autosave("weights.step-*", "--save", self.weights)
        path = self.assert_names_the_weights(errors)
        self.assertEqual(list(self.folder.glob("weights*")), [path])

    def test_with_a_checkpoint_folder_the_autosave_is_a_checkpoint(self):
        errors = self.lose_worker_after_autosave("saved/step-*[0-9]", "--checkpoint", "saved")
        self.assertRegex(errors, r"step \d+ is saved in saved; go on with --resume")

    def test_a_run_that_succeeds_leaves_no_autosave(self):
        self.call(*self.train, "--steps", 50, "--autosave", 1e-9, "--save", self.weights)
        self.assertEqual(list(self.folder.glob("weights*")), [self.weights])

    def test_a_steps_seconds_include_the_checkpoint_before_it(self):
        flags = ["--checkpoint", "saved", "--checkpoint-every", 1, "--checkpoint-keep", 50]
        self.call(*self.train, "--steps", 50, *flags, "--metrics", self.metrics)
        manifests = sorted(self.folder.glob("saved/*/manifest"))
        between = manifests[-2].stat().st_mtime - manifests[0].stat().st_mtime
        tick = 0.01  # Of a file's time.
        seconds = sum(line["step_seconds"] for line in read_metrics(self.metrics))
        self.assertGreater(seconds, between - tick)


class DivergenceTest(ProgramTest):
    """The rate rises until the steps from the 85th on are not finite."""

    def diverge(self, *flags):
        rate = ["--optimizer", "sgd", "--lr", 20, "--warmup", 1000, "--mesh", "1x1"]
        words = ["train", MLP_MODEL, "--data", MLP_DATA, *MLP_FLAGS, *rate, *flags]
        errors = self.call(*words, status=1).stderr
        self.assertIn("lower the learning rate", errors)
        return errors

    def test_it_fails_and_saves_over_nothing(self):
        self.weights.write_text("earlier")
        for steps in (84, 85, 92, 1000):
            with self.subTest(steps):
                self.diverge("--steps", steps, "--save", self.weights)
                self.assertEqual(self.weights.read_text(), "earlier")

    def test_it_keeps_its_last_good_checkpoints(self):
        errors = self.diverge("--steps", 1000, "--checkpoint", "saved", "--checkpoint-every", 3)
        steps = sorted(int(path.name[5:]) for path in self.folder.glob("saved/step-*"))
        self.assertEqual(steps, [75, 78, 81])  # The loss has exploded by step 84.
        self.assertIn("step 81 is saved", errors)

    def test_a_mistyped_rate_that_stays_finite_is_divergence_too(self):
        words = ["train", MLP_MODEL, "--data", MLP_DATA, *MLP_FLAGS, "--mesh", "1x1"]
        words += ["--checkpoint", "saved", "--resume", "--save", self.weights]
        self.call(*words, "--steps", 4, "--checkpoint-every", 1)
        before = self.weights.read_bytes()
        errors = self.call(*words, "--steps", 12, "--lr", 1e4, status=1).stderr
        self.assertIn("step 4 is saved", errors)
        self.assertEqual(self.weights.read_bytes(), before)

    def test_weights_that_only_bad_data_stops_are_kept(self):
        data = write_pairs(self.folder / "data", [1] + [float("nan")] * 20)
        words = ["train", write_scaling_model(self.folder), "--data", data, "--loss", "mse"]
        flags = ["--batch", 1, "--optimizer", "sgd", "--lr", 0.25, "--checkpoint", "saved/"]
        self.assertIn("saved.step-11.safetensors", self.call(*words, *flags, status=1).stderr)
        self.assertEqual(read_tensors(self.folder / "saved.step-11.safetensors")["w"][2], [0.5])


class MistypedOutputTest(KeepingTest):
    def test_no_output_replaces_a_secret_or_the_cluster_file(self):
        port = self.enterContext(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        (self.folder / "lab").write_text(f'hosts {{ address: "127.0.0.1:{port}"  devices: 1 }}')
        (self.folder / "token").write_text("a-token-of-ample-length")
        self.call("compile", TINY_GPT, "--cluster", "lab", "-o", "plan")
        daemons = ["--data", self.book, "--cluster", "lab", "--token-file", "token"]
        for command in (["train", TINY_GPT], ["run", "plan"], ["infer", TINY_GPT]):
            for name, role in (("token", "the file of --token-file"), ("lab", "the cluster file")):
                with self.subTest(command[0], output=name):
                    self.assert_refused([*command, *daemons, "--save", name], f"overwrite {role}")

    def test_no_output_destroys_a_file_of_another_kind(self):
        self.call(*self.train, "--steps", 1, "--save", "good", "--checkpoint", "saved")
        (self.folder / "other.onnx").write_text("a model")
        files = {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}
        for flags, words in [
            (["--metrics", "good"], "would overwrite tensors"),
            (["--trace", "good"], "would overwrite tensors"),
            (["--save", "other.onnx"], "would overwrite a model"),
            (["--save", "saved/step-00000001/host-0.safetensors"], "inside a checkpoint"),
            (["--checkpoint", "--resume"], "looks like a flag"),
        ]:
            with self.subTest(flags):
                self.assert_refused([*self.train, "--steps", 1, *flags], words)
        self.assert_refused(["weights", "saved", "-o", "other.onnx"], "would overwrite a model")
        self.assertEqual({path: path.read_bytes() for path in files}, files)


class GivenWeightsTest(ProgramTest):
    def test_those_that_do_not_train_keep_their_digits(self):
        case = CASES / "llama_bf16"
        words = ["train", case / "model.onnx", "--data", case / "data.safetensors", "--batch", 2]
        words += ["--loss", "next-token", "--lr", 1e-5, "--mesh", "1x1"]
        self.call(*words, "--steps", 2, "--save", "first")
        words += ["--checkpoint", "saved", "--resume", "--train-only", "layers.0.mlp"]
        self.call(*words, "--steps", 1, "--weights", "first", "--save", "second")
        self.call(*words, "--steps", 2, "--save", "resumed")
        self.call("weights", "saved", "-o", "extracted")
        first = read_tensors(self.folder / "first")
        for name in ("second", "resumed", "extracted"):
            later = read_tensors(self.folder / name)
            changed = {key for key in first if later[key][2] != first[key][2]}
            self.assertEqual(changed, {key for key in first if "layers.0.mlp" in key}, name)


class SameRunTest(KeepingTest):
    def test_flags_that_are_left_out_are_the_checkpoints(self):
        flags = (
            "--lr 1e-2 --warmup 2 --lr-schedule cosine --weight-decay 0.1 --clip-norm 0.5 --seed 3"
        )
        flags += " --shuffle --batch 4 --optimizer lamb --betas 0.8,0.9 --eps 1e-4 --freeze wpe"
        flags += " --no-decay bias --loss next-token --precision bf16 --steps 8"
        want = self.losses(*self.train, *flags.split())
        saved = [*self.train, "--checkpoint", "saved"]
        self.call(*saved, *flags.split(), "--checkpoint-every", 1, "--checkpoint-keep", 20)
        for _ in range(2):  # The second time from a checkpoint of the resumed run.
            for step in (6, 7, 8):
                shutil.rmtree(self.folder / f"saved/step-{step:08}")
            self.assertEqual(self.losses(*saved, "--resume"), want)
            self.assertEqual(len(list(self.folder.glob("saved/step-*"))), 8)
        errors = self.call(*saved, "--resume", "--lr", 0.03, "--clip-norm", "5e-1").stderr
        self.assertIn("--lr is 0.03, and the checkpoint's run had 1e-2", errors)
        self.assertNotIn("--clip-norm is", errors)

    def test_another_number_of_heads_is_another_model(self):
        resume = ["--data", self.book, "--checkpoint", "saved", "--resume", "--steps", 1]
        self.call("train", TINY_GPT, *resume)
        other = TINY_GPT.replace("heads=2", "heads=1")
        self.assert_refused(["train", other, *resume], "'heads' is 2 there and 1 here")

    def test_other_external_weights_are_another_model(self):
        model = [write_external_model(self.folder), "--batch", 1, "--dim", "seq=1", "--loss", "mse"]
        rows = ("F32", [1, 1, 2], [1, 2])
        data = ["--data", write_tensors(self.folder / "data", {"x": rows, "labels": rows})]
        resume = ["train", *model, *data, "--checkpoint", "saved", "--resume"]
        self.call("compile", *model, "-o", "plan")
        self.call(*resume)
        (self.folder / "model.data").write_bytes(floats([1, 0, 0, 2]))
        self.assert_refused(["run", "plan", *data], "model.data has other values for 'w'")
        self.assert_refused(resume, "external weights")

    def test_training_goes_on_from_saved_weights(self):
        sgd = [*self.train, "--optimizer", "sgd", "--lr", 0.1, "--batch", 224]  # All the rows.
        want = self.losses(*sgd, "--steps", 4)
        self.call(*sgd, "--steps", 2, "--save", self.weights)
        self.assertEqual(self.losses(*sgd, "--steps", 2, "--weights", self.weights), want[2:])
        self.assert_refused([*sgd, "--weights", self.weights, "--save", self.weights], "overwrite")

    def test_it_says_what_trains(self):
        words = [*self.train, "--steps", 1, "--train-only", r"h\.1\.", "--freeze", "mlp|attn|ln_2"]
        errors = self.call(*words, "--save", self.weights).stderr
        names = ["transformer.h.1.ln_1.bias", "transformer.h.1.ln_1.weight"]
        self.assertIn(f"Trains 2 weights of 32 values: {', '.join(names)}\n", errors)
        self.assertRegex(errors, r"Leaves, .* 26 weights .*transformer.h.\*.mlp.c_fc.weight \(2\)")
        self.call(*self.train, "--steps", 0, "--save", "first")
        first, last = read_tensors(self.folder / "first"), read_tensors(self.weights)
        self.assertEqual(sorted(name for name in first if first[name] != last[name]), names)
        self.assert_refused([*self.train, "--train-only", "nothing"], "matches no weight")


class GivenFrozenWeightsTest(ProgramTest):
    """Only a float32 weight trains. --weights gives a float16 one more digits than it can hold."""

    def setUp(self):
        super().setUp()
        data = write_pairs(self.folder / "data.safetensors", [1, 2])
        self.train = ["train", write_mixed_model(self.folder), "--data", data, "--batch", 2]
        self.train += ["--loss", "mse", "--mesh", "1x1", "--freeze", "narrow"]
        self.train += ["--save", self.weights]
        finer = write_tensors(self.folder / "finer", {"narrow": ("F32", [1], [1.0001])})
        self.given = ["--weights", finer]

    def test_rounding_them_is_warned_of(self):
        narrow = [*self.train, "--save-dtype", "model"]
        warning = "rounds the given weights"
        self.assertNotIn("rounds", self.call(*narrow).stderr)
        self.assertNotIn("rounds", self.call(*self.train, *self.given).stderr)
        self.assertIn(warning, self.call(*narrow, *self.given, "--checkpoint", "saved").stderr)
        self.assertEqual(read_tensors(self.weights)["narrow"], ("F16", [1], [1]))
        self.assertIn(warning, self.call(*narrow, "--checkpoint", "saved", "--resume").stderr)

    def test_a_resumed_run_reserves_room_for_their_wider_type(self):
        self.call(*self.train, *self.given, "--checkpoint", "saved")
        size = self.weights.stat().st_size

        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, size - 1))

        resume = [*self.train, "--checkpoint", "saved", "--resume"]
        self.assert_refused(resume, f"{size} bytes to {self.weights}", preexec_fn=limit)


class SavedTypeTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.source = shutil.copytree(CASES / "llama_bf16", self.folder / "source")
        data = self.source / "data.safetensors"
        self.model = ["train", self.source / "model.onnx", "--batch", 8, "--mesh", "1x1"]
        self.model += ["--data", data, "--eval-data", data, "--lr", 2e-5]

    def types_in(self, path):
        raw = path.read_bytes()
        header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
        return {name: entry["dtype"] for name, entry in header.items() if "dtype" in entry}

    def test_a_saved_model_has_the_held_out_loss_that_was_printed(self):
        self.losses(*self.model, "--steps", 6, "--save", self.weights)
        printed = read_metrics(self.metrics)[-1]["eval_loss"]
        self.losses(*self.model, "--steps", 1, "--warmup", 1, "--weights", self.weights)
        self.assertEqual(read_metrics(self.metrics)[0]["eval_loss"], printed)

    def test_only_trained_weights_widen_and_only_by_default(self):
        words = [*self.model, "--steps", 1, "--train-only", "lm_head", "--save", self.weights]
        self.call(*words, "--checkpoint", "saved")
        wide = self.types_in(self.weights)
        self.assertEqual([name for name in wide if wide[name] != "BF16"], ["model.lm_head.weight"])
        self.assertIn(
            "rounds the trained weights", self.call(*words, "--save-dtype", "model").stderr
        )
        self.assertEqual(set(self.types_in(self.weights).values()), {"BF16"})
        self.call("weights", "saved", "-o", "got")
        self.assertEqual(self.types_in(self.folder / "got"), wide)
        self.call("weights", "saved", "-o", "got", "--save-dtype", "model")
        self.assertEqual((self.folder / "got").read_bytes(), self.weights.read_bytes())

    def test_a_hugging_face_folder_does_not_round_them_again(self):
        config = {"model_type": "llama", "torch_dtype": "bfloat16", "text": {"dtype": "float16"}}
        (self.source / "config.json").write_text(json.dumps(config))
        (self.source / "tokenizer.json").write_text("{}")
        for name in ("empty", "linked"):
            tuned = self.folder / name
            tuned.mkdir()
            if name == "linked":
                (tuned / "config.json").symlink_to(self.source / "config.json")
            self.call(*self.model, "--steps", 1, "--save", tuned / "model.safetensors")
            self.assertEqual((tuned / "tokenizer.json").read_text(), "{}")
            wide = config | {"torch_dtype": "float32", "text": {"dtype": "float32"}}
            self.assertEqual(json.loads((tuned / "config.json").read_text()), wide)
        self.assertEqual(json.loads((self.source / "config.json").read_text()), config)

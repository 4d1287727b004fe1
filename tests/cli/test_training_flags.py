"""Optimizers, schedules and evaluation, mostly on y = x * w, whose results are known."""

import math

from support import (
    TINY_GPT,
    TWO_WORKERS,
    ProgramTest,
    read_metrics,
    read_tensors,
    write_pairs,
    write_tensors,
)
from tiny_onnx import node, weight, write_model, write_scaling_model


class OptimizerTest(ProgramTest):
    """The loss is w * w, so the gradient is 2 * w."""

    def weight_after(self, *flags):
        data = write_pairs(self.folder / "data.safetensors", [1])
        words = ["train", write_scaling_model(self.folder), "--data", data, "--loss", "mse"]
        self.losses(*words, "--batch", 1, "--lr", 0.1, "--save", self.weights, *flags)
        return read_tensors(self.weights)["w"][2][0]

    def test_momentum(self):
        got = self.weight_after("--optimizer", "sgd", "--momentum", 0.5, "--steps", 2)
        self.assertAlmostEqual(got, 0.8 - 0.1 * (0.5 * 2 + 1.6), 6)

    def test_betas_and_epsilon(self):
        first = 1 - 0.1 * 2 / (2 + 0.5)
        mean = (0.5 * 2 + 2 * first) / 1.5
        square = (0.25 * 4 + 4 * first**2) / 1.25
        got = self.weight_after("--betas", "0.5, 0.25", "--eps", 0.5, "--steps", 2)
        self.assertAlmostEqual(got, first - 0.1 * mean / (math.sqrt(square) + 0.5), 6)

    def test_lamb_moves_a_weight_by_a_share_of_its_norm(self):
        got = self.weight_after("--optimizer", "lamb", "--weight-decay", 0.5, "--steps", 2)
        self.assertAlmostEqual(got, 0.9 * 0.9, 6)

    def test_weights_without_decay(self):
        flags = ["--optimizer", "sgd", "--weight-decay", 1]
        self.assertAlmostEqual(self.weight_after(*flags), 0.7, 6)
        self.assertAlmostEqual(self.weight_after(*flags, "--no-decay", "^w$"), 0.8, 6)

    def test_the_rate_warms_up_and_decays(self):
        shares = {
            "constant": [1, 1, 1],
            "linear": [1, 2 / 3, 1 / 3],
            "cosine": [1, 0.75, 0.25],
        }
        for name, decay in shares.items():
            flags = ["--optimizer", "sgd", "--warmup", 2, "--lr-schedule", name, "--steps", 5]
            rates = [0.1 * share for share in [0, 0.5, *decay]]
            self.assertAlmostEqual(
                self.weight_after(*flags), math.prod(1 - 2 * r for r in rates), 6
            )
            for step, rate in zip(read_metrics(self.metrics), rates, strict=True):
                self.assertAlmostEqual(step["lr"], rate)

    def test_the_models_own_loss(self):
        nodes = [node("scale", "Mul", ["x", "w"], "a"), node("mean", "ReduceMean", ["a"], "y")]
        weights = [weight("w", [1], [1])]
        model = write_model(self.folder / "model.onnx", nodes, weights, ["batch", 1], [1, 1])
        data = write_tensors(self.folder / "data.safetensors", {"x": ("F32", [3, 1], [1, 3, 8])})
        flags = ["--loss", "model", "--batch", 2, "--optimizer", "sgd", "--lr", 0.25, "--steps", 1]
        self.assertEqual(
            self.losses("train", model, "--data", data, "--eval-data", data, *flags), [2]
        )
        self.assertAlmostEqual(read_metrics(self.metrics)[0]["eval_loss"], 0.5 * 4, 6)


class EvaluationTest(ProgramTest):
    def held_out_losses(self, *words):
        self.losses(*words)
        steps = read_metrics(self.metrics)
        return {step["step"]: step["eval_loss"] for step in steps if "eval_loss" in step}

    def test_each_row_counts_once_with_the_weights_after_the_step(self):
        data = write_pairs(self.folder / "data.safetensors", [1])
        held_out = write_pairs(self.folder / "held_out.safetensors", [1, 2, 3, 4, 5])
        words = ["train", write_scaling_model(self.folder), "--data", data, "--eval-data", held_out]
        words += ["--batch", 3, "--loss", "mse", "--optimizer", "sgd", "--lr", 0.25, "--steps", 5]
        got = self.held_out_losses(*words, "--eval-every", 2)
        self.assertEqual(list(got), [2, 4, 5])
        for step, loss in got.items():
            self.assertAlmostEqual(loss / 0.25**step, 55 / 5, 4)
        got = self.held_out_losses(*words, "--eval-batches", 1)
        self.assertAlmostEqual(got[5] / 0.25**5, 14 / 3, 4)

    def test_each_label_counts_once_whatever_the_batch(self):
        ids = [(7 * i * i + i) % 256 for i in range(56)]
        labels = [-100 if i % 8 < i // 8 or i // 8 in (2, 3) else 255 - ids[i] for i in range(56)]
        tensors = {"input_ids": ("I64", [7, 8], ids), "labels": ("I64", [7, 8], labels)}
        data = write_tensors(self.folder / "data.safetensors", tensors)
        for loss in ("cross-entropy", "next-token"):
            train = ["train", TINY_GPT, "--data", data, "--loss", loss, "--lr", 0, "--steps", 1]
            (want,) = self.losses(*train, "--batch", 7)
            for batch in (2, 10):
                got = self.held_out_losses(
                    *train, *TWO_WORKERS, "--batch", batch, "--eval-data", data
                )
                self.assertAlmostEqual(got[1], want, 5)

    def test_it_does_not_change_training(self):
        train = ["train", TINY_GPT, "--data", self.book, *TWO_WORKERS, "--steps", 5]
        evaluation = ["--eval-data", self.book, "--eval-every", 1, "--eval-batches", 2]
        self.assertEqual(self.losses(*train, *evaluation), self.losses(*train))

    def test_without_steps_it_gives_the_first_loss(self):
        done = self.call(
            "train", TINY_GPT, "--data", self.book, "--eval-data", self.book, "--steps", 0
        )
        self.assertIn("Held-out loss 5.5", done.stdout)

"""The command `infer`."""

from pathlib import Path

from support import (
    MLP_DATA,
    MLP_FLAGS,
    MLP_MODEL,
    TINY_GPT,
    TWO_WORKERS,
    ProgramTest,
    read_tensors,
    write_pairs,
    write_tensors,
)
from tiny_onnx import write_scaling_model


class InferTest(ProgramTest):
    def infer(self, *words):
        self.call("infer", *words, "--save", "outputs.safetensors")
        return read_tensors(self.folder / "outputs.safetensors")

    def test_every_row_of_every_file_gets_its_output(self):
        first = write_pairs(self.folder / "first.safetensors", [1, 2, 3])
        second = write_pairs(self.folder / "second.safetensors", [4, 5, 6, 7])
        weights = write_tensors(self.weights, {"w": ("F32", [1], [10])})
        words = [write_scaling_model(self.folder), "--data", first, second, "--weights", weights]
        for batch in (1, 2, 7, 10):
            with self.subTest(batch):
                want = {"y": ("F32", [7, 1], [10, 20, 30, 40, 50, 60, 70])}
                self.assertEqual(self.infer(*words, "--batch", batch), want)

    def test_a_short_batch_in_a_pipeline_with_trained_weights_gives_the_training_loss(self):
        train = ["train", MLP_MODEL, "--data", MLP_DATA, "--batch", 16, "--loss", "mse"]
        self.call(*train, "--steps", 2, "--save", self.weights)
        want = self.losses(*train, "--steps", 3)[-1]
        flags = ["--batch", 7, *TWO_WORKERS, "--microbatches", 3, "--weights", self.weights]
        outputs = self.infer(MLP_MODEL, "--data", MLP_DATA, *flags)["output"][2]
        pairs = zip(outputs, read_tensors(MLP_DATA)["labels"][2], strict=True)
        self.assertAlmostEqual(sum((a - b) ** 2 for a, b in pairs) / len(outputs), want, 5)

    def test_a_text_is_cut_into_windows(self):
        done = self.call("infer", TINY_GPT, "--data", self.book, "--save", self.weights)
        self.assertIn("inference with", done.stderr)
        self.assertIn("Inferred 225 rows", done.stdout)
        ((_, shape, logits),) = read_tensors(self.weights).values()
        self.assertEqual(shape, [225, 8, 256])
        # The text repeats after 45 rows. The last row is alone in its batch.
        for first, last in zip(logits[44 * 2048 : 45 * 2048], logits[-2048:], strict=True):
            self.assertAlmostEqual(first, last, 5)

    def test_the_launcher_never_holds_the_weights(self):
        model = ["gpt:layers=10,hidden=512,heads=2,seq=8", "--data", self.book, "--mesh", "1x1"]
        self.call("train", *model, "--optimizer", "sgd", "--steps", 0, "--save", self.weights)
        self.book.write_text(self.book.read_text() * 20)  # So that the job is still running.
        job = self.start("infer", *model, "--weights", self.weights, "--save", "out")
        self.assertTrue(any("inference with" in line for line in job.stderr))  # After loading.
        status = Path(f"/proc/{job.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
        self.assertLess(peak, self.weights.stat().st_size)

    def test_weights_that_the_file_lacks_are_named(self):
        tensors = {"transformer.wpe.weight": ("F32", [8, 16], [0] * 128)}
        flags = ["--weights", write_tensors(self.weights, tensors), "--save", "out"]
        done = self.call("infer", TINY_GPT, "--data", self.book, *flags)
        self.assertIn(f"warning: {self.weights} lacks ", done.stderr)

    def test_a_weights_file_that_does_not_fit_is_refused(self):
        data = write_pairs(self.folder / "data.safetensors", [1])
        model = [write_scaling_model(self.folder), "--data", data, "--batch", 1]
        words = ["infer", *model, "--save", "out", "--weights", self.weights]
        for tensors, cause in [
            ({}, "holds no weights"),
            ({"w": ("F32", [2], [1, 2])}, "'w' is float32[1], not float32[2]"),
            ({"w": ("I32", [1], [1])}, "'w' is float32[1], not int32[1]"),
        ]:
            write_tensors(self.weights, tensors)
            self.assert_refused(words, str(self.weights), cause)
        write_tensors(self.weights, {"w": ("F32", [1], [1])})
        self.weights.write_bytes(self.weights.read_bytes()[:-1])
        self.assert_refused(words, str(self.weights), "truncated")

    def test_what_is_refused(self):
        infer = ["infer", MLP_MODEL, "--data", MLP_DATA, "--batch", 8, "--save"]
        write_tensors(self.weights, {"other": ("F32", [1], [1])})
        self.assert_refused([*infer, "out", "--weights", self.weights], "no weight 'other'")
        self.assert_refused([*infer, self.weights, "--weights", self.weights], "would overwrite")
        self.assert_refused([*infer, "missing/out"], "cannot write")
        self.assert_refused([*infer, "out", "--precision", "fp8"], "bf16")
        self.assert_refused([*infer, "out", "--recompute", "all"], "recompute")
        self.assert_refused([*infer, "out", "--schedule", "zb-h1"], "zero-bubble")
        self.assert_refused([*infer, "out", *MLP_FLAGS[2:]], "--loss")

"""The command `infer`."""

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

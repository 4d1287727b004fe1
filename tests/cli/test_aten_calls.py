"""What PyTorch's calls mean, where their ONNX ops alone say something else. See tests/aten."""

from support import CASES, ProgramTest, read_tensors, write_tensors

ATEN = CASES.parent / "aten"
DEPENDENT_ROWS = [("contrastive", "model"), ("root_of_mean", "model"), ("batch_centered", "mse")]
THREE_ROWS = [0, 1, 1, 0, 2, 3]


class CallsTest(ProgramTest):
    device = []

    def setUp(self):
        super().setUp()
        self.want = read_tensors(ATEN / "calls.safetensors")
        data = write_tensors(self.folder / "data", {"x": ("F32", [1, 1], [0])})
        self.model = [ATEN / "calls.onnx", "--data", data, "--mesh", "1x1", *self.device]

    def assert_close(self, got, sign, floor):
        self.assertGreater(len(got), 40)
        for name, (_, _, values) in got.items():
            with self.subTest(name):
                want = self.want[name][2]
                self.assertEqual(len(values), len(want))
                for a, b in zip(values, want, strict=True):
                    self.assertAlmostEqual(sign * a, b, delta=2e-5 * abs(b) + floor, msg=values)

    def test_values(self):
        self.call("infer", *self.model, "--save", "values")
        values = read_tensors(self.folder / "values")
        del values["loss"]
        self.assert_close(values, 1, floor=1e-12)

    def test_gradients(self):
        flags = ["--loss", "model", "--optimizer", "sgd", "--lr", 2**-20]
        self.call("train", *self.model, *flags, "--save", self.weights)
        self.assert_close(read_tensors(self.weights), -(2**20), floor=2e-6)


class ModelsTest(ProgramTest):
    def rows(self, values, name="data"):
        shape = [len(values) // 2, 2]
        tensors = {"x": ("F32", shape, values), "labels": ("F32", shape, [0] * len(values))}
        return write_tensors(self.folder / name, tensors)

    def words(self, model, values=(0, 1, 1, 0), loss="mse", batch=2):
        flags = ["--data", self.rows(values), "--batch", batch, "--mesh", "1x1"]
        if loss is None:
            return ["infer", ATEN / f"{model}.onnx", *flags, "--save", "outputs"]
        return ["train", ATEN / f"{model}.onnx", *flags, "--loss", loss]

    def test_what_cannot_be_kept_is_refused_with_its_place_and_a_remedy(self):
        for model, *parts in [
            ("instance_norm", "aten.instance_norm at 'layer/", "call eval()"),
            ("frequencies", "'layer/embedding'", "scale_grad_by_freq", "turn it off"),
            ("scatter_mean", "aten.scatter_reduce", "scatter_add"),
        ]:
            with self.subTest(model):
                self.assert_refused(self.words(model), *parts)
                self.assert_refused(self.words(model, loss=None), *parts)

    def test_a_detach_that_the_exporters_optimizer_removed_is_refused_in_training(self):
        self.assert_refused(self.words("optimized_detach"), "aten.detach", "optimize=False")
        self.call(*self.words("optimized_detach", loss=None))

    def test_an_index_out_of_range_is_an_error(self):
        for model in ("scatter", "gather"):
            self.call(*self.words(model))
            for index in (2, -1):
                with self.subTest(model=model, index=index):
                    errors = self.call(*self.words(model, [0, 1, index, 0]), status=2).stderr
                    self.assertIn(f"index {index} is out of range", errors)

    def test_attention_keeps_its_dropout(self):
        words = [*self.words("attention_dropout"), "--lr", 0, "--steps", 6]
        self.assertGreater(len(set(self.losses(*words))), 2)

    def test_a_weight_with_a_gradient_of_zeros_decays(self):
        words = [*self.words("signs"), "--lr", 0.5, "--weight-decay", 1, "--save", self.weights]
        self.call(*words, "--steps", 0)
        before = read_tensors(self.weights)["layer.weight"][2]
        self.call(*words, "--steps", 1)
        self.assertEqual(read_tensors(self.weights)["layer.weight"][2], [w / 2 for w in before])

    def held_out_loss(self, model, loss, values):
        held_out = ["--eval-data", self.rows(values, "held-out"), "--steps", 0]
        return float(self.call(*self.words(model, loss=loss), *held_out).stdout.split()[-1])

    def test_rows_that_depend_on_each_other_end_in_a_batch_of_their_own(self):
        for model, loss in DEPENDENT_ROWS:
            with self.subTest(model):
                whole, short, both = (
                    self.held_out_loss(model, loss, values)
                    for values in (THREE_ROWS[:4], THREE_ROWS[4:], THREE_ROWS)
                )
                self.assertAlmostEqual(both, (2 * whole + short) / 3, delta=2e-4 * both)

    def test_a_saved_plan_refuses_a_short_batch_that_filling_would_change(self):
        for model, loss in DEPENDENT_ROWS:
            with self.subTest(model):
                flags = ["--loss", loss, "--batch", 2, "--mesh", "1x1", "-o", "plan"]
                self.call("compile", ATEN / f"{model}.onnx", *flags)
                data = self.rows(THREE_ROWS)
                words = ["run", "plan", "--data", data, "--eval-data", data]
                self.assert_refused(words, "3 rows", "--eval-batches 1")
                self.call(*words, "--eval-batches", 1)

    def test_inference_gives_a_short_batch_no_other_rows(self):
        outputs = []
        for values in (THREE_ROWS, [7, -9]):  # A lone row is its own mean.
            self.call(*self.words("batch_centered", values, loss=None))
            ((_, _, output),) = read_tensors(self.folder / "outputs").values()
            outputs.append(output[-2:])
        self.assertEqual(*outputs)

    def test_a_short_batch_of_a_plain_mean_has_its_own_loss(self):
        flags = ["--steps", 0, "--eval-data", self.rows([0, 1, 1, 0, 2, 3], "held-out")]
        whole, short = (
            self.call(*self.words("plain_mean", loss="model", batch=batch), *flags).stdout
            for batch in (3, 2)
        )
        self.assertIn("Held-out loss", whole)
        self.assertEqual(short, whole)

"""Bad input gets one message and status 2, and changes no file."""

import resource
import shutil

from support import (
    CASES,
    MLP_DATA,
    MLP_FLAGS,
    MLP_MODEL,
    TINY_GPT,
    ProgramTest,
    read_tensors,
    write_tensors,
)
from tiny_onnx import node, weight, write_external_model, write_model


def train_mlp(model=MLP_MODEL, data=MLP_DATA):
    return ["train", model, "--data", data, *MLP_FLAGS]


class ModelTest(ProgramTest):
    def test_files_that_are_no_model(self):
        whole = MLP_MODEL.read_bytes()
        (self.folder / "cut.onnx").write_bytes(whole[: len(whole) // 2])
        (self.folder / "empty.onnx").touch()
        for model in ["missing.onnx", "cut.onnx", "empty.onnx", self.book, MLP_DATA, self.folder]:
            with self.subTest(model):
                self.assert_refused(train_mlp(model), str(model))

    def test_all_unsupported_ops_are_listed_with_their_nodes(self):
        nodes = [
            node("scale", "Mul", ["x", "w"], "a"),
            node("first_node", "Frobnicate", ["a"], "b"),
            node("second_node", "Defrobnicate", ["b"], "y"),
        ]
        model = write_model(self.folder / "model.onnx", nodes, [weight("w", [1], [1])], [8, 2])
        parts = ["Frobnicate", "first_node", "Defrobnicate", "second_node"]
        self.assert_refused(["compile", model, "--loss", "mse", "-o", "plan"], *parts)

    def test_a_name_in_an_error_cannot_steer_the_terminal(self):
        nodes = [node("a\x1b[2Jb", "Frobnicate", ["x", "w"], "y")]
        model = write_model(self.folder / "model.onnx", nodes, [weight("w", [1], [1])], [8, 2])
        self.assert_refused(["compile", model, "--loss", "mse", "-o", "plan"], r"a\x1b[2Jb")

    def test_a_folded_export(self):
        case = CASES / "gpt2"
        words = ["train", case / "folded.onnx", "--data", case / "data.safetensors", "--batch", 8]
        self.assert_refused(words, "optimize=False")

    def test_plans_that_cannot_run(self):
        model = write_external_model(self.folder)
        self.call("compile", model, *MLP_FLAGS, "--dim", "seq=1", "-o", "plan")
        rows = ("F32", [1, 1, 2], [1, 0])
        data = write_tensors(self.folder / "data.safetensors", {"x": rows, "labels": rows})
        run = ["run", "plan", "--data", data]
        self.assert_refused([*run, "--model", MLP_MODEL], "is not the model that the plan")
        (self.folder / "model.data").write_bytes(b"1234")
        self.assert_refused(run, "model.data is truncated")
        (self.folder / "plan").write_bytes((self.folder / "plan").read_bytes()[:-1])
        self.assert_refused(run, "truncated or damaged")
        self.assert_refused(["explain", model], "not a plan")


class DataTest(ProgramTest):
    def test_files_that_are_no_data(self):
        (self.folder / "cut.safetensors").write_bytes(MLP_DATA.read_bytes()[:-1])
        (self.folder / "rows.csv").write_text("x,labels\n1,2\n")
        self.assert_refused(train_mlp(data="missing.safetensors"), "missing.safetensors")
        self.assert_refused(train_mlp(data="cut.safetensors"), "cut.safetensors", "truncated")
        self.assert_refused(train_mlp(data="rows.csv"), "rows.csv", ".txt")
        self.assert_refused(train_mlp(data=self.book), "book.txt", "tokens")

    def test_missing_and_misshapen_tensors(self):
        tensors = read_tensors(MLP_DATA)
        data = self.folder / "data.safetensors"
        write_tensors(data, {"input": tensors["x"], "labels": tensors["x"]})
        parts = ["'x' is missing", "'labels' has the wrong shape", "'input' float32[16,19]"]
        self.assert_refused(train_mlp(data=data), *parts)
        write_tensors(data, {"x": tensors["labels"], "labels": tensors["labels"]})
        self.assert_refused(train_mlp(data=data), "'x'", "19")

    def test_a_missing_tensor_that_would_bind_a_dimension(self):
        model = write_external_model(self.folder)
        data = write_tensors(self.folder / "data.safetensors", {"X": ("F32", [1, 1, 2], [1, 0])})
        self.assert_refused(train_mlp(model, data), "'x'", "found 'X' [1,1,2]")

    def test_an_index_or_label_out_of_range(self):
        for name, value in [("input_ids", 256), ("labels", 256), ("labels", -1)]:
            tensors = {key: ("I64", [20, 8], [1] * 160) for key in ("input_ids", "labels")}
            tensors[name][2][17 * 8 + 3] = value
            data = write_tensors(self.folder / "data.safetensors", tensors)
            words = ["train", TINY_GPT, "--data", data, "--save", self.weights]
            self.assert_refused(words, f"'{name}', row 17: {value} is out of range")


class FlagTest(ProgramTest):
    def test_malformed_values_name_their_flag(self):
        values = {
            "--mesh": ["2", "2x", "0x1", "2x2x2", "99999x99999"],
            "--stages": ["0", "two", "1.5"],
            "--batch": ["0", "-8", "99999999999999999999"],
            "--steps": ["-1", "1,000"],
            "--lr": ["0,001", "nan", "-1", ""],
            "--seed": ["4294967296"],
            "--schedule": ["zb"],
            "--dim": ["seq", "seq=0", "seq=8"],
            "--precision": ["fp4", "auto"],
            "--momentum": ["1", "-0.1"],
            "--betas": ["0.9", "0.9,1", "0,9,0,95"],
            "--eps": ["0", "2"],
            "--warmup": ["-1", "10%"],
            "--lr-schedule": ["step"],
            "--shard": ["zero2", "data,", "data,auto", "data,tensor,data"],
            "--recompute": ["some"],
            "--meshes": ["2", "1x1,", "0x1", "-1x-1", "99999x99999"],
            "--device": ["tpu"],
            "--network-gbps": ["0", "1e9", "25G"],
            "--device-memory": ["0", "lots"],
        }
        for flag, texts in values.items():
            for text in texts:
                with self.subTest(flag=flag, text=text):
                    self.assert_refused(["train", TINY_GPT, "--data", self.book, flag, text], flag)

    def test_no_flag_is_ignored(self):
        self.assert_refused([*train_mlp(), "--lr", 1, "--lr", 2], "--lr")
        self.assert_refused([*train_mlp(), "--dim", "length=3"], "length")
        self.assert_refused(["compile", TINY_GPT, "-o", "plan", "--lr", 1], "--lr")
        self.assert_refused(["run", "plan", "--data", self.book, "--stages", 2], "--stages")
        self.assert_refused(["trian", TINY_GPT], "trian")

    def test_a_flag_that_cannot_apply_is_refused(self):
        for words, needed in [
            (["--momentum", 0.9], "--optimizer sgd"),
            (["--optimizer", "sgd", "--betas", "0.9,0.95"], "adamw or lamb"),
            (["--optimizer", "sgd", "--eps", 1e-6], "adamw or lamb"),
            (["--no-decay", "nothing"], "matches no weight"),
            (["--eval-every", 5], "--eval-data"),
            (["--eval-batches", 5], "--eval-data"),
            (["--checkpoint-every", 5], "requires --checkpoint"),
            (["--checkpoint-keep", 5], "requires --checkpoint"),
            (["--resume"], "requires --checkpoint"),
        ]:
            with self.subTest(words):
                self.assert_refused([*train_mlp(), *words], needed)

    def test_a_unit_in_a_cluster_file(self):
        for size in ("16GB", "16GiB"):
            (self.folder / "cluster").write_text(f"hosts {{ devices: 1\n memory_gib: {size} }}")
            self.assert_refused([*train_mlp(), "--cluster", "cluster"], "line 2", "takes no unit")

    def test_a_line_of_a_script_with_crlf(self):
        self.assert_refused([*train_mlp(), "--save", "out\r"], "carriage return")

    def test_impossible_layouts(self):
        self.assert_refused([*train_mlp(), "--mesh", "1x2", "--stages", 3], "3 stages")
        self.assert_refused([*train_mlp(), "--microbatches", 9], "microbatches")
        huge = ["--mesh", "200x1", "--shard", "data", "--batch", 200]
        self.assert_refused(["train", TINY_GPT, "--data", self.book, *huge], "at most 128 hosts")

    def test_a_shape_that_overflows(self):
        self.assert_refused(["compile", TINY_GPT, "--batch", 1 << 47, "-o", "plan"], "elements")

    def test_too_few_descriptors(self):
        def limit():
            resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))

        self.assert_refused(train_mlp(), "ulimit -n", preexec_fn=limit)


class OutputTest(ProgramTest):
    def test_an_output_must_not_be_an_input(self):
        model = write_external_model(self.folder)
        compile_model = ["compile", model, *MLP_FLAGS, "--dim", "seq=1", "-o"]
        self.call(*compile_model, "plan")
        data = shutil.copy(MLP_DATA, self.folder)
        (self.folder / "soft").symlink_to(model)
        (self.folder / "hard").hardlink_to(data)
        run = ["run", "plan", "--data", data]
        for flag in ("--save", "--metrics"):
            for target in (
                "./model.onnx",
                "model.data",
                "data.safetensors",
                "plan",
                "soft",
                "hard",
            ):
                with self.subTest(flag=flag, target=target):
                    self.assert_refused([*run, flag, target], flag, "would overwrite")
        self.assert_refused([*run, "--save", "out", "--metrics", "./out"], "would overwrite")
        for target in ("model.onnx", "model.data"):
            self.assert_refused([*compile_model, target], "would overwrite")

    def test_an_unwritable_place_leaves_the_other_output_alone(self):
        self.metrics.write_text("earlier metrics")
        self.weights.write_text("earlier weights")
        for place in ("missing/file", self.folder, "book.txt/file"):
            for outputs in ([place, self.metrics], [self.weights, place]):
                with self.subTest(outputs):
                    flags = ["--save", outputs[0], "--metrics", outputs[1]]
                    self.assert_refused([*train_mlp(), *flags], "cannot write")

    def test_a_place_that_is_too_small(self):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

        self.weights.write_text("earlier weights")
        words = [*train_mlp(), "--save", self.weights]
        self.assert_refused(words, "cannot write", "bytes", preexec_fn=limit)

"""Data files: their formats, their order, and what is refused."""

import os
import struct

from support import (
    CASES,
    TINY_GPT,
    ProgramTest,
    npy_header,
    read_tensors,
    write_pairs,
    write_tensors,
    write_tokens,
)
from tiny_onnx import INT64, constant, node, weight, write_model, write_scaling_model


class TokenTest(ProgramTest):
    def train(self, *data):
        return ["train", TINY_GPT, "--mesh", "1x1", "--steps", 3, "--data", *data]

    def test_tokens_of_every_type_train_as_their_text_does(self):
        want = self.losses(*self.train(self.book))
        types = ["|u1", "|i1", "<u2", ">i2", "<i4", ">u4", "<i8", ">u8"]
        for number, descr in enumerate(types):
            with self.subTest(descr):
                path = self.folder / "tokens.NPY"
                write_tokens(path, self.book.read_bytes(), descr, version=1 + number % 3)
                self.assertEqual(self.losses(*self.train(path)), want)

    def test_line_ends_and_a_byte_order_mark_change_nothing(self):
        text = b"one\ntwo\n\nthree\n" * 20
        self.book.write_bytes(text)
        want = self.losses(*self.train(self.book))
        for mark, end in [(b"", b"\r\n"), (b"\xef\xbb\xbf", b"\r\n"), (b"", b"\r")]:
            self.book.write_bytes(mark + text.replace(b"\n", end))
            self.assertEqual(self.losses(*self.train(self.book)), want)

    def test_line_ends_change_nothing_in_a_text_of_any_size(self):
        text = b"".join(b"%d%s\n" % (line, b"x" * (line % 7)) for line in range(40_000))
        for size in (len(text), 70 << 20):
            losses = []
            for end in (b"\n", b"\r\n"):
                self.book.write_bytes((text * (size // len(text))).replace(b"\n", end))
                losses.append(self.losses(*self.train(self.book), "--shuffle", "--batch", 4096))
            self.assertEqual(*losses)

    def write_rows(self, rows, descr="<i4", fortran=False):
        values = [
            value for line in (zip(*rows, strict=True) if fortran else rows) for value in line
        ]
        raw = struct.pack(f"{descr[0]}{len(values)}{descr[1]}", *values)
        path = self.folder / "rows.npy"
        path.write_bytes(npy_header(descr, (len(rows), len(rows[0])), fortran=fortran) + raw)
        return path

    def test_rows_in_either_order_train_as_safetensors_do(self):
        text = self.book.read_bytes()
        for loss, width in [("next-token", 8), ("cross-entropy", 8), ("cross-entropy", 9)]:
            rows = [list(text[start : start + width]) for start in range(0, 200, 10)]
            tensors = {"input_ids": ("I64", [20, 8], [v for row in rows for v in row[:8]])}
            if loss == "cross-entropy":
                tensors["labels"] = ("I64", [20, 8], [v for row in rows for v in [*row, -100][1:9]])
            flags = ["--loss", loss, "--shuffle"][: 2 + width % 2]
            want = self.losses(*self.train(write_tensors(self.folder / "data", tensors)), *flags)
            for descr, fortran in [("<i4", False), (">i4", True), ("<f4", True)]:
                with self.subTest(loss=loss, width=width, descr=descr):
                    path = self.write_rows(rows, descr, fortran)
                    self.assertEqual(self.losses(*self.train(path), *flags), want)

    def test_a_bin_file_is_uint16_or_is_refused(self):
        want = self.losses(*self.train(self.book))
        path, tokens = self.folder / "train.bin", self.book.read_bytes()
        narrow = struct.pack(f"<{len(tokens)}H", *tokens)
        path.write_bytes(narrow)
        self.assertEqual(self.losses(*self.train(path)), want)
        wide = ["train", TINY_GPT + ",vocab=70000", "--data", path]
        self.assert_refused(wide, "cannot cover a vocabulary of 70000")
        for contents, cause in [
            (struct.pack(f"<{len(tokens)}i", *tokens), "32 or 64 bits"),
            (struct.pack(f"<{len(tokens)}q", *tokens), "32 or 64 bits"),
            (narrow[:-1], "odd number"),
            (b"PK\x03\x04" + narrow, "torch.save"),
            (struct.pack("<i", 20240520) + narrow, "llm.c"),
            (b"", "too short"),
        ]:
            path.write_bytes(contents)
            self.assert_refused(self.train(path), "train.bin", cause)

    def test_bytes_are_not_the_tokens_of_a_model_with_a_larger_vocabulary(self):
        nodes = [node("lookup", "Gather", ["table", "x"], "y")]
        for vocabulary in (256, 257):
            table = weight("table", [vocabulary, 256], [0] * vocabulary * 256)
            path = self.folder / f"{vocabulary}.onnx"
            write_model(path, nodes, [table], [1, 8], [1, 8, 256], input_type=INT64)
        self.call("train", "256.onnx", "--data", self.book, "--steps", 1)
        self.assert_refused(["train", "257.onnx", "--data", self.book], "of 257", "tokenizer")

    def test_a_terabyte_of_tokens_is_not_scanned(self):
        path = self.folder / "tokens.npy"
        path.write_bytes(npy_header("<u2", (1 << 39,)))
        os.truncate(path, path.stat().st_size + (1 << 40))
        flags = ["--loss", "next-token", "--shuffle", "--checkpoint", "saved"]
        self.assertEqual(len(self.losses(*self.train(path), *flags)), 3)

    def test_files_that_are_no_array_of_tokens(self):
        for contents, cause in [
            (b"", "not a .npy file"),
            (b"PK\x03\x04" + bytes(40), ".npz"),
            (npy_header("<c8", (5,)) + bytes(40), "'<c8'"),
            (npy_header("<f4", (10,)) + struct.pack("<10f", *[0.5] * 10), "row 0 has 0.5"),
            (npy_header("<f2", (10,)) + struct.pack("<10e", *[4096] * 10), "up to 2048"),
            (npy_header("|O", (10,)) + bytes(40), "'|O'"),
            (npy_header([("a", "<i4")], (10,)) + bytes(40), "no plain type"),
            (npy_header("<i4", (2, 5)) + bytes(40), "shape [2,5]"),
            (npy_header("<i4", ()) + bytes(4), "shape ()"),
            (npy_header("<i4", (10,), version=4) + bytes(40), "version 4"),
            (npy_header("<i4", (10,))[:20], "truncated"),
            (npy_header("<i4", (11,)) + bytes(40), "10 of its 11 values"),
            (npy_header("<i8", (1 << 46,)), "truncated"),
            (npy_header("<i4", (9,)) + bytes(40), "bytes after"),
            (npy_header("<i4", (8,)) + bytes(32), "it has 8 tokens, and one row takes 9"),
            (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "at most 64"),
        ]:
            with self.subTest(cause):
                (self.folder / "tokens.npy").write_bytes(contents)
                self.assert_refused(self.train("tokens.npy"), "tokens.npy", cause)

    def test_tokens_that_the_model_cannot_take(self):
        for token, cause in [(256, "row 1: 256 is out of range"), (-3, "negative token -3")]:
            path = write_tokens(self.folder / "tokens.npy", [1] * 12 + [token] + [1] * 30, "<i2")
            self.assert_refused(self.train(self.book, path, "--shuffle"), "tokens.npy", cause)


class OrdinaryInputsTest(ProgramTest):
    def test_a_mask_of_floats_that_are_0_or_1(self):
        case = CASES / "llama_left_padded"
        train = ["train", case / "model.onnx", "--batch", 8, "--mesh", "1x1", "--data"]
        want = self.losses(*train, case / "data.safetensors")
        tensors = read_tensors(case / "data.safetensors")
        _, shape, mask = tensors["attention_mask"]
        tensors["attention_mask"] = ("F32", shape, mask)
        self.assertEqual(self.losses(*train, write_tensors(self.folder / "data", tensors)), want)
        mask[shape[1]] = float("-inf")
        path = write_tensors(self.folder / "data", tensors)
        self.assert_refused([*train, path], "'attention_mask' holds floats, and row 1 has -inf")

    def test_dimensions_that_are_all_named_by_a_question_mark_may_differ(self):
        nodes = [node("scale", "Mul", ["x", "w"], "y")]
        model = write_model(self.folder / "m", nodes, [weight("w", [1], [2])], ["?", "?", "?"])
        shape, values = [2, 48, 192], list(range(2 * 48 * 192))
        write_tensors(self.folder / "data", {"x": ("F32", shape, values)})
        by_column = [
            values[(i * 48 + j) * 192 + k] for k in range(192) for j in range(48) for i in (0, 1)
        ]
        header = npy_header("<f4", tuple(shape), fortran=True)
        (self.folder / "data.npy").write_bytes(header + struct.pack(f"<{len(values)}f", *by_column))
        for data in ("data", "data.npy"):
            self.call("infer", model, "--data", data, "--batch", 2, "--save", "outputs")
            got = read_tensors(self.folder / "outputs")["y"]
            self.assertEqual(got, ("F32", shape, [2 * value for value in values]))

    def test_weights_that_are_constant_nodes_split_into_stages(self):
        nodes = [constant(name, [2, 2], [0, 1, 2, 0]) for name in "ab"]
        nodes += [
            node("first", "MatMul", ["x", "a"], "h"),
            node("second", "MatMul", ["h", "b"], "y"),
        ]
        model = write_model(self.folder / "m", nodes, [], ["batch", 2])
        rows = ("F32", [2, 2], [1, 2, 3, 4])
        data = ["--data", write_tensors(self.folder / "data", {"x": rows, "labels": rows})]
        layout = ["--batch", 2, "--mesh", "2x1", "--stages", 2]
        self.call("infer", model, *data, *layout, "--save", "outputs")
        self.assertEqual(read_tensors(self.folder / "outputs")["y"][2], [2, 4, 6, 8])
        self.assert_refused(["train", model, *data, *layout, "--loss", "mse"], "Constant nodes")

    def test_what_is_far_too_large_is_refused_before_the_search(self):
        data = ["--data", self.book]
        self.assert_refused(["train", TINY_GPT, *data, "--batch", 2 * 10**9], "a smaller batch")
        huge = "gpt:layers=1024,hidden=131072,heads=1024"
        self.assert_refused(["train", huge, *data], "state alone takes", "--device-memory")


class OrderTest(ProgramTest):
    """With a rate of 0 and a batch of one row, a step's loss is the square of its row's value."""

    def rows_used(self, *flags):
        model = write_scaling_model(self.folder)
        losses = self.losses("train", model, "--batch", 1, "--loss", "mse", "--lr", 0, *flags)
        return [round(loss**0.5) for loss in losses]

    def test_several_files_follow_each_other(self):
        first = write_pairs(self.folder / "b.safetensors", [1, 2, 3])
        tensors = {name: ("F16", *rest) for name, (_, *rest) in read_tensors(first).items()}
        tensors["x"][2][:] = [4, 5, 6]
        second = write_tensors(self.folder / "a.safetensors", tensors)
        self.assertEqual(self.rows_used("--data", first, second), [1, 2, 3, 4, 5, 6])
        flags = ["--data", second, "--steps", 8, "--data", first]
        self.assertEqual(self.rows_used(*flags), [4, 5, 6, 1, 2, 3, 4, 5])

    def test_each_pass_and_each_seed_has_its_own_order(self):
        rows = list(range(1, 24))
        flags = ["--data", write_pairs(self.folder / "data.safetensors", rows), "--shuffle"]
        used = self.rows_used(*flags, "--steps", 46)
        orders = [used[:23], used[23:], self.rows_used(*flags, "--seed", 1), rows]
        self.assertEqual([sorted(order) for order in orders], [rows] * 4)
        self.assertEqual(len(set(map(tuple, orders))), 4)
        self.assertEqual(self.rows_used(*flags), orders[0])

"""Data files: their formats, their order, and what is refused."""

import os

from support import (
    TINY_GPT,
    ProgramTest,
    npy_header,
    read_tensors,
    write_pairs,
    write_tensors,
    write_tokens,
)
from tiny_onnx import write_scaling_model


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

    def test_a_huge_text_keeps_its_line_ends_and_says_so(self):
        self.book.write_bytes(b"one\r\ntwo\r\n" * 20)
        os.truncate(self.book, 1 << 30)
        self.assertIn("book.txt has CRLF line ends", self.call(*self.train(self.book)).stderr)

    def test_a_terabyte_of_tokens_is_not_scanned(self):
        path = self.folder / "tokens.npy"
        path.write_bytes(npy_header("<u2", (1 << 39,)))
        os.truncate(path, path.stat().st_size + (1 << 40))
        self.assertEqual(
            len(self.losses(*self.train(path), "--shuffle", "--checkpoint", "saved")), 3
        )

    def test_files_that_are_no_flat_array_of_tokens(self):
        for contents, cause in [
            (b"", "not a .npy file"),
            (b"PK\x03\x04" + bytes(40), ".npz"),
            (npy_header("<f4", (10,)) + bytes(40), "'<f4'"),
            (npy_header("|O", (10,)) + bytes(40), "'|O'"),
            (npy_header([("a", "<i4")], (10,)) + bytes(40), "no plain type"),
            (npy_header("<i4", (2, 5)) + bytes(40), "shape (2, 5)"),
            (npy_header("<i4", ()) + bytes(4), "shape ()"),
            (npy_header("<i4", (10,), version=4) + bytes(40), "version 4"),
            (npy_header("<i4", (10,))[:20], "truncated"),
            (npy_header("<i4", (11,)) + bytes(40), "10 of its 11 tokens"),
            (npy_header("<i8", (1 << 62,)), "truncated"),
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

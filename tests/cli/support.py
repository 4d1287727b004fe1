"""Runs the program that $PIPESHARD names, and makes and reads its files."""

import json
import math
import os
import signal
import struct
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

PROGRAM = str(Path(os.environ["PIPESHARD"]).resolve())
CASES = Path(__file__).resolve().parent.parent / "cases"
FORMATS = {"F32": "f", "F64": "d", "F16": "e", "I64": "q", "I32": "i", "U8": "B"}

TINY_GPT = "gpt:layers=2,hidden=16,heads=2,seq=8"
TWO_WORKERS = ["--mesh", "2x1", "--stages", "2"]
MLP_MODEL = CASES / "mlp/model.onnx"
MLP_DATA = CASES / "mlp/data.safetensors"
MLP_FLAGS = ["--batch", "8", "--loss", "mse"]


def write_tensors(path, tensors):
    """`tensors` maps names to (type, shape, values)."""
    header, data = {}, b""
    for name, (dtype, shape, values) in tensors.items():
        raw = struct.pack(f"<{len(values)}{FORMATS[dtype]}", *values)
        offsets = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def read_tensors(path):
    raw = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    header = json.loads(raw[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        layout = f"<{math.prod(entry['shape'])}{FORMATS[entry['dtype']]}"
        values = struct.unpack_from(layout, raw, start + entry["data_offsets"][0])
        tensors[name] = (entry["dtype"], entry["shape"], list(values))
    return tensors


def write_pairs(path, inputs, labels=None):
    """Data for the scaling model. The labels are 0 unless they are given."""
    shape = [len(inputs), 1]
    labels = labels or [0] * len(inputs)
    return write_tensors(path, {"x": ("F32", shape, inputs), "labels": ("F32", shape, labels)})


def npy_header(descr, shape, version=1, fortran=False):
    text = f"{{'descr': {descr!r}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n".encode()
    length = struct.pack("<H" if version == 1 else "<I", len(text))
    return b"\x93NUMPY" + bytes([version, 0]) + length + text


def write_tokens(path, tokens, descr="<u2", version=1):
    order = "big" if descr[0] == ">" else "little"
    raw = b"".join(token.to_bytes(int(descr[2]), order, signed=token < 0) for token in tokens)
    path.write_bytes(npy_header(descr, (len(tokens),), version) + raw)
    return path


def allow_interrupts():
    """A shell starts background jobs, which these tests may be, with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def hanging_at(path):
    """An environment in which reads and writes of files whose path contains `path` never return."""
    return os.environ | {
        "LD_PRELOAD": os.environ["HUNG_STORAGE"],
        "HUNG_PATH": str(path),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }


def read_metrics(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"still waiting after {seconds} s")
        time.sleep(0.01)


def live_processes():
    """The parent of every process that has not ended."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
        except OSError:
            continue
        if state != "Z":
            parents[int(path.parent.name)] = int(parent)
    return parents


def command_line(words):
    return [PROGRAM, *map(str, words)]


class ProgramTest(unittest.TestCase):
    """Each test runs in a new folder, which holds book.txt."""

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.book = self.folder / "book.txt"
        self.book.write_text("the quick brown fox jumps over the lazy dog. " * 40)
        self.metrics = self.folder / "metrics.jsonl"
        self.weights = self.folder / "weights.safetensors"

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def call(self, *words, status=0, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.folder, "text": True, "timeout": 120, **streams, **options}
        done = subprocess.run(command_line(words), check=False, **options)
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def start(self, *words, enter=(), **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.folder, "text": True, **streams, **options}
        process = self.enterContext(subprocess.Popen([*enter, *command_line(words)], **options))
        self.addCleanup(process.kill)
        return process

    def losses(self, *words):
        self.call(*words, "--metrics", self.metrics)
        return [step["loss"] for step in read_metrics(self.metrics)]

    def steps_taken(self):
        return self.metrics.read_text().count("\n") if self.metrics.exists() else 0

    def plan(self, *words):
        """Compiles to the file `plan`, and returns its explanation."""
        self.call("compile", *words, "-o", "plan")
        return json.loads(self.call("explain", "plan", "--json").stdout)

    def assert_refused(self, words, *parts, **options):
        """Status 2, one message that holds every part, and no file changed."""
        before = self.files()
        done = self.call(*words, status=2, **options)
        self.assertEqual(done.stdout, "")
        self.assertRegex(done.stderr, r"\Aerror: ")
        self.assertEqual(done.stderr.count("error: "), 1)
        for part in parts:
            self.assertIn(part, done.stderr)
        self.assertEqual(self.files(), before)

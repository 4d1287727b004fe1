"""Training with 8-bit products: real models, checkpoints and the trace."""

import json

from support import CASES, TINY_GPT, ProgramTest

ZERO1 = ["--mesh", "2x1", "--stages", "1", "--shard", "zero1"]
PIPELINED = ["--mesh", "2x2", "--stages", "2"]


def overlap(a, b):
    return a["pid"] == b["pid"] and a["ts"] < b["ts"] + b["dur"] and b["ts"] < a["ts"] + a["dur"]


class Float8Test(ProgramTest):
    def train(self, *words):
        flags = ["--data", self.book, "--batch", "8", "--precision", "fp8"]
        return self.losses("train", TINY_GPT, *flags, *words)

    def test_the_cases_follow_pytorch_within_rounding(self):
        for path in sorted(CASES.glob("*/case.json")):
            case = json.loads(path.read_text())
            run = case["runs"]["adamw"]
            flags = [f"--{key}={value}" for key, value in (case["flags"] | run["flags"]).items()]
            model = [path.parent / "model.onnx", "--data", path.parent / "data.safetensors"]
            with self.subTest(path.parent.name):
                losses = self.losses("train", *model, *flags, *PIPELINED, "--precision", "fp8")
                for loss, exact in zip(losses, run["loss"], strict=True):
                    self.assertAlmostEqual(loss / exact, 1, delta=2**-4)

    def test_scales_move_with_a_checkpoint(self):
        # With a rate of 0 only the scales change, so only they tell a resumed step from a first.
        unbroken = self.train("--lr", "0", "--steps", "4", *ZERO1)
        resume = ["--lr", "0", "--checkpoint", "saved", "--resume"]
        self.train(*resume, "--steps", "2", *ZERO1)
        self.assertEqual(self.train(*resume, "--steps", "3", *ZERO1), unbroken[:3])
        # A cut between stages adds a rounding, so the moved step meets a run with the same cut.
        layout = ["--steps", "4", *PIPELINED, "--shard", "data"]
        moved = self.train(*resume, *layout)
        self.assertAlmostEqual(moved[3], self.train("--lr", "0", *layout)[3], delta=1e-5)

    def test_a_trace_shows_amax_reduced_beside_the_weights_and_the_gradients(self):
        self.train(*ZERO1, "--steps", "3", "--trace", "trace.json")
        events = json.loads((self.folder / "trace.json").read_text())["traceEvents"]
        spans = [event for event in events if event["ph"] == "X" and event["cat"] != "wait"]
        reductions = [span for span in spans if span["args"].get("task") == "reduce amax"]
        self.assertEqual(len(reductions), 2 * 2 * 3)
        streams = {span["tid"] for span in reductions}
        others = [span for span in spans if span["tid"] in streams and span not in reductions]
        # The weights of nine products, and then their inputs and gradients.
        self.assertEqual(
            sorted((span["name"], span["args"]["bytes"]) for span in others),
            [("all-reduce", 4 * 9)] * 6 + [("all-reduce", 4 * 2 * 9)] * 6,
        )
        for task in ("gather weights", "sum gradients"):
            buckets = [span for span in spans if span["args"].get("task") == task]
            self.assertTrue(any(overlap(a, b) for a in reductions for b in buckets), task)

"""The demo in 16 and 8 bits, and what a trace shows of the reduction of amax values."""

import json
import shutil
import statistics

from support import CASES, TINY_GPT, ProgramTest

DEMO = """gpt:layers=2,hidden=128,heads=4,seq=64,vocab=256 --data demo.txt --mesh 2x1 --stages 2
    --microbatches 4 --batch 32 --optimizer adamw --lr 3e-3 --steps 200""".split()


class PrecisionTest(ProgramTest):
    def test_the_demo_ends_near_the_loss_of_float32(self):
        shutil.copy(CASES.parent.parent / "LICENSE", self.folder / "demo.txt")
        losses = {p: self.losses("train", *DEMO, "--precision", p) for p in ("fp32", "bf16", "fp8")}
        # One batch's loss is noisy.
        ends = {precision: statistics.mean(steps[-10:]) for precision, steps in losses.items()}
        self.assertLess(ends["fp32"], losses["fp32"][0] / 2)
        self.assertEqual(len(set(ends.values())), 3)
        self.assertAlmostEqual(ends["bf16"] / ends["fp32"], 1, delta=0.02)
        self.assertAlmostEqual(ends["fp8"] / ends["fp32"], 1, delta=0.05)

    def test_a_trace_shows_one_reduction_of_amax_on_its_own_stream(self):
        flags = "--mesh 2x1 --stages 1 --shard zero1 --batch 8 --steps 3 --precision fp8".split()
        self.call("train", TINY_GPT, "--data", self.book, *flags, "--trace", "trace.json")
        events = json.loads((self.folder / "trace.json").read_text())["traceEvents"]
        spans = [event for event in events if event["ph"] == "X" and event["cat"] != "wait"]
        reductions = [span for span in spans if span["args"].get("task") == "reduce amax"]
        self.assertEqual(len(reductions), 2 * 3)
        streams = {span["tid"] for span in reductions}
        others = [span for span in spans if span["tid"] in streams and span not in reductions]
        # Three tensors for each of nine products.
        self.assertEqual(
            [(span["name"], span["args"]["bytes"]) for span in others],
            [("all-reduce", 4 * 3 * 9)] * len(reductions),
        )

"""Batch norm, buffers and Muon through the program, from files that PyTorch exports."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

ROWS, STEPS = 8, 3
LAYOUTS = [
    "--mesh 1x1",
    "--mesh 2x1 --stages 1 --shard data",
    "--mesh 2x1 --stages 2 --recompute all",
]


class Centered(nn.Module):
    def __init__(self, reads_update):
        super().__init__()
        self.reads_update = reads_update
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 2)
        self.register_buffer("center", torch.zeros(6))

    def forward(self, x):
        hidden = self.first(x).tanh()
        before = self.center.clone()
        self.center.mul_(0.5).add_(0.5 * hidden.detach().mean(0))
        return self.last(hidden - (self.center if self.reads_update else before))


def normed():
    return nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6, momentum=0.3), nn.Tanh(), nn.Linear(6, 2)
    )


class StateUpdatesTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.x, self.labels = torch.randn(ROWS, 4), torch.randn(ROWS, 2)
        save_file({"x": self.x, "labels": self.labels}, self.folder / "data")

    def export(self, model, **options):
        path = self.folder / "model.onnx"
        torch.onnx.export(model, (self.x,), path, input_names=["x"], **options)

    def export_with_rows(self, model):
        rows = ({0: torch.export.Dim("batch")},)
        self.export(model.train(), dynamic_shapes=rows, optimize=False, verbose=False)

    def call(self, flags):
        words = f"train model.onnx --data data --batch {ROWS} --loss mse --steps {STEPS} {flags}"
        command = [Path(os.environ["PIPESHARD"]).resolve(), *words.split(), "--save", "weights"]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def train(self, flags):
        done = self.call(flags)
        self.assertEqual(done.returncode, 0, done.stderr)
        return load_file(self.folder / "weights")

    def train_eagerly(self, model, *optimizers):
        for _ in range(STEPS):
            model.zero_grad()
            F.mse_loss(model(self.x), self.labels).backward()
            for optimizer in optimizers:
                optimizer.step()
        return model.state_dict()

    def check(self, model, layouts=LAYOUTS):
        want = self.train_eagerly(model, torch.optim.SGD(model.parameters(), lr=0.1))
        want.pop("1.num_batches_tracked", None)  # The file lacks it.
        for layout in layouts:
            with self.subTest(layout):
                got = self.train(f"--optimizer sgd --lr 0.1 {layout}")
                torch.testing.assert_close({name: got[name] for name in want}, want)

    def test_batch_norm_takes_the_whole_batch_and_keeps_its_statistics(self):
        model = normed()
        self.export_with_rows(model)
        self.check(model)

    def test_the_older_exporters_batch_norm(self):
        model = normed()
        mode = torch.onnx.TrainingMode.TRAINING
        self.export(model, dynamo=False, training=mode, do_constant_folding=False)
        self.check(model, LAYOUTS[:1])

    def test_a_buffer_is_updated_once_a_step(self):
        model = Centered(reads_update=True)
        self.export_with_rows(model)
        self.check(model)

    def test_an_update_that_the_exporter_has_dropped_is_refused(self):
        self.export_with_rows(Centered(reads_update=False))
        self.assertIn("updates 'center' in place, and the file does not", self.call("").stderr)

    def test_evaluation_takes_the_running_statistics(self):
        model = normed()
        self.export_with_rows(model)
        weights = self.train("--mesh 1x1 --eval-data data --metrics metrics")
        model.load_state_dict(model.state_dict() | weights)
        last = json.loads((self.folder / "metrics").read_text().splitlines()[-1])
        want = F.mse_loss(model.eval()(self.x), self.labels).item()
        self.assertAlmostEqual(last["eval_loss"], want, delta=1e-5)

    def test_muon_takes_the_matrices_and_adamw_the_rest(self):
        model = nn.Sequential(
            nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2)
        )
        self.export_with_rows(model)
        hidden = [model[0].weight, model[2].weight]
        rest = [p for p in model.parameters() if all(p is not each for each in hidden)]
        numbers = {"lr": 0.02, "weight_decay": 0.1}
        muon = torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw", **numbers)
        want = self.train_eagerly(model, muon, torch.optim.AdamW(rest, **numbers))
        for layout in LAYOUTS:
            with self.subTest(layout):
                got = self.train(f"--optimizer muon --lr 0.02 --weight-decay 0.1 {layout}")
                torch.testing.assert_close(got, dict(want), atol=1e-3, rtol=0)

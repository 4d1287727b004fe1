"""scripts/export_hf.py, from a folder to saved weights.

With the packages of tests/requirements.txt:

PIPESHARD=build/bin/pipeshard python -m unittest discover -s tests/export
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import onnx
import torch
import transformers as hf
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
import export_hf  # noqa: E402

SIZES = {"vocab_size": 61, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LAYOUT = "--batch 4 --mesh 2x1 --stages 2 --microbatches 2"


class ExportTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.data = {"input_ids": torch.randint(61, (4, 8)), "labels": torch.randint(61, (4, 8))}
        self.data["labels"][0, 3:] = -100

    def export(self, flags="--seq 8"):
        errors = io.StringIO()
        with (
            mock.patch("sys.argv", ["export_hf.py", str(self.folder), *flags.split()]),
            contextlib.redirect_stderr(errors),
        ):
            return export_hf.main(), errors.getvalue()

    def train(self, flags):
        save_file(self.data, self.folder / "data")
        words = f"train model.onnx --data data --metrics metrics --optimizer sgd {LAYOUT} {flags}"
        command = [Path(os.environ["PIPESHARD"]).resolve(), *words.split()]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def losses(self, flags):
        done = self.train(flags)
        self.assertEqual(done.returncode, 0, done.stderr)
        lines = (self.folder / "metrics").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    def check_training(self, model, loss):
        onnx.checker.check_model(self.folder / "model.onnx")
        (self.folder / "tuned").mkdir()
        losses = self.losses(f"--loss {loss} --lr 0.1 --steps 3 --save tuned/model.safetensors")
        self.assertEqual(len(losses), 3)
        optimizer = torch.optim.SGD(model.float().eval().parameters(), lr=0.1)
        for ours in losses:
            optimizer.zero_grad()
            theirs = model(**self.data).loss
            theirs.backward()
            optimizer.step()
            self.assertAlmostEqual(ours, theirs.item(), delta=1e-4)
        tuned, report = type(model).from_pretrained(self.folder / "tuned", output_loading_info=True)
        self.assertFalse(any(report.values()), report)
        return tuned

    def gpt2(self):
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, n_positions=8))
        model.save_pretrained(self.folder)
        return model

    def test_a_sharded_tied_bf16_llama_trains_on_its_own_loss(self):
        model = hf.LlamaForCausalLM(
            hf.LlamaConfig(**SIZES, intermediate_size=24, tie_word_embeddings=True)
        )
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
        model.save_pretrained(self.folder, max_shard_size="4KB")
        self.assertEqual(self.export("--seq 8 --labels")[0], 0)
        tuned = self.check_training(model, "model")
        torch.testing.assert_close(tuned.state_dict(), model.state_dict())

    def test_gpt2_without_its_prefix(self):
        model = self.gpt2()
        save_file(model.transformer.state_dict(), self.folder / "model.safetensors")
        self.assertEqual(self.export()[0], 0)
        tuned = self.check_training(model, "next-token")
        torch.testing.assert_close(tuned.state_dict(), model.state_dict())

    def test_a_classifier_with_padding(self):
        config = hf.BertConfig(**SIZES, intermediate_size=24, num_labels=3)
        model = hf.BertForSequenceClassification(config)
        model.save_pretrained(self.folder)
        self.data["labels"] = torch.tensor([0, 2, 1, 2])
        self.data["attention_mask"] = torch.ones(4, 8, dtype=torch.long).tril(4)
        self.data["input_ids"][:, 1] = config.pad_token_id
        self.assertEqual(self.export("--seq 8 --attention-mask --labels")[0], 0)
        self.check_training(model, "model")

    def test_dropout_follows_the_seed_and_the_step(self):
        self.gpt2()
        self.assertEqual(self.export("--seq 8 --labels --dropout")[0], 0)
        runs = [self.losses(f"--loss model --lr 0 --steps 2 --seed {seed}") for seed in (1, 1, 2)]
        self.assertEqual(runs[0], runs[1])
        self.assertEqual(len({*runs[0], *runs[2]}), 4)

    def test_a_model_without_weights_does_not_run_when_they_arrive(self):
        self.gpt2()
        weights = (self.folder / "model.safetensors").rename(self.folder / "away")
        status, errors = self.export()
        self.assertEqual(status, 0)
        self.assertIn("can be compiled but not run", errors)
        weights.rename(self.folder / "model.safetensors")
        self.assertIn(export_hf.NO_FILE, self.train("--loss next-token").stderr)

    def test_bad_folders_are_refused(self):
        def assert_refused(part, flags="--seq 8"):
            status, errors = self.export(flags)
            self.assertEqual(status, 2)
            self.assertIn(part, errors)
            self.assertFalse((self.folder / "model.onnx").exists())

        assert_refused("config.json does not exist")
        self.gpt2()
        assert_refused("the model's 8 positions", "--seq 9")
        weights = self.folder / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-1])
        assert_refused("cut short")
        save_file({"other": torch.zeros(1)}, weights)
        assert_refused("the checkpoint has no tensor")
        weights.rename(self.folder / "pytorch_model.bin")
        assert_refused(".bin files")
        (self.folder / "config.json").write_text("{")
        assert_refused("is not JSON")

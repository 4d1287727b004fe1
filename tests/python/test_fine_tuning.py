"""Frozen weights, Muon, checkpoints in the background, and what is refused by name."""

import collections
import contextlib
import json
import logging
import os
import re
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from support import DATA, ONE, PIPELINE, TestCase, adamw, eager_step, kill_a_worker, plan_for, rows
from torch import nn

import pipeshard

TENSOR = dict(mesh="1x2", stages=1, shard="tensor")


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.body = nn.Embedding(3, 64), nn.Linear(64, 512)
        self.norm, self.head = nn.LayerNorm([2, 256]), nn.Linear(512, 3)
        self.requires_grad_(False).bfloat16()
        self.adapter = nn.Linear(6, 64)

    def forward(self, x):
        hidden = self.body(self.adapter(x) + self.table((x[:, 0] > 0).long()))
        return self.head(self.norm(hidden.unflatten(1, (2, 256))).flatten(1))


def wide(width=1024):
    """With AdamW's state, it is large enough to be written in the background."""
    torch.manual_seed(0)
    layers = [nn.Linear(6, width), nn.Linear(width, width), nn.Linear(width, 3)]
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def trained(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)


class FolderTestCase(TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory())) / "run"


class FrozenTest(FolderTestCase):
    def test_they_keep_16_bits_and_the_results_of_float32(self):
        for layout in (ONE, PIPELINE, DATA, TENSOR):
            with self.subTest(**layout):
                ours, theirs = Adapted(), Adapted().float()
                reference = trained(theirs)
                with plan_for(ours, trained(ours), layout=layout).launch() as job:
                    for batch in rows(8, 5):
                        self.assert_same(job.step(batch).loss, eager_step(theirs, reference, batch))
                    self.assert_same(job.forward((batch["x"],)), theirs(batch["x"]))
                self.assertEqual(ours.body.weight.dtype, torch.bfloat16)

    def test_the_plan_has_no_wider_copy(self):
        model = Adapted()
        for precision in ("fp32", "bf16"):
            mesh = plan_for(model, trained(model), precision=precision).summary()["meshes"][0]
            self.assertLess(mesh["weight_bytes"], 1.1 * sum(p.nbytes for p in model.parameters()))
            self.assertLess(mesh["memory_bytes"]["gradients"], model.body.weight.nbytes / 4)

    def test_checkpoints_share_them_until_the_script_changes_one(self):
        model, batch = Adapted(), rows(8)[0]
        with plan_for(model, trained(model)).launch(checkpoint=self.folder) as job:
            paths = []
            for step in range(3):
                job.step(batch)
                if step == 2:
                    model.body.weight.mul_(2)
                paths.append(job.save_checkpoint())
            loss = job.evaluate(batch).loss
        first, second, third = (path / "host-0-frozen.safetensors" for path in paths)
        self.assertTrue(first.samefile(second))
        self.assertFalse(second.samefile(third))
        shutil.rmtree(paths[0])
        model = Adapted()
        plan = plan_for(model, trained(model), layout=PIPELINE)
        with plan.launch(checkpoint=self.folder, resume=True) as job:
            self.assert_same(job.evaluate(batch).loss, loss)


class MuonTest(FolderTestCase):
    @staticmethod
    def model():
        torch.manual_seed(0)
        sizes = [(6, 16), *[(16, 16)] * 5, (16, 3)]
        return nn.Sequential(*(nn.Linear(*size, bias=False) for size in sizes))

    @staticmethod
    def muon(model):
        return torch.optim.Muon(
            model.parameters(), 0.02, nesterov=False, adjust_lr_fn="match_rms_adamw"
        )

    def test_steps_and_state_are_pytorchs(self):
        ours, theirs = self.model(), self.model()
        optimizer, reference = self.muon(ours), self.muon(theirs)
        for batch, layout in zip(rows(64, 64), (dict(mesh="1x4", meshes="2x2"), DATA), strict=True):
            with plan_for(ours, optimizer, layout=layout, batch=batch).launch() as job:
                job.step(batch)
            eager_step(theirs, reference, batch)
        for got, wanted, first in zip(
            *(m.parameters() for m in (ours, theirs, self.model())), strict=True
        ):
            self.assertLess((got - wanted).norm(), 0.05 * (wanted - first).norm())
        self.assert_same(optimizer.state_dict()["state"], reference.state_dict()["state"], 1e-3)

    def test_each_device_takes_its_share_of_the_matrices(self):
        model, trace = self.model(), self.folder.with_name("trace.json")
        plan = plan_for(model, self.muon(model), layout=DATA)
        with plan.launch(trace=trace, trace_kernels=True) as job:
            job.step(rows(8)[0])
        matrices = collections.Counter()
        for event in json.loads(trace.read_text())["traceEvents"]:
            stack = re.match(r"bfloat16\[(\d+),", event.get("args", {}).get("inputs", ""))
            if event["name"] == "matmul" and stack:
                matrices[event["pid"], event["tid"]] += int(stack[1])
        products = 15  # Five steps of three.
        self.assertEqual(sorted(matrices.values()), [2 * products, 5 * products])


class BackgroundTest(FolderTestCase):
    def test_a_checkpoint_has_its_own_step(self):
        model, theirs, batches = wide(), wide(), rows(8, 8, 8)
        job = plan_for(model, adamw(model), layout=DATA).launch(
            checkpoint=self.folder, checkpoint_every=2
        )
        losses = [job.step(batch).loss for batch in batches]
        job.close()
        shutil.rmtree(self.folder / "step-00000003")
        with plan_for(theirs, adamw(theirs)).launch(checkpoint=self.folder, resume=True) as job:
            self.assertEqual(job.steps_done, 2)
            self.assert_same(job.step(batches[2]).loss, losses[2])

    def test_an_error_before_the_schedulers_step_shifts_no_rate(self):
        rates = []
        for failing in (3, None):
            model = wide(8)
            optimizer = torch.optim.SGD(model.parameters(), lr=1)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            options = dict(checkpoint=self.folder, resume=True, stateful={"rate": scheduler})
            with contextlib.suppress(KeyError), plan_for(model, optimizer).launch(**options) as job:
                for batch in job.batches(rows(*[8] * 5)):
                    rates.append(optimizer.param_groups[0]["lr"])
                    if job.step(batch).step == failing:
                        raise KeyError
                    scheduler.step()
        self.assertEqual(rates, [0.5**n for n in range(5)])

    def test_a_failed_write_is_told_and_training_goes_on(self):
        model, batch = wide(), rows(8)[0]
        plan = plan_for(model, adamw(model))
        with plan.launch(checkpoint=self.folder, checkpoint_every=1) as job:
            (self.folder / "step-00000001").touch()  # No folder can take its name.
            with self.assertLogs("pipeshard", logging.WARNING) as logs:
                for _ in range(3):
                    job.step(batch)
            os.remove(self.folder / "step-00000001")
        self.assertRegex(logs.output[0], "checkpoint of step 1 was not saved: cannot rename")
        self.assertEqual(
            sorted(p.name for p in self.folder.glob("step-*")), ["step-00000002", "step-00000003"]
        )

    def test_without_room_for_a_snapshot_steps_wait(self):
        model = wide()
        need = plan_for(model, adamw(model), microbatches=1).summary()["meshes"][0]
        room = need["peak_bytes"] + need["snapshot_bytes"] // 2
        plan = plan_for(model, adamw(model), microbatches=1, device_memory=room)
        with plan.launch(checkpoint=self.folder, checkpoint_every=1) as job:
            job.step(rows(8)[0])
            with self.assertLogs("pipeshard") as logs:
                job.step(rows(8)[0])
            self.assertTrue((self.folder / "step-00000001").is_dir())
        self.assertIn("no snapshot fits", logs.output[0])

    def test_replay_hides_restarts(self):
        ours, theirs = wide(), wide()
        optimizers = adamw(ours), adamw(theirs)
        plan = plan_for(ours, optimizers[0], layout=PIPELINE)
        options = dict(checkpoint=self.folder, checkpoint_every=3, max_restarts=3, replay=True)
        with plan.launch(**options) as job, self.assertLogs("pipeshard", logging.WARNING):
            for step, batch in enumerate(rows(*[8] * 8), 1):
                for optimizer in optimizers:
                    optimizer.param_groups[0]["lr"] = 1e-4 * step
                result = job.step(batch)
                self.assertEqual(result.step, step)
                self.assert_same(result.loss, eager_step(theirs, optimizers[1], batch), 1e-3)
                if step == 5:
                    for model in (ours, theirs):
                        nn.init.constant_(model[4].bias[:1], 2.0)
                if step in (2, 4, 6):
                    kill_a_worker()


class VisionLanguageTest(TestCase):
    def llava(self):
        torch.manual_seed(0)
        sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
            text_config=transformers.LlamaConfig(vocab_size=20, use_cache=False, **sizes),
            image_token_id=0,
        )
        return transformers.LlavaForConditionalGeneration(config).train()

    def batch(self, *images_in_rows):
        tokens = torch.randint(1, 20, (len(images_in_rows), 12))
        for row, images in enumerate(images_in_rows):
            tokens[row, row : row + 4 * images] = 0
        labels = tokens.masked_fill(tokens == 0, -100)
        return dict(
            input_ids=tokens, labels=labels, pixel_values=torch.randn(sum(images_in_rows), 3, 8, 8)
        )

    def test_rows_have_any_number_of_images(self):
        batches = [self.batch(1, 1, 1, 1), self.batch(2, 0, 1, 0)]
        self.assert_trains_alike(
            lambda model, batch: model(**batch).loss,
            batches,
            PIPELINE | dict(microbatches=None),
            self.llava,
        )


class RefusalsTest(TestCase):
    def test_quantized_bases_and_other_optimizers(self):
        model = wide(8)
        model[2].weight.quant_state = object()
        with self.assertRaises(pipeshard.UnsupportedError) as caught:
            plan_for(model, torch.optim.Adafactor(model.parameters()))
        self.assertRegex(str(caught.exception), "(?s)Adafactor is not supported.*quantized, at '2'")

"""Rows that depend on each other, and state that the model itself updates."""

import copy
import tempfile

import torch
import torch.nn.functional as F
from support import DATA, ONE, PIPELINE, TestCase, classify, eager_step, mlp, plan_for, rows, sgd
from torch import nn

import pipeshard

RECOMPUTED = dict(mesh="2x2", stages=2, microbatches=3, shard="zero3", recompute="all")
INTERLEAVED = dict(mesh="2x1", stages=4, microbatches=4, schedule="interleaved")
ONE_MICROBATCH = dict(mesh="2x2", stages=2, microbatches=1, shard="data")


def with_temperature():
    model = mlp()
    model.register_parameter("temperature", nn.Parameter(torch.tensor(0.7)))
    return model


def supervised_contrastive(model, batch):
    z = F.normalize(model(batch["x"]), dim=-1)
    ids = (
        batch["y"] * (1 << 45) + 1 - 2 * batch["y"]
    )  # No float32 tells these from their neighbours.
    same = ids[:, None] == ids[None, :]
    return -((z @ z.T * model.temperature.exp()).log_softmax(-1) * same).sum() / same.sum()


def root_of_mean(model, batch):
    return classify(model, batch).sqrt()


def pairs_and_rows(model, batch):
    logits = model(batch["x"])
    scores = logits.log_softmax(-1).gather(1, batch["y"][:, None])[:, 0]
    chosen, rejected = scores.chunk(2)
    return -F.logsigmoid(chosen - rejected).mean() + F.cross_entropy(logits, batch["y"])


def largest_loss(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none").amax()


def mixed_inputs(model, batch):
    return F.cross_entropy(model(0.7 * batch["x"] + 0.3 * batch["x"].flip(0)), batch["y"])


def normed():
    model = mlp()
    return nn.Sequential(model[0], nn.BatchNorm1d(8), *model[1:3], nn.BatchNorm1d(8), *model[3:])


class Momentum(nn.Module):
    """MoCo: a frozen encoder that follows the other, and a queue of its keys."""

    def __init__(self):
        super().__init__()
        self.query = mlp()
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", torch.randn(20, 3))
        self.register_buffer("seen", torch.tensor(0), persistent=False)

    def forward(self, x):
        with torch.no_grad():
            for own, other in zip(self.key.parameters(), self.query.parameters(), strict=True):
                own.data = 0.5 * own.data + 0.5 * other.data
            keys = self.key(x.flip(1))
        queries = self.query(x)
        logits = torch.cat([(queries * keys).sum(1, True), queries @ self.queue.T], 1)
        self.queue = torch.cat([keys, self.queue])[:20]
        self.seen += (x[:, 0] > 0).sum()
        return -logits.log_softmax(-1)[:, 0].mean() * (1 + 0.01 * self.seen)


def own_loss(model, batch):
    return model(batch["x"])


class JoinTest(TestCase):
    def test_losses_over_all_rows(self):
        losses = [supervised_contrastive, root_of_mean, pairs_and_rows, largest_loss, mixed_inputs]
        for loss in losses:
            for layout in (RECOMPUTED, INTERLEAVED, ONE_MICROBATCH):
                with self.subTest(loss=loss.__name__, **layout):
                    self.assert_trains_alike(loss, rows(8, 6), layout, with_temperature)

    def test_many_microbatches_recompute(self):
        model = with_temperature()
        plan = plan_for(model, sgd(model), supervised_contrastive, microbatches=4)
        self.assertEqual(plan.summary()["schedule"], "gpipe")
        self.assertGreater(plan.summary()["stages"][0]["recomputed_layers"], 0)
        self.assertIn("All forward passes come first", plan.explain())

    def test_flags_against_a_join_are_refused(self):
        model = with_temperature()
        with self.assertRaisesRegex(ValueError, "all forward passes must come first"):
            plan_for(model, sgd(model), supervised_contrastive, PIPELINE, schedule="1f1b")
        model = normed()
        with self.assertRaisesRegex(ValueError, "2 microbatches.*'1/batch_norm' sums over them"):
            plan_for(model, sgd(model), layout=PIPELINE)


class BuffersTest(TestCase):
    def test_statistics_move_once_for_each_batch(self):
        ours, theirs = normed(), normed()
        first, second, held_out = rows(8, 5, 4)
        layout = ONE_MICROBATCH | dict(recompute="all")
        with plan_for(ours, sgd(ours), layout=layout).launch() as job:
            job.check(first)
            for batches in ([first], [first, second]):
                self.assert_same(job.step(*batches).loss, eager_step(theirs, sgd(theirs), *batches))
            self.assert_same(job.evaluate(held_out).loss, classify(theirs.eval(), held_out).item())
        self.assert_same(ours, theirs)
        self.assertEqual(ours[1].num_batches_tracked, 3)

    def test_assignments_and_frozen_weights_that_follow(self):
        for layout in (ONE, PIPELINE, DATA):
            with self.subTest(**layout):
                self.assert_trains_alike(own_loss, rows(8, 8, 6), layout, Momentum)

    def test_they_are_in_checkpoints(self):
        folder, batches = self.enterContext(tempfile.TemporaryDirectory()), rows(8, 8)
        theirs = Momentum()
        for batch, layout in zip(batches, (DATA, PIPELINE), strict=True):
            ours = Momentum()
            plan = plan_for(ours, sgd(ours), own_loss, layout)
            with plan.launch(checkpoint=folder, resume=True) as job:
                job.step(batch)
            eager_step(theirs, sgd(theirs), batch, loss=own_loss)
        self.assert_same(ours, theirs)
        self.assertEqual(ours.seen, theirs.seen)

    def test_a_bad_batch_leaves_them_finite(self):
        model, batch = normed(), rows(8)[0]
        batch["x"][0, 0] = torch.nan
        with plan_for(model, sgd(model)).launch() as job, self.assertLogs("pipeshard"):
            self.assertTrue(job.step(batch).skipped)
        self.assert_same(model[1].running_var, torch.ones(8))

    def test_updates_outside_a_training_pass_are_refused(self):
        model = Momentum()
        with plan_for(model, sgd(model), own_loss).launch() as job:
            self.assertRaisesRegex(ValueError, "only a training step", job.evaluate, rows(8)[0])

        def counts_gradients(model, batch):
            logits = model(batch["x"])
            logits.register_hook(lambda g: g * model.total.add_(g.abs().sum()))
            return F.cross_entropy(logits, batch["y"])

        model = mlp()
        model.register_buffer("total", torch.ones(()))
        with self.assertRaisesRegex(pipeshard.UnsupportedError, "a backward pass changes a buffer"):
            plan_for(model, sgd(model), counts_gradients)

"""Batches are padded only where that changes nothing."""

import torch
import torch.nn.functional as F
from support import PIPELINE, TestCase, eager_step, plan_for, sgd
from torch import nn
from zoo import models

from pipeshard.batch import FlatBatch
from pipeshard.plan import state_of
from pipeshard.tracing.padding import rounded_up
from pipeshard.workload import Workload


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.places, self.head = (
            nn.Embedding(9, 4),
            nn.Embedding(40, 4),
            nn.Linear(4, 9),
        )
        self.few_places = nn.Embedding(12, 4)

    def forward(self, batch, mix=lambda h, batch: h):
        ids = batch["ids"]
        return self.head(mix(self.tokens(ids) + self.places(torch.arange(ids.shape[1])), batch))


def tokens(length):
    ids = torch.randint(1, 9, (3, length), generator=torch.Generator().manual_seed(length))
    return {"ids": ids, "mask": (ids > 2).long(), "labels": ids.flip(1)}


def tagging(mix):
    return lambda m, b: F.cross_entropy(m(b, mix).flatten(0, 1), b["labels"].flatten())


def attending(mask=lambda batch: None, **options):
    return tagging(lambda h, b: F.scaled_dot_product_attention(h, h, h, mask(b), **options))


def each_token(model, batch):
    return F.cross_entropy(model(batch).transpose(1, 2), batch["labels"], reduction="none")


def overwritten(h, batch):
    mask = batch["mask"].clone()
    seen = mask[:, None]
    mask.add_(1)
    return F.scaled_dot_product_attention(h, h, h, seen > 0)


HARMLESS = dict(
    each_alone=tagging(lambda h, b: F.gelu(h) * torch.rsqrt(h.pow(2).mean(-1, True) + 1e-6)),
    causal=attending(is_causal=True),
    masked=attending(lambda b: b["mask"][:, None] == 1),
    running_sum=tagging(lambda h, b: h.cumsum(1)),
    shifted=lambda m, b: F.cross_entropy(
        m(b)[:, :-1].reshape(-1, 9), b["labels"][:, 1:].reshape(-1)
    ),
    weighted=lambda m, b: (each_token(m, b) * b["mask"]).sum() / b["mask"].sum(),
    first_token=lambda m, b: F.cross_entropy(m(b)[:, 0], b["labels"][:, 0]),
)
HARMFUL = dict(
    unmasked=attending(),
    additive_mask=attending(lambda b: b["mask"][:, None].float()),
    mask_of_queries=attending(lambda b: b["mask"][:, :, None] == 1),
    written_mask=tagging(overwritten),
    mean=lambda m, b: each_token(m, b).mean(),
    by_length=lambda m, b: each_token(m, b).sum() / b["ids"].shape[1],
    last_token=lambda m, b: F.cross_entropy(m(b)[:, -1], b["labels"][:, 0]),
    last_tokens=lambda m, b: each_token(m, b)[:, -2:].sum(),
    flipped=tagging(lambda h, b: h.flip(1)),
    over_time=tagging(lambda h, b: h.softmax(1)),
    next_state=tagging(lambda h, b: F.pad(h, (0, 0, 0, 1))[:, 1:]),
    appended=tagging(lambda h, b: torch.cat([h[:, 1:], h[:, :1]], 1)),
    across_rows=tagging(lambda h, b: h.flatten(0, 1).cumsum(0).view_as(h)),
    scrambled=tagging(lambda h, b: h.transpose(0, 1).reshape(h.shape)),
    zero_divisor=tagging(lambda h, b: h / b["ids"][..., None]),
    short_table=lambda m, b: tagging(lambda h, b: h + m.few_places(torch.arange(h.shape[1])))(m, b),
    tokens_as_labels=lambda m, b: F.cross_entropy(m(b).flatten(0, 1), b["ids"].flatten()),
)


class PaddingTest(TestCase):
    def is_padded(self, model, loss, batch):
        """If it is, PyTorch must find the same loss and gradients for both batches."""
        workload = Workload(state_of(model, [sgd(model)]), loss, None)
        (padded, _), _ = workload.training.prepare(FlatBatch(batch))
        losses = [workload.loss(model, each) for each in (batch, padded)]
        weights = list(model.parameters())
        self.assert_same(*losses)
        self.assert_same(*(torch.autograd.grad(x, weights, materialize_grads=True) for x in losses))
        return any(padded[name].shape != batch[name].shape for name in batch)

    def test_only_what_is_harmless_is_padded(self):
        for name, loss in (HARMLESS | HARMFUL).items():
            with self.subTest(name):
                self.assertEqual(self.is_padded(Tagger(), loss, tokens(11)), name in HARMLESS)

    def test_usual_models_are(self):
        for name in ("causal/llama", "causal/gpt2", "classify/llama", "masked/bert", "tag/roberta"):
            model, (batch, _) = models.make(name)
            short = {k: v[:, :11].contiguous() if v.dim() > 1 else v for k, v in batch.items()}
            with self.subTest(name):
                self.assertTrue(self.is_padded(model, None, short))

    def test_a_job_steps_on_padded_batches(self):
        ours, theirs, loss = Tagger(), Tagger(), HARMLESS["causal"]
        with plan_for(ours, sgd(ours), loss, PIPELINE, tokens(30)).launch() as job:
            for batch in map(tokens, (5, 17, 30, 35)):
                self.assert_same(job.evaluate(batch).loss, loss(theirs, batch).item())
                self.assert_same(
                    job.step(batch).loss, eager_step(theirs, sgd(theirs), batch, loss=loss)
                )
        self.assert_same(ours, theirs)

    def test_lengths_are_few_and_near(self):
        lengths = {length: rounded_up(length, [1000]) for length in range(1, 1001)}
        self.assertEqual(len(set(lengths.values())), 32)
        for length, padded in lengths.items():
            self.assertLessEqual(padded, min(length + max(15, length // 8), 1000))
            self.assertGreaterEqual(padded, length)

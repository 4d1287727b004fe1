"""Masks take no memory, whether a model calls attention or spells it out."""

import torch
import torch.nn.functional as F
from support import ONE, TestCase, plan_for, sgd
from torch import nn

CONTEXT = dict(mesh="1x2", stages=1, shard="context")


def model():
    torch.manual_seed(0)
    return nn.ModuleDict(
        {"qkv": nn.Linear(6, 24), "sinks": nn.Embedding(2, 1), "out": nn.Linear(8, 6)}
    )


def batch_of(length):
    chance = torch.Generator().manual_seed(length)
    places = torch.arange(length).expand(2, -1)
    return {
        "x": torch.randn(2, length, 6, generator=chance),
        "real": places >= torch.tensor([[0], [3]]),
        "document": places // torch.tensor([[5], [7]]),
    }


def seen(batch):
    """A causal window inside each document. The first queries of the second row see no key."""
    places, document = torch.arange(batch["x"].shape[1]), batch["document"]
    behind = places[:, None] - places
    same = document[:, :, None] == document[:, None]
    return ((behind >= 0) & (behind < 4) & same & batch["real"][:, None])[:, None]


def called(model, q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def filled(model, q, k, v, mask):
    return (q @ k.mT).masked_fill(~mask, -1e9).softmax(-1) @ v


def filled_twice_after_alibi(model, q, k, v, mask):
    places = torch.arange(q.shape[2])
    scores = torch.einsum("bhid,bhjd->bhij", q, k) - 0.5 * (places[:, None] - places).abs()
    scores = scores.masked_fill(places[:, None] < places, -torch.inf).masked_fill(~mask, -1e4)
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v)


def filled_and_added(model, q, k, v, mask):
    return ((q @ k.mT).masked_fill(~mask, -1e9) + mask.mT.logical_not() * -1e9).softmax(-1) @ v


def capped_with_sinks(model, q, k, v, mask):
    scores = 2 * torch.tanh(q @ k.mT / 2) + torch.where(mask, 0.0, torch.finfo(q.dtype).min)
    sinks = model["sinks"].weight[None, :, None].expand(q.shape[0], -1, q.shape[2], -1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v


def dropped(model, q, k, v, mask):
    return F.dropout((q @ k.mT).masked_fill(~mask, -1e9).softmax(-1), 0.1) @ v


def loss_with(attend):
    def loss(model, batch):
        q, k, v = model["qkv"](batch["x"]).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        y = attend(model, q, k, v, seen(batch)).transpose(1, 2).flatten(2)
        return F.mse_loss(model["out"](y), batch["x"])

    return loss


class AttentionTest(TestCase):
    def test_a_split_sequence_gives_pytorchs_numbers(self):
        for attend in (called, filled, filled_twice_after_alibi, capped_with_sinks):
            with self.subTest(attend.__name__):
                batches = [batch_of(16), batch_of(11)]
                self.assert_trains_alike(loss_with(attend), batches, CONTEXT, make=model)

    def test_attention_that_stays_in_pieces_is_named(self):
        own, loss = model(), loss_with(filled_and_added)
        notes = plan_for(own, sgd(own), loss, ONE, batch_of(512)).summary()["notes"]
        self.assertIn("stays in pieces", " ".join(notes))
        with self.assertRaisesRegex(Exception, "cannot shard the context.*stays in pieces"):
            plan_for(own, sgd(own), loss, CONTEXT, batch_of(16))

    def test_memory_is_linear_in_the_length(self):
        def peak(attend, length):
            own = model()
            plan = plan_for(own, sgd(own), loss_with(attend), ONE, batch_of(length), microbatches=1)
            return plan.summary()["meshes"][0]["peak_bytes"]

        for attend in (called, filled, filled_twice_after_alibi, capped_with_sinks, dropped):
            with self.subTest(attend.__name__):
                self.assertLess(peak(attend, 10240), 11 * peak(attend, 1024))

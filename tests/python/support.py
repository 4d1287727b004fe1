"""Small jobs, and PyTorch's own steps on them."""

import os
import signal
import unittest
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import pipeshard

ONE = dict(mesh="1x1")
PIPELINE = dict(mesh="2x1", stages=2, microbatches=2)
DATA = dict(mesh="1x2", stages=1, shard="zero3", microbatches=1)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def rows(*counts):
    chance = torch.Generator().manual_seed(1)
    return [
        {"x": torch.randn(n, 6, generator=chance), "y": torch.randint(3, (n,), generator=chance)}
        for n in counts
    ]


def classify(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def plan_for(model, optimizer, loss=classify, layout=ONE, batch=None, **options):
    return pipeshard.compile(model, optimizer, batch or rows(8)[0], loss=loss, **layout, **options)


def eager_step(model, optimizer, *batches, loss=classify):
    optimizer.zero_grad()
    total = sum(loss(model, batch) for batch in batches)
    total.backward()
    optimizer.step()
    return total.item()


def workers_of(parent):
    found = []
    for children in Path(f"/proc/{parent}/task").glob("*/children"):
        found += map(int, children.read_text().split())
    return [pid for pid in found if b"\0worker\0" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def kill_a_worker():
    os.kill(workers_of(os.getpid())[0], signal.SIGKILL)


class TestCase(unittest.TestCase):
    def assert_same(self, got, wanted, tolerance=2e-5):
        got, wanted = (x.state_dict() if hasattr(x, "state_dict") else x for x in (got, wanted))
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)

    def assert_trains_alike(self, loss, batches=None, layout=ONE, make=mlp, optimizer=sgd):
        batches = batches or rows(8, 8)
        ours, theirs = make(), make()
        reference = optimizer(theirs)
        with plan_for(ours, optimizer(ours), loss, layout, batches[0]).launch() as job:
            for batch in batches:
                self.assert_same(
                    job.step(batch).loss, eager_step(theirs, reference, batch, loss=loss)
                )
        self.assert_same(ours, theirs)

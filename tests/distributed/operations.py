"""Every call of a group, each checked against what its inputs imply. All ranks run these."""

import functools
import itertools

import torch
import torch.distributed as dist
from torch.testing import assert_close

OPS = {
    dist.ReduceOp.SUM: torch.add,
    dist.ReduceOp.PRODUCT: torch.mul,
    dist.ReduceOp.MIN: torch.minimum,
    dist.ReduceOp.MAX: torch.maximum,
}
BIT_OPS = {
    dist.ReduceOp.BAND: torch.bitwise_and,
    dist.ReduceOp.BOR: torch.bitwise_or,
    dist.ReduceOp.BXOR: torch.bitwise_xor,
}
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, check_stride=False)


class Operations:
    def __init__(self, device="cpu", group=None):
        self.device, self.group = device, group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.ranks = range(self.size)

    def of(self, rank, *shape, dtype=torch.float32, seed=0):
        """Small whole numbers, so that any order of a sum gives the same."""
        chance = torch.Generator().manual_seed(1000 * seed + rank)
        return torch.randint(4, shape, generator=chance).to(self.device, dtype)

    def blank(self, *shape, dtype=torch.float32):
        return torch.full(shape, 77, dtype=dtype, device=self.device)

    def total(self, *shape, combine=torch.add, **more):
        return functools.reduce(combine, (self.of(rank, *shape, **more) for rank in self.ranks))

    def run_all(self):
        for count in (0, 3, 300_001):
            self.reductions(count)
            self.gathers(count)
            self.trades(count)
        self.ops_and_types(OPS, FLOATS + INTEGERS)
        self.other_types()
        self.uneven()
        self.layouts()
        self.coalesced()
        self.letters()
        dist.barrier(self.group)

    def reductions(self, count):
        own = self.of(self.rank, count)
        dist.all_reduce(own, group=self.group)
        same(own, self.total(count))
        for root in self.ranks:
            own = self.of(self.rank, count)
            dist.reduce(own, group_dst=root, group=self.group)
            same(own, self.total(count) if root == self.rank else self.of(self.rank, count))
        whole, part = self.of(self.rank, self.size, count), self.blank(count)
        expected = self.total(self.size, count)[self.rank]
        dist.reduce_scatter_tensor(part, whole, dist.ReduceOp.AVG, self.group)
        assert_close(part, expected / self.size)
        dist.reduce_scatter(part, list(whole), group=self.group)
        same(part, expected)
        dist.reduce_scatter_tensor(whole[self.rank], whole, group=self.group)
        same(whole[self.rank], expected)

    def gathers(self, count):
        own, expected = self.of(self.rank, count), [self.of(rank, count) for rank in self.ranks]
        parts, whole = [self.blank(count) for _ in self.ranks], self.blank(self.size, count)
        dist.all_gather(parts, own, self.group)
        same(parts, expected)
        dist.all_gather_into_tensor(whole, whole[self.rank].copy_(own), self.group)
        same(list(whole), expected)
        for root in self.ranks:
            parts = [self.blank(count) for _ in self.ranks] if root == self.rank else None
            dist.gather(own, parts, group_dst=root, group=self.group)
            same(parts or expected, expected)
            part = self.blank(count)
            dist.scatter(part, parts, group_src=root, group=self.group)
            same(part, own)
            dist.broadcast(part, group_src=root, group=self.group)
            same(part, expected[root])

    def trades(self, count):
        expected = torch.stack([self.of(rank, self.size, count)[self.rank] for rank in self.ranks])
        own, traded = self.of(self.rank, self.size, count), self.blank(self.size, count)
        dist.all_to_all(list(traded), list(own), self.group)
        same(traded, expected)
        dist.all_to_all_single(own, own, group=self.group)
        same(own, expected)

    def ops_and_types(self, ops, dtypes):
        for (op, combine), dtype in itertools.product(ops.items(), dtypes):
            own = self.of(self.rank, 37, dtype=dtype)
            dist.all_reduce(own, op, self.group)
            same(own, self.total(37, dtype=dtype, combine=combine))

    def other_types(self):
        own = self.of(self.rank, 5)
        dist.all_reduce(own, dist._make_nccl_premul_sum(0.5), self.group)
        same(own, self.total(5) / 2)
        own = self.of(self.rank, 5) * (1 + 2j)
        dist.all_reduce(own, group=self.group)
        same(own, self.total(5) * (1 + 2j))
        for dtype in (torch.float8_e4m3fn, torch.uint64, torch.int16):
            own = self.of(self.rank, dtype=dtype)
            dist.broadcast(own, group_src=0, group=self.group)
            same(own.float(), self.of(0))

    def uneven(self):
        parts = [self.blank(rank, 2) for rank in self.ranks]
        dist.all_gather(parts, self.of(self.rank, self.rank, 2), self.group)
        same(parts, [self.of(rank, rank, 2) for rank in self.ranks])
        part = self.blank(self.rank + 1)
        dist.reduce_scatter(part, [self.of(self.rank, r + 1) for r in self.ranks], group=self.group)
        same(part, self.total(self.rank + 1))

        def rows(source, target):
            return self.of(source, (source + 2 * target) % 3, 4, seed=target)

        sent = [rows(self.rank, rank) for rank in self.ranks]
        expected = [rows(rank, self.rank) for rank in self.ranks]
        traded = torch.cat(expected).fill_(77)
        counts = [list(map(len, side)) for side in (expected, sent)]
        dist.all_to_all_single(traded, torch.cat(sent), *counts, self.group)
        same(traded, torch.cat(expected))

    def layouts(self):
        own = self.of(self.rank, 6, 4)
        dist.all_reduce(own[:, :2].T, group=self.group)
        same(own, torch.cat([self.total(6, 4)[:, :2], self.of(self.rank, 6, 4)[:, 2:]], 1))
        whole = self.blank(5, self.size)
        dist.all_gather(list(whole.T), self.of(self.rank, 1).expand(5), self.group)
        same(whole, torch.cat([self.of(rank, 1) for rank in self.ranks]).expand(5, -1))
        parts = list(self.of(self.rank, self.size, 70_000))
        dist.reduce_scatter(parts[0], parts, group=self.group)
        same(parts[0], self.total(self.size, 70_000)[self.rank])
        weight = torch.nn.Parameter(self.of(self.rank, 2, 3).T)
        dist.broadcast(weight, group_src=self.size - 1, group=self.group)
        same(weight.data, self.of(self.size - 1, 2, 3).T)

    def coalesced(self):
        kinds = [(3, torch.float32), (100_000, torch.int64), (0, torch.float16)]
        tensors = [self.of(self.rank, count, dtype=dtype) for count, dtype in kinds]
        with dist._coalescing_manager(self.group):
            for tensor in [*tensors, tensors[1]]:
                dist.all_reduce(tensor, group=self.group)
        same(tensors, [self.total(count, dtype=dtype) for count, dtype in kinds])
        wholes = [self.blank(self.size, count, dtype=dtype) for count, dtype in kinds]
        with dist._coalescing_manager(self.group, self.device, async_ops=True) as works:
            for whole, tensor in zip(wholes, tensors, strict=True):
                dist.all_gather_into_tensor(whole, tensor, self.group)
        works.wait()
        same(wholes, [tensor.expand(self.size, -1) for tensor in tensors])
        parts = [torch.empty_like(tensor) for tensor in tensors]
        with dist._coalescing_manager(self.group):
            for part, whole in zip(parts, wholes, strict=True):
                dist.reduce_scatter_tensor(part, whole, group=self.group)
        same(parts, [tensor * self.size for tensor in tensors])

    def letters(self):
        """Round a ring, with the receives first, and their tags in the other order."""
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        counts = dict(enumerate([0, 5, 1_100_000, 5]))
        received = {tag: self.blank(count) for tag, count in counts.items()}
        works = [
            dist.irecv(received[tag], group_src=before, tag=tag, group=self.group)
            for tag in reversed(counts)
        ]
        for tag, count in counts.items():
            own = self.of(self.rank, count, seed=tag)
            works.append(dist.isend(own, group_dst=after, tag=tag, group=self.group))
        for work in works:
            work.wait()
        same(received, {tag: self.of(before, count, seed=tag) for tag, count in counts.items()})

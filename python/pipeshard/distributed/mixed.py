"""Collectives of a group that has ranks with GPUs and ranks without.

The GPUs exchange among themselves. The first of them is the carrier, which forms a bridge with the
other ranks, so data crosses once. What has only one reader goes straight to it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeshard._core import Collective, ReduceOp
from pipeshard.distributed.calls import Call, broadcast_of, parts_of

Run = Callable[[Sequence[Call]], None]


class Ways(NamedTuple):
    """Each runs calls after all earlier ones, with the ranks numbered as in its own group."""

    among_gpus: Run
    over_bridge: Run
    direct: Run


class Term(NamedTuple):
    tensor: Tensor
    root: int
    result: list[Tensor]  # Empty but at the root.


class Mixture:
    def __init__(self, has_gpu: Sequence[bool], rank: int) -> None:
        self.gpus = [each for each, has in enumerate(has_gpu) if has]
        self.bridge = [self.gpus[0], *(each for each, has in enumerate(has_gpu) if not has)]
        self._has_gpu, self._rank, self._size = has_gpu, rank, len(has_gpu)
        self._is_carrier = rank == self.gpus[0]

    def run(self, staged: Call, ways: Ways) -> None:
        inputs, outputs = ([t.detach().view(-1) for t in side] for side in staged[1:3])
        kind, root = staged.kind, staged.root
        op = ReduceOp.SUM if staged.op is ReduceOp.AVG else staged.op
        if kind is Collective.ALL_REDUCE:
            self._all_reduce(inputs, outputs, op, ways)
        elif kind is Collective.BROADCAST:
            self._spread({root: (inputs or outputs)[0]}, ways)
        elif kind is Collective.ALL_GATHER:
            parts = parts_of(outputs, self._size)
            parts[self._rank].copy_(inputs[0])
            self._spread(dict(enumerate(parts)), ways)
        elif kind is Collective.REDUCE:
            self._reduce([Term(inputs[0], root, outputs)], op, ways)
        elif kind is Collective.REDUCE_SCATTER:
            parts = parts_of(inputs, self._size)
            terms = [Term(part, r, outputs * (r == self._rank)) for r, part in enumerate(parts)]
            self._reduce(terms, op, ways)
        else:
            self._trade(staged._replace(inputs=inputs, outputs=outputs), ways)
        for output in outputs if staged.op is ReduceOp.AVG else ():
            output.div_(self._size, rounding_mode=None if output.is_floating_point() else "trunc")

    def _among_gpus(self, calls: list[Call], ways: Ways) -> None:
        if calls and self._has_gpu[self._rank] and len(self.gpus) > 1:
            ways.among_gpus(calls)
            return
        for call in calls if self._has_gpu[self._rank] else ():
            if call.inputs and call.outputs:
                call.outputs[0].copy_(call.inputs[0])

    def _on_bridge(self, rank: int) -> int:
        return 0 if self._has_gpu[rank] else self.bridge.index(rank)

    def _all_reduce(
        self, inputs: list[Tensor], outputs: list[Tensor], op: ReduceOp, ways: Ways
    ) -> None:
        self._among_gpus([Call(Collective.REDUCE, inputs, outputs * self._is_carrier, op)], ways)
        if self._rank in self.bridge:
            terms = outputs if self._is_carrier else inputs
            ways.over_bridge([Call(Collective.ALL_REDUCE, terms, outputs, op)])
        self._among_gpus([broadcast_of(outputs[0], 0, self._among(self._rank))], ways)

    def _among(self, rank: int) -> int:
        """A rank without a GPU has the carrier stand for it."""
        return self.gpus.index(rank) if self._has_gpu[rank] else 0

    def _spread(self, by_root: dict[int, Tensor], ways: Ways) -> None:
        def among_gpus(from_gpus: bool) -> list[Call]:
            return [
                broadcast_of(tensor, self._among(root), self._among(self._rank))
                for root, tensor in by_root.items()
                if self._has_gpu[root] == from_gpus
            ]

        self._among_gpus(among_gpus(from_gpus=True), ways)
        if self._rank in self.bridge:
            own = self._on_bridge(self._rank)
            ways.over_bridge([broadcast_of(t, self._on_bridge(r), own) for r, t in by_root.items()])
        self._among_gpus(among_gpus(from_gpus=False), ways)

    def _reduce(self, terms: list[Term], op: ReduceOp, ways: Ways) -> None:
        """A term is reduced on the other side first, and the carrier holds that partial result."""
        before, across, after = [], [], []
        for tensor, root, result in terms:
            partial = [torch.empty_like(tensor)] if self._is_carrier else []
            passed_on = partial or [tensor]
            if self._has_gpu[root]:
                across.append(Call(Collective.REDUCE, [tensor], partial, op))
                after.append(Call(Collective.REDUCE, passed_on, result, op, self._among(root)))
            else:
                before.append(Call(Collective.REDUCE, [tensor], partial, op))
                across.append(Call(Collective.REDUCE, passed_on, result, op, self._on_bridge(root)))
        self._among_gpus(before, ways)
        if self._rank in self.bridge:
            ways.over_bridge(across)
        self._among_gpus(after, ways)

    def _trade(self, call: Call, ways: Ways) -> None:
        nothing = (call.inputs or call.outputs)[0][:0]

        def by_peer(side: Sequence[Tensor], is_only_for_root: bool) -> Sequence[Tensor]:
            if side and not is_only_for_root:
                return parts_of(side, self._size)
            return [side[0] if side and r == call.root else nothing for r in range(self._size)]

        sides = [
            by_peer(call.inputs, call.kind is Collective.GATHER),
            by_peer(call.outputs, call.kind is Collective.SCATTER),
        ]
        near = self.gpus if self._has_gpu[self._rank] else []
        sent, received = ([side[r] for r in near] for side in sides)
        self._among_gpus([Call(Collective.ALL_TO_ALL, sent, received)], ways)
        sent, received = ([nothing if r in near else t for r, t in enumerate(s)] for s in sides)
        ways.direct([Call(Collective.ALL_TO_ALL, sent, received)])

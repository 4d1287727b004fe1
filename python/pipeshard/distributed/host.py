"""A communicator of the C++ library, for tensors in host memory."""

import math
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor

from pipeshard import _core
from pipeshard._core import Collective, DType, Route
from pipeshard.distributed.calls import DTYPES, Call, Staging
from pipeshard.distributed.meeting import Meeting, Process
from pipeshard.distributed.work import HostWork, Ledger

ANY_RANK = -1


def encode(call: Call, route: Route) -> "_core.Call":
    inputs = [(each.data_ptr(), each.numel()) for each in call.inputs]
    outputs = [(each.data_ptr(), each.numel()) for each in call.outputs]
    if call.kind is Collective.BROADCAST and inputs:
        outputs = inputs
    tensors = call.inputs or call.outputs
    dtype = DTYPES[tensors[0].dtype] if tensors else DType.uint8
    return call.kind, dtype, call.op, call.root, route, inputs, outputs


class Host:
    def __init__(self, group: _core.Communicator, rank: int, ledger: Ledger) -> None:
        self._group, self._rank, self._ledger = group, rank, ledger
        self._in_use: set[Staging] = set()

    @staticmethod
    def connect(
        meeting: Meeting, processes: list[Process], ranks: Sequence[int], ledger: Ledger
    ) -> "Host | None":
        """All ranks of the meeting call it, and those among `ranks` get a communicator.

        An address holds a random key, without which its rank takes no packet.
        """
        if meeting.rank not in ranks:
            meeting.exchange("")
            return None
        own = ranks.index(meeting.rank)
        machines = {processes[rank].loopback: number for number, rank in enumerate(ranks)}
        group = _core.Communicator(own, len(machines) == 1)
        addresses = meeting.exchange(group.address().hex())

        def peer(rank: int) -> "_core.Peer":
            process = processes[rank]
            seen_id = process.id if process.ids == processes[meeting.rank].ids else 0
            return process.name, machines[process.loopback], bytes.fromhex(addresses[rank]), seen_id

        peers = [peer(rank) for rank in ranks]
        barrier = group.connect(peers, meeting.timeout.total_seconds())
        barrier.wait(math.inf, True)
        if barrier.error():
            raise dist.DistBackendError(barrier.error())
        return Host(group, own, ledger)

    def issue(self, calls: Sequence[Call], result: list[Tensor], is_awaited: bool) -> HostWork:
        staging = Staging(calls, self._rank)
        batch = [encode(call, Route.HERE) for call in staging.calls]
        return self._start(staging, result, self._group.issue, batch, is_awaited)

    def run(self, calls: Sequence[Call]) -> None:
        self.issue(calls, [], is_awaited=True).wait()

    def compare(self, staged: Sequence[Call], route: Route) -> HostWork:
        """Checks that the ranks agree on calls whose data takes that other route."""
        pending = self._group.issue([encode(call, route) for call in staged], False)
        return HostWork(pending, [], lambda: None, self._ledger)

    def post(self, tensor: Tensor, is_sent: bool, peer: int, tag: int) -> HostWork:
        sides = ([tensor], []) if is_sent else ([], [tensor])
        staging = Staging([Call(Collective.BROADCAST, *sides)], self._rank)
        (staged,) = staging.calls[0].inputs or staging.calls[0].outputs
        letter = is_sent, peer, tag, DTYPES[staged.dtype], (staged.data_ptr(), staged.numel())
        return self._start(staging, [tensor], self._group.post, *letter, is_in_order=False)

    def _start(
        self,
        staging: Staging,
        result: list[Tensor],
        start: Callable[..., _core.Pending],
        *arguments: object,
        is_in_order: bool = True,
    ) -> HostWork:
        """The tensors are kept before the library sees them, since Ctrl-C may come at any line."""

        def finish() -> None:
            self._in_use.discard(staging)
            staging.copy_back()

        self._in_use.add(staging)
        try:
            pending = start(*arguments)
        except ValueError:
            self._in_use.discard(staging)
            raise
        return HostWork(pending, result, finish, self._ledger, is_in_order)

    def abort(self, reason: str) -> None:
        self._group.abort(reason)

    def close(self) -> None:
        self._group.close()
        self._in_use.clear()

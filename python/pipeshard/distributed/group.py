"""PyTorch's ProcessGroup, whose methods each become calls."""

import atexit
import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from pipeshard._core import Collective, ReduceOp
from pipeshard.distributed.calls import Call, blank_like, broadcast_of
from pipeshard.distributed.host import ANY_RANK
from pipeshard.distributed.meeting import Meeting, Process
from pipeshard.distributed.router import Router
from pipeshard.distributed.work import Work, Works, not_compiled

NAME = "pipeshard"
OPS = {getattr(dist.ReduceOp, op.name).value: op for op in ReduceOp}
Tensors: TypeAlias = Tensor | list[Tensor]
OPEN: list[Router] = []


@atexit.register
def close_all() -> None:
    """It runs after the handlers that a script registers later, which may still communicate."""
    while OPEN:
        OPEN.pop().close()


def listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def only(tensors: Tensors) -> Tensor:
    if len(each := listed(tensors)) != 1:
        raise ValueError(f"a rank gives one tensor, not {len(each)}")
    return each[0]


def reduction(kind: Collective, inputs: list[Tensor], outputs: list[Tensor], opts: Any) -> Call:
    op = getattr(opts, "reduceOp", opts) or dist.ReduceOp.SUM
    number = getattr(op, "op", op).value
    if number == dist.ReduceOp.PREMUL_SUM.value:
        factor = op.__getstate__()[1]
        scaled = [blank_like(each).copy_(each.detach()).mul_(factor) for each in inputs]
        return Call(kind, scaled, outputs)
    return Call(kind, inputs, outputs, OPS[number])


def root_of(opts: Any) -> int:
    if getattr(opts, "rootTensor", 0) != 0:
        raise ValueError("a rank gives one tensor, so rootTensor must be 0")
    return int(getattr(opts, "rootRank", opts or 0))


@not_compiled
class Group(dist.ProcessGroup):
    """As in PyTorch, a tensor may stand for a list of one, and an op or a root for `opts`."""

    # It is its own back end, of which PyTorch asks these.
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, meeting: Meeting, own: Process, store: Any) -> None:
        super().__init__(meeting.rank, meeting.size)
        self._rank, self._size, self._store = meeting.rank, meeting.size, store
        self._name = self._description = ""
        self._has_gpu = own.has_gpu
        self._router = Router(meeting, own)
        self._scope: list[Work] | None = None
        OPEN.append(self._router)

    def allreduce(self, tensors: Tensors, opts: Any = None, op: Any = None) -> Work:
        tensor = only(tensors)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, op or opts)
        call = reduction(Collective.ALL_REDUCE, [tensor], [tensor], op or opts)
        return self._issue([call], [tensor], opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        calls = [reduction(Collective.ALL_REDUCE, [each], [each], opts) for each in tensors]
        return self._issue(calls, tensors, opts)

    def broadcast(self, tensors: Tensors, opts: Any = None, root: int | None = None) -> Work:
        call = broadcast_of(only(tensors), self._root(root or opts), self._rank)
        return self._issue([call], listed(tensors), opts)

    def reduce(
        self, tensors: Tensors, opts: Any = None, op: Any = None, root: int | None = None
    ) -> Work:
        own, root = [only(tensors)], self._root(root or opts)
        op = op or getattr(opts, "reduceOp", None)
        call = reduction(Collective.REDUCE, own, own * (root == self._rank), op)
        return self._issue([call._replace(root=root)], own, opts)

    def allgather(self, outputs: list[Any], inputs: Tensors, opts: Any = None) -> Work:
        parts = self._parts(outputs)
        return self._issue([Call(Collective.ALL_GATHER, [only(inputs)], parts)], parts, opts)

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [input], opts)

    def allgather_into_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(inputs, outputs, strict=True)
        calls = [Call(Collective.ALL_GATHER, [part], [whole]) for part, whole in pairs]
        return self._issue(calls, outputs, opts)

    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], input_list: list[Tensor], opts: Any = None
    ) -> Work:
        """There is an output list for each rank."""
        pairs = zip(input_list, zip(*output_lists, strict=True), strict=True)
        calls = [Call(Collective.ALL_GATHER, [own], self._parts(list(each))) for own, each in pairs]
        return self._issue(calls, list(itertools.chain(*output_lists)), opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Any], opts: Any = None, op: Any = None
    ) -> Work:
        own = [only(outputs)]
        call = reduction(Collective.REDUCE_SCATTER, self._parts(inputs), own, op or opts)
        return self._issue([call], own, opts)

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    def reduce_scatter_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(inputs, outputs, strict=True)
        calls = [reduction(Collective.REDUCE_SCATTER, [x], [y], opts) for x, y in pairs]
        return self._issue(calls, outputs, opts)

    def gather(
        self, outputs: list[Any], inputs: Tensors, opts: Any = None, root: int | None = None
    ) -> Work:
        root = self._root(root or opts)
        parts = self._parts(outputs) if root == self._rank else []
        return self._issue([Call(Collective.GATHER, [only(inputs)], parts, root=root)], parts, opts)

    def scatter(
        self, outputs: Tensors, inputs: list[Any], opts: Any = None, root: int | None = None
    ) -> Work:
        own, root = [only(outputs)], self._root(root or opts)
        parts = self._parts(inputs) if root == self._rank else []
        return self._issue([Call(Collective.SCATTER, parts, own, root=root)], own, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        call = Call(Collective.ALL_TO_ALL, self._parts(inputs), self._parts(outputs))
        return self._issue([call], outputs, opts)

    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        sides = self._rows(input, input_split_sizes), self._rows(output, output_split_sizes)
        return self._issue([Call(Collective.ALL_TO_ALL, *sides)], [output], opts)

    def barrier(self, opts: Any = None) -> Work:
        work = self._issue([Call(Collective.BARRIER)], [], opts)
        if not getattr(opts, "asyncOp", True):
            work.wait()
            self._router.sweep()
        return work

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self.barrier().wait(timeout)

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._noted(self._router.send(only(tensors), self._root(dstRank), tag))

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._noted(self._router.receive(only(tensors), self._root(srcRank), tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._noted(self._router.receive(only(tensors), ANY_RANK, tag))

    def _start_coalescing(self, device: torch.device) -> None:
        """Sends and receives need no batch, since none waits behind another."""
        self._scope = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._scope = self._scope or [], None
        return Works(works)

    def abort(self) -> None:
        self._router.abort("the process group was aborted")
        self.shutdown()

    def shutdown(self) -> None:
        if self._router in OPEN:
            OPEN.remove(self._router)
        self._router.close()

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in ["cpu", "cuda"][: 1 + self._has_gpu]]

    def _get_backend(self, device: torch.device) -> "Group":
        return self

    # C++ calls these by name.
    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _issue(self, calls: Sequence[Call], result: list[Tensor], opts: Any) -> Work:
        is_awaited = not getattr(opts, "asyncOp", True)
        return self._noted(self._router.issue(calls, result, is_awaited))

    def _noted(self, work: Work) -> Work:
        if self._scope is not None:
            self._scope.append(work)
        return work

    def _root(self, opts: Any) -> int:
        if not 0 <= (root := root_of(opts)) < self._size:
            raise ValueError(f"there is no rank {root} among {self._size}")
        return root

    def _parts(self, given: list[Any]) -> list[Tensor]:
        is_nested = len(given) == 1 and not isinstance(given[0], Tensor)
        parts = list(given[0] if is_nested else given)
        if len(parts) != self._size:
            raise ValueError(f"a list has {len(parts)} tensors for {self._size} ranks")
        return parts

    def _rows(self, whole: Tensor, counts: list[int] | None) -> list[Tensor]:
        if not counts and (whole.dim() == 0 or len(whole) % self._size):
            raise ValueError(f"{self._size} ranks cannot share the rows of {list(whole.shape)}")
        return self._parts(whole.detach().split(counts or [len(whole) // self._size] * self._size))

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        """It blocks, since the sizes must come first."""
        if reduction(Collective.ALL_REDUCE, [], [], opts).op is not ReduceOp.SUM:
            raise ValueError("sparse tensors can only be summed")
        own = tensor.detach().coalesce()
        indices, values = own.indices(), own.values()
        counts = indices.new_empty(self._size)
        self._allgather_base(counts, indices.new_tensor([len(values)])).wait()
        all_indices = [indices.new_empty(len(indices), count) for count in counts.tolist()]
        all_values = [values.new_empty(count, *values.shape[1:]) for count in counts.tolist()]
        self.allgather(all_indices, indices).wait()
        self.allgather(all_values, values).wait()
        with torch.no_grad(), torch.sparse.check_sparse_tensor_invariants():
            joined = torch.cat(all_indices, 1), torch.cat(all_values)
            total = torch.sparse_coo_tensor(*joined, own.shape)
            tensor.copy_(total.coalesce())
        return self._issue([Call(Collective.BARRIER)], [tensor], None)


def create_group(options: Any, _: object) -> Group:
    meeting = Meeting(options.store, options.group_rank, options.group_size, options.timeout)
    in_world = options.global_ranks_in_group
    own = Process.own(in_world[meeting.rank] if in_world else None)
    return Group(meeting, own, options.store)

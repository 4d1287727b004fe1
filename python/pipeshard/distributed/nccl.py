"""Collectives among GPUs, on the NCCL that PyTorch has."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from pipeshard._core import Collective, ReduceOp
from pipeshard.distributed.calls import REDUCING, Call, parts_of

BITWISE = {ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR}


def create_backend(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def check_reduction(call: Call) -> None:
    if call.kind in REDUCING and (call.op in BITWISE or call.inputs[0].dtype == torch.int16):
        raise ValueError(f"NCCL cannot reduce {call.inputs[0].dtype} with {call.op.name}")


class Nccl:
    """It connects in its first call, which waits for the other ranks."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self._arguments = store, rank, size, timeout
        self._size = size
        self._backend: Any = None

    def is_connected(self) -> bool:
        return self._backend is not None

    def run(self, staged: Sequence[Call]) -> None:
        """On the current stream."""
        if self._backend is None:
            self._backend = create_backend(*self._arguments)
        for call in staged:
            as_type = (
                (call.inputs or call.outputs)[0].dtype if call.kind in REDUCING else torch.uint8
            )
            inputs, outputs = (
                [each.detach().view(-1).view(as_type) for each in side]
                for side in (call.inputs, call.outputs)
            )
            self._start(call, inputs, outputs).wait()

    def abort(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.abort()

    def close(self) -> None:
        if self._backend is not None:
            self._backend.shutdown()

    def _start(self, call: Call, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
        backend, kind = self._backend, call.kind
        if kind in (Collective.ALL_REDUCE, Collective.REDUCE) and outputs:
            inputs = [outputs[0].copy_(inputs[0])]  # It costs nothing in place.
        if kind is Collective.ALL_REDUCE:
            return backend.allreduce(inputs, options_of(c10d.AllreduceOptions, call))
        if kind is Collective.REDUCE:
            return backend.reduce(inputs, options_of(c10d.ReduceOptions, call))
        if kind is Collective.BROADCAST:
            return backend.broadcast(inputs or outputs, options_of(c10d.BroadcastOptions, call))
        if kind is Collective.ALL_GATHER and len(outputs) == 1:
            return backend._allgather_base(outputs[0], inputs[0], c10d.AllgatherOptions())
        if kind is Collective.ALL_GATHER:
            return backend.allgather([outputs], inputs, c10d.AllgatherOptions())
        if kind is Collective.REDUCE_SCATTER:
            options = options_of(c10d.ReduceScatterOptions, call)
            if len(inputs) == 1:
                return backend._reduce_scatter_base(outputs[0], inputs[0], options)
            return backend.reduce_scatter(outputs, [inputs], options)
        if kind is Collective.GATHER:
            return backend.gather(
                self._whole(outputs), inputs, options_of(c10d.GatherOptions, call)
            )
        if kind is Collective.SCATTER:
            options = options_of(c10d.ScatterOptions, call)
            return backend.scatter(outputs, self._whole(inputs), options)
        return backend.alltoall(outputs, inputs, c10d.AllToAllOptions())

    def _whole(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        return [list(parts_of(tensors, self._size))] if tensors else []


def options_of(kind: Any, call: Call) -> Any:
    options = kind()
    if hasattr(options, "reduceOp"):
        options.reduceOp = getattr(dist.ReduceOp, call.op.name)
    if hasattr(options, "rootRank"):
        options.rootRank = call.root
    return options

"""Collectives on tensors, and the copies of those that cannot be used where they lie."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeshard._core import Collective, DType, ReduceOp

DTYPES = {getattr(torch, each.name): each for each in DType}
REDUCING = {Collective.REDUCE, Collective.ALL_REDUCE, Collective.REDUCE_SCATTER}
GATHERING = {Collective.GATHER, Collective.ALL_GATHER}
SCATTERING = {Collective.SCATTER, Collective.REDUCE_SCATTER}


class Call(NamedTuple):
    """A whole is one tensor of equal parts, or one for each rank. What a rank lacks is empty."""

    kind: Collective
    inputs: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()
    op: ReduceOp = ReduceOp.SUM
    root: int = 0


def broadcast_of(tensor: Tensor, root: int, rank: int) -> Call:
    sides = ([tensor], []) if rank == root else ([], [tensor])
    return Call(Collective.BROADCAST, *sides, root=root)


def parts_of(whole: Sequence[Tensor], size: int) -> Sequence[Tensor]:
    return whole[0].view(-1).tensor_split(size) if len(whole) == 1 else whole


def has_memory(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ or tensor.data_ptr() != 0


def check(call: Call) -> None:
    tensors = [*call.inputs, *call.outputs]
    for tensor in tensors:
        if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(f"cannot send a {tensor.layout} tensor on {tensor.device}")
        if type(tensor) is not Tensor and not has_memory(unwrapped(tensor)):
            raise ValueError(
                f"cannot send a {type(tensor).__name__}, which has no memory of its own"
            )
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(f"one call has both {tensors[0].dtype} and {tensor.dtype}")
    if call.kind in REDUCING and tensors[0].dtype not in DTYPES:
        is_linear = call.op in (ReduceOp.SUM, ReduceOp.AVG)
        if not (tensors[0].is_complex() and is_linear):
            raise ValueError(f"cannot reduce {tensors[0].dtype} with {call.op.name}")


def as_known_type(dense: Tensor) -> Tensor:
    if dense.dtype in DTYPES:
        return dense
    return torch.view_as_real(dense) if dense.is_complex() else dense.view(-1).view(torch.uint8)


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def blank_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def unwrapped(tensor: Tensor) -> Tensor:
    """A functional collective's result has no memory of its own."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


class Staging:
    """`calls` has dense tensors of the library's types, which overlap only as in place."""

    def __init__(self, calls: Sequence[Call], rank: int) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._written: list[tuple[int, int]] = []  # Ranges of addresses, in order.
        outputs = [[self._output(unwrapped(each)) for each in call.outputs] for call in calls]
        self.calls = [
            Call(call.kind, self._inputs(call, own, rank), own, call.op, call.root)
            for call, own in zip(calls, outputs, strict=True)
        ]

    def copy_back(self) -> None:
        if not self._copies:
            return
        with torch.inference_mode():
            for target, copy in self._copies:
                target.detach().copy_(copy)

    def _is_written(self, tensor: Tensor) -> bool:
        begin = tensor.data_ptr()
        before = bisect.bisect_left(self._written, (begin + tensor.nbytes, 0))
        return before > 0 and self._written[before - 1][1] > begin

    def _output(self, tensor: Tensor) -> Tensor:
        if not is_dense(tensor) or (self._written and self._is_written(tensor)):
            if any(
                n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            ):
                raise ValueError("cannot write to an expanded tensor; clone it first")
            self._copies.append((tensor, blank_like(tensor)))
            return as_known_type(self._copies[-1][1])
        if tensor.nbytes:
            bisect.insort(self._written, (tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes))
        return as_known_type(tensor)

    def _inputs(self, call: Call, outputs: list[Tensor], rank: int) -> list[Tensor]:
        inputs = []
        for index, given in enumerate(call.inputs):
            tensor = unwrapped(given)
            if not is_dense(tensor) or (
                not is_in_place(call, index, tensor, outputs, rank) and self._is_written(tensor)
            ):
                tensor = blank_like(tensor).copy_(tensor.detach())
            inputs.append(as_known_type(tensor))
        return inputs


def is_in_place(call: Call, index: int, tensor: Tensor, outputs: list[Tensor], rank: int) -> bool:
    if not outputs or call.kind is Collective.ALL_TO_ALL:
        return False
    address, target = tensor.data_ptr(), outputs[rank if len(outputs) > 1 else 0].data_ptr()
    if call.kind in GATHERING and len(outputs) == 1:
        target += rank * tensor.nbytes
    elif call.kind in SCATTERING and len(call.inputs) == 1:
        address += rank * outputs[0].nbytes
    elif call.kind in SCATTERING and index != rank:
        return False
    return bool(address == target)

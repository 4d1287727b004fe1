"""Pads batches to a few lengths, where a trace proves that this changes nothing."""

from dataclasses import dataclass

import torch

from pipeshard import _core
from pipeshard.batch import FlatBatch
from pipeshard.tracing.sizes import Sizes

Shapes = tuple[torch.Size, ...]


@dataclass(frozen=True)
class Padding:
    shapes: Shapes
    fills: dict[str, float]

    def applied_to(self, batch: FlatBatch) -> dict[str, torch.Tensor]:
        tensors = dict(batch.tensors)
        for (name, tensor), shape in zip(batch.tensors.items(), self.shapes, strict=True):
            if name in self.fills:
                tensors[name] = tensor.new_full(shape, self.fills[name])
                tensors[name][:, : tensor.shape[1]] = tensor
        return tensors


def rounded_up(length: int, planned: list[int]) -> int:
    """To a multiple of 16, or by at most an eighth, but not past a length that was planned for."""
    step = max(16, 1 << length.bit_length() >> 4)
    return min([-(-length // step) * step, *(each for each in planned if each >= length)])


def padded_shapes(batch: FlatBatch, sizes: Sizes, planned: Shapes) -> Shapes:
    """A length is the second size of tokens or of a mask. Features of that length follow it."""
    tensors = list(batch.tensors.items())
    has_length = [
        batch.counts_rows(name) and tensor.dim() > 1 and sizes.is_open(index, axis=1)
        for index, (name, tensor) in enumerate(tensors)
    ]
    lengths = {
        tensor.shape[1]
        for (_, tensor), has in zip(tensors, has_length, strict=True)
        if has and not tensor.is_floating_point()
    }
    limits = [shape[1] for shape in planned if len(shape) > 1]
    return tuple(
        torch.Size([shape[0], rounded_up(shape[1], limits), *shape[2:]])
        if has and shape[1] in lengths
        else shape
        for shape, has in zip(batch.shapes, has_length, strict=True)
    )


def find_padding(
    program: _core.Program, sizes: Sizes, batch: FlatBatch, planned: Shapes | None
) -> Padding | None:
    """None if the trace does not hold for the batch.

    The padding is empty without `planned` shapes, and unless it is proved.
    """
    numbers = sizes.numbers_for(batch.shapes)
    if numbers is None:
        return None
    shapes = batch.shapes if planned is None else padded_shapes(batch, sizes, planned)
    padded_numbers = None if shapes == batch.shapes else sizes.numbers_for(shapes)
    fills = None if padded_numbers is None else program.harmless_fills(numbers, padded_numbers)
    return Padding(batch.shapes, {}) if fills is None else Padding(shapes, fills)

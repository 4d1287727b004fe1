"""Eager PyTorch's loss and gradients, and how a job's compare with them."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from pipeshard.batch import NARROW_FLOATS, FlatBatch, split_loss
from pipeshard.state import Slot, widened
from pipeshard.workload import Workload

# Of a tensor's norm.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.1}
# A gradient that is zero but for rounding, as that of the keys' bias, is judged by this share of
# the norm of all.
NOISE = 1e-3


@contextlib.contextmanager
def without_dropout() -> Iterator[None]:
    attend = torch.nn.functional.scaled_dot_product_attention

    def attend_to_all(*arguments: Any, **keywords: Any) -> torch.Tensor:
        keywords.pop("dropout_p", None)
        return attend(*arguments[:4], *[0.0] * (len(arguments) > 4), *arguments[5:], **keywords)

    with contextlib.ExitStack() as patches:
        for name in ("dropout", "dropout_", "feature_dropout", "feature_dropout_"):
            for owner in (torch, torch._VF):
                patches.enter_context(mock.patch.object(owner, name, lambda x, *_, **__: x))
        attention = "scaled_dot_product_attention"
        patches.enter_context(mock.patch.object(torch.nn.functional, attention, attend_to_all))
        yield


@contextlib.contextmanager
def in_float32_without_gradients(slots: list[Slot]) -> Iterator[None]:
    kept = [(slot.tensor, slot.tensor.data, slot.tensor.grad) for slot in slots]
    try:
        for tensor, data, _ in kept:
            tensor.grad = None
            if data.dtype in NARROW_FLOATS:
                tensor.data = data.float()
        yield
    finally:
        for tensor, data, gradient in kept:
            tensor.grad = None
            tensor.data, tensor.grad = data, gradient


def eager_gradients(workload: Workload, batch: Any) -> tuple[float, dict[str, torch.Tensor]]:
    flat, slots = FlatBatch(batch), workload.state.slots
    device = slots[0].tensor.device
    copied = flat.rebuilt(
        {name: tensor.to(device, copy=True) for name, tensor in flat.tensors.items()}
    )
    # The model's own updates of its state go to copies.
    updated = [slot for slot in slots if slot.is_updated or slot.kind.name == "BUFFER"]
    copies = {slot: slot.tensor.detach().to(widened(slot.dtype), copy=True) for slot in updated}
    with (
        in_float32_without_gradients(slots),
        workload.state.swapped(copies),
        without_dropout(),
        torch.enable_grad(),
    ):
        loss, _ = split_loss(workload.loss(workload.state.model, copied))
        loss.backward()
        trained = [s for s in slots if s.kind.name == "TRAINED" and s.tensor.grad is not None]
        return loss.item(), {slot.name: slot.tensor.grad.cpu().reshape(-1) for slot in trained}


class Comparison:
    def __init__(self, loss: float, gradients: dict[str, torch.Tensor], precision: str) -> None:
        self._loss, self._gradients = loss, gradients
        self._tolerance = TOLERANCES[precision]
        self._squared_errors: dict[str, float] = {}

    def add(self, name: str, first: int, piece: torch.Tensor) -> None:
        wanted = self._gradients[name][first : first + len(piece)] if name in self._gradients else 0
        error = (piece - wanted).double().square().sum().item()
        self._squared_errors[name] = self._squared_errors.get(name, 0) + error

    def finish(self, loss: float) -> None:
        if not abs(loss - self._loss) <= self._tolerance * max(abs(self._loss), NOISE):
            raise RuntimeError(f"the loss is {loss:.7g}, and PyTorch's is {self._loss:.7g}")
        norms = {
            name: gradient.double().norm().item() for name, gradient in self._gradients.items()
        }
        floor = NOISE * sum(norm**2 for norm in norms.values()) ** 0.5
        for name in norms | self._squared_errors:
            norm = norms.get(name, 0.0)
            error = self._squared_errors.get(name, norm**2) ** 0.5
            if not error <= self._tolerance * max(norm, floor):
                raise RuntimeError(
                    f"the gradient of '{name}' differs from PyTorch's by {error:.3g}, where that"
                    f" has a norm of {norm:.3g}"
                )

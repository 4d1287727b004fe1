"""What a job computes: a model's step, its loss in evaluation mode, and its outputs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pipeshard import _core
from pipeshard.batch import FlatBatch, call_model, default_loss, map_leaves, split_loss
from pipeshard.state import ModelState
from pipeshard.tracing.traces import Traces

Loss = Callable[[Any, Any], Any]
Forward = Callable[[Any, Any], Any]
LOSS = "@loss"


@contextlib.contextmanager
def in_evaluation_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


def outputs_of(
    forward: Forward, model: torch.nn.Module, batch: Any
) -> tuple[dict[str, torch.Tensor], Any]:
    """Its remark is the model's output, with a type for each tensor and None for a cache."""
    tensors = {}

    def take(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf if isinstance(leaf, bool | int | float | str) else None
        tensors[name] = leaf
        return leaf.dtype

    with torch.no_grad():
        return tensors, map_leaves(forward(model, batch), take)


class Workload:
    def __init__(self, state: ModelState, loss: Loss | None, forward: Forward | None) -> None:
        self.state, self._given_loss, self._forward = state, loss, forward
        self.loss = loss or default_loss
        self.training = Traces(state, self._loss_and_metrics, loss, trains=True)
        self._begin_inference(frozenset())

    def _begin_inference(self, constants: frozenset[str]) -> None:
        evaluate, loss = torch.no_grad()(self._loss_and_metrics), self._given_loss
        self.evaluation = Traces(self.state, evaluate, loss, trains=False, constants=constants)
        infer = functools.partial(outputs_of, self._forward or call_model)
        self.inference = Traces(self.state, infer, self._forward, trains=False, constants=constants)

    def take_as_constants(self, names: frozenset[str]) -> None:
        """Workers lack the weights that a plan does not use, such as a head beside the loss's."""
        if names != self.inference.constants:
            self._begin_inference(names)

    def training_batch(self, batch: Any) -> "_core.Batch":
        return self.training.prepare(FlatBatch(batch))[0]

    def batch_to_infer(self, traces: Traces, batch: Any) -> tuple["_core.Batch", Any]:
        with in_evaluation_mode(self.state.model):
            return traces.prepare(FlatBatch(batch))

    def _loss_and_metrics(
        self, model: torch.nn.Module, batch: Any
    ) -> tuple[dict[str, torch.Tensor], None]:
        loss, metrics = split_loss(self.loss(model, batch))
        return {LOSS: loss.float()} | {str(name): m.detach() for name, m in metrics.items()}, None

"""A batch as the tensors in it, and all else that a traced model depends on."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

NARROW_FLOATS = (torch.bfloat16, torch.float16)


class Texts:
    """Stands for the texts that a collator leaves in a batch, which change with every batch."""

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueError("the model or the loss reads a list of texts in the batch; pass tensors")

    __iter__ = __len__ = __getitem__ = _refuse


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def map_leaves(value: Any, function: Callable[[str, Any], Any], path: str = "") -> Any:
    """The same containers, with `function(path, leaf)` for each leaf."""

    def inner(key: object, each: Any) -> Any:
        return map_leaves(each, function, f"{path}.{key}" if path else str(key))

    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, each in value.items():
            mapped[key] = inner(key, each)
        return mapped
    if isinstance(value, list | tuple) and not (value and all(type(v) is str for v in value)):
        items = [inner(index, each) for index, each in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(clone, field.name, inner(field.name, getattr(value, field.name)))
        return clone
    return function(path or "input", value)


class FlatBatch:
    def __init__(self, batch: Any) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.values: dict[str, Hashable] = {}  # The leaves that are constants of a trace.
        self._skeleton = map_leaves(batch, self._take)
        sizes = [tensor.shape[0] for tensor in self.tensors.values() if tensor.dim() > 0]
        if not sizes:
            raise ValueError("the batch has no tensor with rows")
        self.rows = collections.Counter(sizes).most_common(1)[0][0]
        self.shapes = tuple(tensor.shape for tensor in self.tensors.values())
        self.form = tuple(
            (name, tensor.dtype, tensor.dim(), self.counts_rows(name))
            for name, tensor in self.tensors.items()
        )

    def counts_rows(self, name: str) -> bool:
        return bool(self.tensors[name].shape[:1] == (self.rows,))

    def rebuilt(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        """The batch again, with these tensors."""
        return map_leaves(self._skeleton, lambda name, leaf: tensors.get(name, leaf))

    def _take(self, name: str, leaf: Any) -> Any:
        if isinstance(leaf, list | tuple):
            return Texts()
        if leaf is None or isinstance(leaf, bool | int | float | str):
            self.values[name] = leaf
            return leaf
        if not isinstance(leaf, torch.Tensor):
            raise ValueError(f"the batch's '{name}' is a {type(leaf).__name__}; make it a tensor")
        if leaf.numel() == 0 or name in self.tensors:
            raise ValueError(f"the batch's '{name}' is empty, or two of its tensors have that name")
        tensor = leaf.detach().cpu().contiguous()
        self.tensors[name] = tensor.float() if tensor.dtype in NARROW_FLOATS else tensor
        return None


def call_model(model: torch.nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, list | tuple) else model(batch)


def default_loss(model: torch.nn.Module, batch: Any) -> Any:
    output = call_model(model, batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise ValueError("the model's output has no loss; give the batch labels, or pass loss=")
    return loss


def split_loss(returned: Any) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """What a loss function has returned, as its loss and its metrics."""
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    loss, metrics = returned if is_pair and isinstance(returned[1], Mapping) else (returned, {})
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(
            "the loss must be a single float in a tensor, or that and a dict of metrics"
        )
    metrics = {
        name: torch.full((), metric) if isinstance(metric, int | float | torch.SymInt) else metric
        for name, metric in metrics.items()
    }
    for name, metric in metrics.items():
        if not isinstance(metric, torch.Tensor) or metric.numel() != 1:
            raise ValueError(f"the metric '{name}' must be one number")
    return loss, metrics

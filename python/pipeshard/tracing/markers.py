"""Ops that leave in an exported graph what it would otherwise lose. They never run."""

from collections.abc import Sequence

import torch

_library = torch.library.Library("pipeshard", "DEF")
# The result needs a gradient if it is given an anchor that does.
_library.define(
    "state(Tensor batch, Tensor? anchor, str name, int[] size, ScalarType dtype) -> Tensor"
)
_library.define("coming_gradient(Tensor self) -> Tensor")
_library.define(
    "with_gradients(Tensor[] results, Tensor[] coming, Tensor[] inputs, Tensor[] gradients)"
    " -> Tensor[]"
)
# From here on, `hooked` stands for `self`.
_library.define("rebind(Tensor self, Tensor hooked) -> Tensor")


def _state(
    batch: torch.Tensor, anchor: object, name: str, size: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return batch.new_empty(size, dtype=dtype)


def _alike(tensor: torch.Tensor, *_: object) -> torch.Tensor:
    return torch.empty_like(tensor)


def _all_alike(results: list[torch.Tensor], *_: object) -> list[torch.Tensor]:
    return [torch.empty_like(result) for result in results]


for _name, _fake in dict(
    state=_state, coming_gradient=_alike, with_gradients=_all_alike, rebind=_alike
).items():
    torch.library.register_fake(f"pipeshard::{_name}", _fake, lib=_library)

ops = torch.ops.pipeshard
torch.fx.node.has_side_effect(ops.rebind.default)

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
# As RoutedProduct of compiler/ops/internal.h.
_library.define(
    "routed_product(Tensor self, Tensor matrices, Tensor experts, bool sums_slots) -> Tensor"
)


def _routed(
    x: torch.Tensor, matrices: torch.Tensor, experts: torch.Tensor, sums_slots: bool
) -> torch.Tensor:
    return x.new_empty(x.shape[0], 1 if sums_slots else experts.shape[1], matrices.shape[2])


def _state(
    batch: torch.Tensor, anchor: object, name: str, size: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return batch.new_empty(size, dtype=dtype)


def _alike(tensor: torch.Tensor, *_: object) -> torch.Tensor:
    return torch.empty_like(tensor)


def _all_alike(results: list[torch.Tensor], *_: object) -> list[torch.Tensor]:
    return [torch.empty_like(result) for result in results]


for _name, _fake in dict(
    state=_state,
    coming_gradient=_alike,
    with_gradients=_all_alike,
    rebind=_alike,
    routed_product=_routed,
).items():
    torch.library.register_fake(f"pipeshard::{_name}", _fake, lib=_library)

ops = torch.ops.pipeshard
torch.fx.node.has_side_effect(ops.rebind.default)

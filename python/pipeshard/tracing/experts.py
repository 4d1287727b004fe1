"""transformers' mixtures of experts, in a form that leaves each token's rows in its place.

transformers sorts all tokens of a batch by expert, which would keep the batch from being split.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from pipeshard.tracing.markers import ops


def routed_experts(
    self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """As transformers' own implementations of its experts' interface."""

    def project(rows: torch.Tensor, name: str, sums_slots: bool) -> torch.Tensor:
        matrices = getattr(self, name)
        return routed(rows, matrices if self.is_transposed else matrices.mT, sums_slots)

    def routed(rows: torch.Tensor, matrices: torch.Tensor, sums_slots: bool) -> torch.Tensor:
        product: torch.Tensor = ops.routed_product(
            rows.to(matrices.dtype), matrices, top_k_index, sums_slots
        )
        return product

    # Biases are products too, so that they lie with their experts.
    first = "gate_up_proj" if self.has_gate else "up_proj"
    weights = top_k_weights[..., None]
    hidden = project(hidden_states[:, None], first, False)
    if self.has_bias:
        ones = torch.ones_like(weights[:, :1])
        hidden = hidden + routed(ones, getattr(self, first + "_bias")[:, None], False)
    rows = hidden.flatten(0, 1)
    rows = self._apply_gate(rows) if self.has_gate else self.act_fn(rows)
    mixed = project(rows.unflatten(0, top_k_index.shape) * weights, "down_proj", True)[:, 0]
    if self.has_bias:
        mixed = mixed + routed(weights, self.down_proj_bias[:, None], True)[:, 0]
    return mixed.to(hidden_states.dtype)


@contextlib.contextmanager
def routing_experts() -> Iterator[None]:
    """An implementation that the user has registered stays."""
    moe = sys.modules.get("transformers.integrations.moe")
    if moe is None:
        yield
        return
    find = moe.ALL_EXPERTS_FUNCTIONS.get_interface

    def find_ours(*names: Any) -> Any:
        found = find(*names)
        return routed_experts if found.__module__.startswith("transformers") else found

    with mock.patch.object(moe.ALL_EXPERTS_FUNCTIONS, "get_interface", find_ours):
        yield

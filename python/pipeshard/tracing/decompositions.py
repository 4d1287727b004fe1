"""Formulas, mostly PyTorch's own, for the ops that the importer lacks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from pipeshard.tracing.formulas import FORMULAS


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    if op.name() in FORMULAS:
        return FORMULAS[op.name()]
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    if op._can_decompose():
        return op.decompose  # type: ignore[no-any-return]
    return torch._decomp.decomposition_table.get(op)  # type: ignore[no-any-return]


def has_own_derivative(op: Any) -> bool:
    """Autograd differentiates a composite op through its decomposition."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return op.namespace == "aten" and not (
        op._can_decompose() or op._schema.is_mutable or is_random
    )


def derivative_of(
    op: Any, place: int, coming: torch.Tensor, *arguments: Any, **keywords: Any
) -> Any:
    """For the argument in that place. None if it has none, as the weights of a loss."""
    with torch.inference_mode(False), torch.enable_grad():
        arguments[place].requires_grad_()
        try:
            result = op(*arguments, **keywords)
        except RuntimeError as error:
            if "not differentiable" in str(error):
                return None
            raise
        return torch.autograd.grad(result, arguments[place], coming, allow_unused=True)[0]


def fixed_results(op: Any, *arguments: Any, **keywords: Any) -> list[bool]:
    """For each result, whether no gradient passes it, as with the statistics of a norm."""
    with torch.inference_mode(False), torch.enable_grad():
        if not arguments[0].is_floating_point():
            return []
        first = arguments[0].detach().requires_grad_()
        others = tree_map_only(torch.Tensor, torch.clone, (arguments[1:], keywords))
        results = tree_leaves(op(first, *others[0], **others[1]))
    return [isinstance(each, torch.Tensor) and not each.requires_grad for each in results]


@contextlib.contextmanager
def without_mkldnn() -> Iterator[None]:
    """With it, a recurrent layer decomposes into that library's kernel."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)

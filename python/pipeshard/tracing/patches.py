"""Changes to PyTorch that last for an export. None changes a result."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any, cast
from unittest import mock

import torch
from torch.nn.utils import parametrize

from pipeshard.tracing.experts import routing_experts

PARAMETER_MARK = "_stands_for_parameter"
_bincount = torch.bincount
_set_values = parametrize._maybe_set
_register = parametrize._register_parameter_or_buffer


def bincount(
    input: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0
) -> torch.Tensor:
    """With `minlength` the shape is fixed, and an index beyond it is an error when the job runs."""
    if minlength == 0:
        return _bincount(input, weights)
    terms = torch.ones_like(input, dtype=torch.float32) if weights is None else weights
    sums = terms.new_zeros(minlength).scatter_add(0, input.long(), terms)
    return sums.long() if weights is None else sums


def set_values(to: torch.Tensor, values: torch.Tensor) -> None:
    if to is not values:
        _set_values(to, values)


def register_tensor(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    """A parameter's stand-in stays among the parameters, where the real one goes back."""
    if getattr(tensor, PARAMETER_MARK, False):
        module._parameters[name] = cast(Any, tensor)
    else:
        _register(module, name, tensor)


@contextlib.contextmanager
def eager_masks() -> Iterator[None]:
    """Without padding, transformers leaves causality to its attention, unless it is being traced.

    Some of its models then compute something else.
    """
    masks = sys.modules.get("transformers.masking_utils")
    ignores = getattr(masks, "_ignore_causal_mask_sdpa", None)
    if ignores is None:
        yield
        return

    def ignores_as_in_eager(padding_mask: torch.Tensor | None, *sizes: Any, **named: Any) -> Any:
        with mock.patch.object(masks, "is_tracing", lambda _: padding_mask is not None):
            return ignores(padding_mask, *sizes, **named)

    with mock.patch.object(masks, "_ignore_causal_mask_sdpa", ignores_as_in_eager):
        yield


GRAD_PASS = "replace_set_grad_with_hop_pass"
PATCHES = {
    # Making a subgraph of each no_grad block takes time in the square of their number.
    f"torch._export.passes.{GRAD_PASS}.{GRAD_PASS}": lambda *graph: graph,
    # These look at values, for a faster kernel or for a better error.
    "torch.nn.modules.transformer._detect_is_causal_mask": lambda _, is_causal=None, size=None: (
        is_causal is True
    ),
    "torch.bincount": bincount,
    # For a parametrization that lasts one call, as peft's adapters of experts do.
    "torch.nn.utils.parametrize._maybe_set": set_values,
    "torch.nn.utils.parametrize._register_parameter_or_buffer": register_tensor,
    "torch.distributions.Distribution._validate_args": False,
}


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """It is also quiet: the export prints whole graphs and advice, which our messages replace."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.enter_context(torch.fx.traceback.preserve_node_meta())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(routing_experts())
        stack.enter_context(eager_masks())
        for target, replacement in PATCHES.items():
            stack.enter_context(mock.patch(target, replacement))
        yield

"""Traces the backward passes that a model spells out: custom functions, and hooks on tensors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from unittest import mock

import torch
import torch.utils.checkpoint

from pipeshard.tracing.markers import ops


class Observer(Protocol):
    def refuse(self, reason: str) -> None: ...
    def count_writes(self) -> int: ...


@contextlib.contextmanager
def in_backward_pass(observer: Observer) -> Iterator[None]:
    writes = observer.count_writes()
    with torch.no_grad():
        yield
    if observer.count_writes() != writes:
        observer.refuse("a backward pass changes a buffer, which only a forward pass can")


class Context(torch.autograd.function.FunctionCtx):
    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(needs_gradient(each) for each in arguments)
        self.to_save: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()
        self.dirty_tensors: tuple[Any, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def needs_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def run_forward(function: Any, context: Context, arguments: tuple[Any, ...]) -> Any:
    with torch.no_grad():
        if function.setup_context is torch.autograd.Function.setup_context:
            return function.forward(context, *arguments)
        returned = function.forward(*arguments)
        function.setup_context(context, arguments, returned)
        return returned


def trace_function(function: Any, arguments: tuple[Any, ...], observer: Observer) -> Any:
    context = Context(arguments)
    wants_gradients = any(context.needs_input_grad)
    if function is torch.utils.checkpoint.CheckpointFunction:  # The planner recomputes.
        with torch.set_grad_enabled(wants_gradients):
            return arguments[0](*arguments[2:])
    returned = run_forward(function, context, arguments)
    results = list(as_tuple(returned))
    places = [
        place
        for place, result in enumerate(results)
        if isinstance(result, torch.Tensor)
        and result.is_floating_point()
        and not any(result is fixed for fixed in context.non_differentiable)
    ]
    if not wants_gradients or not places:
        return returned
    if context.dirty_tensors:
        observer.refuse(f"{function.__name__} changes its input in place")
    with in_backward_pass(observer):
        coming = [torch.zeros_like(r) if isinstance(r, torch.Tensor) else None for r in results]
        for place in places:
            coming[place] = ops.coming_gradient(results[place])
        gradients = as_tuple(function.backward(context, *coming))
    pairs = zip(arguments, gradients, strict=False)
    given = [pair for pair in pairs if needs_gradient(pair[0]) and pair[1] is not None]
    joined = ops.with_gradients(
        [results[place] for place in places],
        [coming[place] for place in places],
        [argument for argument, _ in given],
        [gradient for _, gradient in given],
    )
    for place, result in zip(places, joined, strict=True):
        results[place] = result
    return tuple(results) if isinstance(returned, tuple) else results[0]


@contextlib.contextmanager
def tracing_functions(observer: Observer) -> Iterator[None]:
    """Function.apply goes on to its base class, also where a model has kept the bound method."""
    apply = classmethod(lambda function, *arguments: trace_function(function, arguments, observer))
    # The planner chooses what to recompute, so a checkpoint only runs its function.
    checkpoints = torch.utils.checkpoint, "_checkpoint_without_reentrant_generator"
    with (
        mock.patch.object(torch.autograd.function._SingleLevelFunction, "apply", apply),
        mock.patch.object(*checkpoints, lambda *_, **__: iter([None])),
    ):
        yield


def with_hook(tensor: torch.Tensor, hook: Callable[[Any], Any], observer: Observer) -> torch.Tensor:
    with in_backward_pass(observer):
        coming = ops.coming_gradient(tensor)
        gradient = coming.clone()
        version = gradient._version
        returned = hook(gradient)
    if returned is None and gradient._version == version:
        observer.refuse(
            "a gradient's hook returns nothing, and workers run no Python for its side effects"
        )
    gradient = gradient if returned is None else returned
    return ops.with_gradients([tensor], [coming], [tensor], [gradient])[0]

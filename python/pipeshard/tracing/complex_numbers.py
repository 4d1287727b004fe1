"""Complex tensors as two real ones, as far as rotary embeddings need them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map


class Pair(NamedTuple):
    real: Any
    imag: Any


# They only move elements, so each part takes them alone.
MOVES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "alias"}
MOVES |= {"expand", "permute", "transpose", "slice", "select", "narrow", "index", "index_select"}
MOVES |= {"contiguous", "clone", "detach", "repeat", "cat", "stack", "to", "_to_copy", "neg"}


def is_pair(value: object) -> bool:
    return isinstance(value, Pair)


def as_pair(value: Any) -> Pair:
    return value if is_pair(value) else Pair(value, value * 0)


def multiply(a: Any, b: Any) -> Pair:
    if not is_pair(a):
        a, b = b, a
    if not is_pair(b):
        return Pair(a.real * b, a.imag * b)
    return Pair(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def add(a: Any, b: Any, alpha: float = 1) -> Pair:
    return Pair(*(x + alpha * y for x, y in zip(as_pair(a), as_pair(b), strict=True)))


def move(op: Any, *arguments: Any, **keywords: Any) -> Pair:
    def part(index: int, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return value.to_real()
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return as_pair(value)[index] if is_float or is_pair(value) else value

    given = (arguments, keywords)
    parts = (tree_map(functools.partial(part, index), given, is_leaf=is_pair) for index in (0, 1))
    return Pair(*(op(*own, **named) for own, named in parts))


FORMULAS: dict[str, Callable[..., Any]] = {
    "view_as_complex": lambda x: Pair(x[..., 0], x[..., 1]),
    "view_as_real": lambda z: torch.stack(z, -1),
    "complex": lambda *parts: Pair(*(x.clone() for x in torch.broadcast_tensors(*parts))),
    "polar": lambda length, angle: Pair(length * angle.cos(), length * angle.sin()),
    "real": lambda z: z.real.view_as(z.real),
    "imag": lambda z: z.imag.view_as(z.imag),
    "conj": lambda z: Pair(z.real, -z.imag),
    "_conj": lambda z: Pair(z.real, -z.imag),
    "mul": multiply,
    "add": add,
    "sub": lambda a, b, alpha=1: add(a, b, -alpha),
}


def formula_for(op: Any, gives_complex: bool) -> Callable[..., Any] | None:
    """For an op that takes or gives a complex tensor."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or op._schema.is_mutable:
        return None
    return functools.partial(move, op) if name in MOVES and gives_complex else FORMULAS.get(name)

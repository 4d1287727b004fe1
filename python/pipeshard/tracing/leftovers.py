"""Tensors and flags that a call leaves in Python objects: harmless, unless the next one differs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CellType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from pipeshard.batch import tensors_in

Holder = dict[Any, Any] | list[Any] | CellType
ABSENT = object()


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def entries_of(holder: Holder) -> dict[Any, Any]:
    if isinstance(holder, CellType):
        return {"": contents_of(holder)}
    return dict(enumerate(holder) if isinstance(holder, list) else holder)


def is_left(old: Any, new: Any) -> bool:
    if new is old:
        return False
    is_flag = isinstance(old, bool) and isinstance(new, bool)
    return is_flag or any(isinstance(tensor, FakeTensor) for tensor in tensors_in(new))


@dataclass(frozen=True)
class Leftover:
    name: str
    holder: Holder
    key: Any
    old: Any

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(entries_of(self.holder).get(self.key))

    def take_back(self) -> None:
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = self.old
        elif self.old is ABSENT:
            del self.holder[self.key]
        else:
            self.holder[self.key] = self.old


class Holders:
    """What some dicts, lists and cells hold before a call."""

    def __init__(self, labelled: Iterable[tuple[str, Holder]]) -> None:
        self._before = [(label, holder, entries_of(holder)) for label, holder in labelled]

    def take_back(self) -> list[Leftover]:
        """Undoes the traced tensors and flipped flags that have come since, and returns them."""
        found = [
            Leftover(f"{label}{key}", holder, key, old.get(key, ABSENT))
            for label, holder, old in self._before
            for key, new in entries_of(holder).items()
            if is_left(old.get(key), new)
        ]
        for each in reversed(found):
            each.take_back()
        return found


class Flow(TorchFunctionMode):
    """Notes which tensors are read, and which follow from the sources."""

    def __init__(self, sources: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.following = {id(tensor): tensor for tensor in sources}
        self.read: dict[int, torch.Tensor] = {}
        self.calls: list[str] = []

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        given = {id(tensor): tensor for tensor in tensors_in((arguments, keywords))}
        returned = function(*arguments, **(keywords or {}))
        self.read |= given
        self.calls.append(getattr(function, "__name__", ""))
        if any(key in self.following for key in given):
            written = arguments[0] if function is torch.Tensor.__setitem__ else returned
            self.following |= {id(tensor): tensor for tensor in tensors_in(written)}
        return returned


def carried_over(
    call: Callable[[], object],
    leftovers: list[Leftover],
    batch: Iterable[torch.Tensor],
    state: Iterable[torch.Tensor],
) -> list[str]:
    """Those that a second call reads, and that follow from the batch, a weight or their past.

    A cache of constants is none, nor is a tensor that is kept for a log, or the state itself.
    A flag counts if the second call runs other ops than the first.
    """
    own = {id(tensor): tensor for tensor in state}
    past = [tensor for each in leftovers for tensor in each.tensors()]
    with Flow([*batch, *past, *(each for each in own.values() if each.requires_grad)]) as first:
        call()
    left = [(each.name, id(tensor)) for each in leftovers for tensor in each.tensors()]
    with Flow(()) as second:
        call()
    carried = first.following.keys() & second.read.keys() - own.keys()
    flags = {each.name for each in leftovers if isinstance(each.old, bool)}
    names = {name for name, key in left if key in carried}
    return sorted(names | flags if first.calls != second.calls else names)

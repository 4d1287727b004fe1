"""What stands between a script and the tensors of which the workers may have newer values."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# Reading these needs no values.
PROPERTIES = "shape dtype device layout ndim is_cpu is_cuda is_meta is_leaf is_sparse grad".split()  # noqa: SIM905
METHODS = ["size", "dim", "numel", "element_size", "is_floating_point", "__len__", "requires_grad_"]
WITHOUT_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in [*PROPERTIES, "requires_grad"]),
    *(getattr(torch.Tensor, name) for name in METHODS),
}

_fetchers: dict[int, "BeforeReading"] = {}  # By the id of a stale tensor.


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """Stale tensors are used as they are. It also decorates functions."""
    with torch._C.DisableTorchFunctionSubclass():
        yield


class BeforeReading:
    """A hook that a copy of the model, or a forked process, does not take along."""

    def __init__(self, action: Callable[[], None] | None = None) -> None:
        self._action, self._process = action, os.getpid()

    def __call__(self, *_: object) -> None:
        is_ours = os.getpid() == self._process and not torch.compiler.is_exporting()
        if self._action is not None and is_ours:
            self._action()

    def __reduce__(self) -> tuple[type["BeforeReading"], tuple[()]]:
        self()
        return BeforeReading, ()


def fetch(tensor: Any) -> Any:
    if id(tensor) in _fetchers:
        _fetchers[id(tensor)]()
        mark_fresh(tensor)
    return tensor


@functools.cache
def stale_class(usual: type) -> type:
    def call(
        _: type, function: Any, types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function not in WITHOUT_VALUES:
            for each in tree_leaves((arguments, keywords)):
                fetch(each)
        with unguarded():
            return function(*arguments, **keywords or {})

    members = {
        "__torch_function__": classmethod(call),
        "__deepcopy__": lambda self, memo: copy.deepcopy(fetch(self), memo),
        "__reduce_ex__": lambda self, protocol: fetch(self).__reduce_ex__(protocol),
        "__slots__": (),
    }
    return type(usual.__name__, (usual,), members)


def mark_stale(tensor: torch.Tensor, fetcher: BeforeReading) -> None:
    """Gives it a class under which any use of its values calls the fetcher first."""
    if id(tensor) not in _fetchers:
        _fetchers[id(tensor)] = fetcher
        usual: Any = type(tensor)
        tensor.__class__ = stale_class(usual)


def mark_fresh(tensor: torch.Tensor) -> BeforeReading | None:
    fetcher = _fetchers.pop(id(tensor), None)
    if fetcher is not None:
        tensor.__class__ = type(tensor).__base__
    return fetcher


@contextlib.contextmanager
def as_usual(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Stale tensors have their own classes meanwhile."""
    fetchers = [(tensor, mark_fresh(tensor)) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, fetcher in fetchers:
            if fetcher is not None:
                mark_stale(tensor, fetcher)


class GuardedState(MutableMapping[Any, Any]):
    """Stands for an optimizer's `state`. It fetches before each use, and tells of changes."""

    def __init__(self, table: dict[Any, Any], fetcher: BeforeReading) -> None:
        self.table, self._fetcher = table, fetcher
        self._before_use: list[object] | None = None

    def has_changed(self) -> bool:
        """Since the first use after the last call of this."""
        if self._before_use is not None and self._before_use != self._look():
            return True
        self._before_use = None
        return False

    def _look(self) -> list[object]:
        return [
            (id(weight), key, id(value), getattr(value, "_version", 0))
            for weight, state in self.table.items()
            for key, value in state.items()
        ]

    def _use(self) -> dict[Any, Any]:
        self._fetcher()
        if self._before_use is None:
            self._before_use = self._look()
        return self.table

    def __getitem__(self, key: Any) -> Any:
        return self._use()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._use()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._use()[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._use()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._use())

    def __len__(self) -> int:
        return len(self._use())

    def __reduce__(self) -> Any:
        return self._use().__reduce__()


def state_table(optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    """Without fetching."""
    return getattr(optimizer.state, "table", optimizer.state)  # type: ignore[no-any-return]

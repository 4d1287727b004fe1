"""The Python values that a trace takes for constants, so that a change of one is not missed."""

import dis
import functools
import inspect
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any

import torch

from pipeshard.tracing.leftovers import Holder, Holders, contents_of

Place = tuple[str, Callable[[], Any]]  # A name for messages, and what reads it.
PLAIN = (bool, int, float, str, type(None))
LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(torch.__file__).parents[1]))
BOUND = (FunctionType, MemberDescriptorType, staticmethod, classmethod)
HOOKS = "(hooks)"  # Names the place that counts a module's.
DEPTH = 6  # Of attributes, items and calls.
MOST_ITEMS = 32


def is_of_library(path: str | None) -> bool:
    return path is None or path.startswith(LIBRARIES)


def names_in(code: CodeType) -> frozenset[str]:
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    texts = [each for each in code.co_consts if isinstance(each, str)]
    return frozenset(code.co_names).union(texts, *inner)


@functools.cache
def globals_in(code: CodeType) -> frozenset[str]:
    inner = [globals_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return frozenset(own).union(*inner)


def item_of(items: list[Any], index: int) -> Any:
    return items[index] if index < len(items) else None


def items_of(label: str, table: Mapping[Any, Any], keys: Any) -> list[Place]:
    return [(f"{label}{key}", functools.partial(table.get, key)) for key in keys]


def places_in_model(model: torch.nn.Module, label: str = "") -> Iterator[Place]:
    configs = set()
    for path, module in model.named_modules(prefix=label):
        prefix, own = path + "." if path else "", vars(module)
        yield from items_of(
            prefix, own, [k for k in own if isinstance(own[k], (*PLAIN, torch.Tensor))]
        )
        yield from items_of(prefix, module._modules, module._modules)
        yield prefix + HOOKS, module._forward_hooks.__len__
        config = getattr(own.get("config"), "__dict__", None)
        if config is not None and id(config) not in configs:
            configs.add(id(config))
            yield from items_of(
                f"{prefix}config.", config, [k for k in config if isinstance(config[k], PLAIN)]
            )


class Search:
    """Follows the names in a script's own code, from a function to all that it may read."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.places = list(places_in_model(model))
        self.lists: list[tuple[str, list[Any], int]] = []  # With their lengths.
        self.holders: dict[int, tuple[str, Holder]] = {}
        self._objects: dict[int, tuple[str, Any]] = {}
        self._names: set[str] = set()  # In all of the script's code that was met.
        self._modules = set(model.modules())
        self._seen: dict[tuple[int, frozenset[str]], object] = {}
        for path, module in model.named_modules():
            self._hold(path + "." if path else "", vars(module))
            self.follow_call(path, module)

    def follow_handovers(self) -> None:
        """One function may hand an object to another, which names the rest of the way."""
        names = frozenset(self._names)
        for label, value in list(self._objects.values()):
            self._follow(label, value, names, DEPTH)

    def _hold(self, prefix: str, holder: Holder) -> None:
        self.holders.setdefault(id(holder), (prefix, holder))

    def follow_call(
        self, label: str, called: Any, *arguments: Any, depth: int = DEPTH, in_library: bool = False
    ) -> None:
        given = list(arguments)
        while isinstance(called, functools.partial):
            given += [*called.args, *called.keywords.values()]
            called = called.func
        given.append(getattr(called, "__self__", called))
        if not inspect.isroutine(called):
            called = getattr(called, "forward", None) or getattr(called, "__call__", None)  # noqa: B004
        function = inspect.unwrap(getattr(called, "__func__", called))
        if not isinstance(function, FunctionType):
            return
        if is_of_library(function.__code__.co_filename) and not in_library:
            return
        names = names_in(function.__code__)
        cells = [*zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)]
        if not is_of_library(function.__code__.co_filename):
            self._names |= names
        self._hold("", function.__globals__)
        for name, cell in cells:
            self._hold(name, cell)
        given += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for value in given:
            if value is not function:
                self._follow(label, value, names, depth)
        places = items_of("", function.__globals__, globals_in(function.__code__))
        places += [(name, functools.partial(contents_of, cell)) for name, cell in cells]
        self._watch(places, names, depth)

    def _watch(self, places: list[Place], names: frozenset[str], depth: int) -> None:
        for label, read in places:
            if not inspect.ismethod(value := read()):  # Each read makes a new one.
                self.places.append((label, read))
            self._follow(label, value, names, depth - 1)

    def _follow(self, label: str, value: Any, names: frozenset[str], depth: int) -> None:
        if (
            depth <= 0
            or isinstance(value, (*PLAIN, torch.Tensor))
            or (id(value), names) in self._seen
        ):
            return
        self._seen[id(value), names] = value
        if isinstance(value, torch.nn.Module) and value not in self._modules:
            self._modules.update(value.modules())
            self.places += places_in_model(value, label)
            for path, module in value.named_modules(prefix=label):
                self._hold(path + ".", vars(module))
        if isinstance(value, dict | list):
            self._hold(label + ".", value)
        if isinstance(value, dict):
            keys = names & value.keys() or list(value if len(value) <= MOST_ITEMS else ())
            self._watch(items_of(label + ".", value, keys), names, depth)
        elif isinstance(value, list):
            self.lists.append((label, value, len(value)))
            indices = range(len(value) if len(value) <= MOST_ITEMS else 0)
            self._watch(
                [(f"{label}[{i}]", functools.partial(item_of, value, i)) for i in indices],
                names,
                depth,
            )
        elif not (inspect.ismodule(value) and is_of_library(getattr(value, "__file__", None))):
            self._follow_object(label, value, names, depth)

    def _follow_object(self, label: str, value: Any, names: frozenset[str], depth: int) -> None:
        """It reads what is stored. A property could do anything, so only its code is followed."""
        prefix = label + "." if label else ""
        if isinstance(own := getattr(value, "__dict__", None), dict):
            self._hold(prefix, own)
            if not callable(value) and not inspect.ismodule(value):
                self._objects.setdefault(id(value), (label, value))
        for name in (name for name in names if not name.startswith("__")):
            found = inspect.getattr_static(value, name, ...)
            if isinstance(found, property):
                self.follow_call(label, found.fget, value, depth=depth - 1)
            elif found is not ... and (isinstance(found, BOUND) or not hasattr(found, "__get__")):
                read = functools.partial(getattr, value, name, None)
                self._watch([(prefix + name, read)], names, depth)
        if isinstance(value, torch.nn.Module):
            for name in names & value._modules.keys():
                self._follow(prefix + name, value._modules[name], names, depth - 1)
        elif callable(value) and not isinstance(value, type):
            self.follow_call(label, value, depth=depth)


@dataclass(frozen=True)
class Relay:
    """A function that reads no Python value itself, but calls the targets, which may."""

    function: Callable[..., Any]
    targets: list[Callable[..., Any]]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class PythonValues:
    def __init__(self, model: torch.nn.Module, loss: Callable[..., Any] | None) -> None:
        search = Search(model)
        if isinstance(loss, Relay):
            for each in loss.targets:
                search.follow_call("loss", each, model, in_library=True)
        elif loss is not None:
            search.follow_call("loss", loss, model)
        search.follow_handovers()
        self._places, self._lists = search.places, search.lists
        self._holders = search.holders
        self._values = [read() for _, read in self._places]

    def holders(self) -> Holders:
        return Holders(self._holders.values())

    def first_change(self) -> str | None:
        for (name, read), old in zip(self._places, self._values, strict=True):
            new = read()
            if new is not old and not (
                type(new) is type(old) and isinstance(new, PLAIN) and new == old
            ):
                return name
        return None

    def changed_numbers(self) -> list[str]:
        """As in a counter of calls. A flag or a cache that the first call sets is harmless."""
        changed = (
            name
            for (name, read), old in zip(self._places, self._values, strict=True)
            if type(old) in (int, float) and (type(read()) is not type(old) or read() != old)
        )
        return list(dict.fromkeys(changed))

    def take_back_appends(self) -> list[str]:
        """Returns the lists that have grown. One that the model empties again is harmless."""
        grown = [
            (name, items, length) for name, items, length in self._lists if len(items) > length
        ]
        for _, items, length in grown:
            del items[length:]
        return list(dict.fromkeys(name for name, _, _ in grown))

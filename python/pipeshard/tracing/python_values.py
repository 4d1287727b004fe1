"""The Python values that a trace takes for constants, so that a change of one is not missed."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

import torch

Place = tuple[str, Mapping[Any, Any], Any]  # A name for messages, a table, and a key in it.
PLAIN = (bool, int, float, str, type(None))


class Cells(dict[str, Any]):
    """Gives the present contents of a closure's cells."""

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key].cell_contents
        except ValueError:
            return default


def names_in(code: CodeType) -> set[str]:
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    texts = [each for each in code.co_consts if isinstance(each, str)]
    return set(code.co_names).union(texts, *inner)


def places_in_model(model: torch.nn.Module) -> Iterator[Place]:
    configs = set()
    for path, module in model.named_modules():
        prefix = path + "." if path else ""
        own = vars(module)
        yield from (
            (prefix + key, own, key) for key in own if isinstance(own[key], (*PLAIN, torch.Tensor))
        )
        yield from ((prefix + key, module._modules, key) for key in module._modules)
        config = getattr(own.get("config"), "__dict__", None)
        if config is not None and id(config) not in configs:
            configs.add(id(config))
            yield from (
                (f"{prefix}config.{k}", config, k) for k in config if isinstance(config[k], PLAIN)
            )


def places_in_function(function: Any, depth: int = 3) -> Iterator[Place]:
    """Those that its code names: in its closure, its module, and the objects found there."""
    owner = getattr(function, "__self__", function)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):  # An object that is called, or a functools.partial.
        function = (
            getattr(function, "func", None)
            or getattr(function, "forward", None)
            or type(function).__call__
        )
        function = getattr(function, "__func__", function)
    if depth == 0 or not inspect.isfunction(function):
        return
    names = names_in(function.__code__)
    cells = Cells(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    roots = [(cells, key) for key in cells] + [(function.__globals__, key) for key in names]
    for table, key in [*roots, ({"self": owner}, "self")]:
        value = table.get(key, ...)
        if isinstance(value, (*PLAIN, torch.Tensor)):
            yield key, table, key
        elif inspect.isfunction(value):
            if value is not function and value.__globals__ is function.__globals__:
                yield from places_in_function(value, depth - 1)
        elif not inspect.ismodule(value):
            fields = value if type(value) is dict else getattr(value, "__dict__", {})
            named = [
                name for name in names if isinstance(fields.get(name, ...), (*PLAIN, torch.Tensor))
            ]
            yield from ((f"{key}.{name}", fields, name) for name in named)


class PythonValues:
    def __init__(self, model: torch.nn.Module, loss: Callable[..., Any] | None = None) -> None:
        self._places = [*places_in_model(model), *places_in_function(loss)]
        self._values = [table.get(key) for _, table, key in self._places]
        self._hook_tables = [module._forward_hooks for module in model.modules()]
        self._hooks = sum(map(len, self._hook_tables))

    def first_change(self) -> str | None:
        for (name, table, key), old in zip(self._places, self._values, strict=True):
            new = table.get(key)
            if new is not old and not (
                type(new) is type(old) and isinstance(new, PLAIN) and new == old
            ):
                return name
        return None if sum(map(len, self._hook_tables)) == self._hooks else "a module's hooks"

    def changed_numbers(self) -> list[str]:
        """As in a counter of calls. A flag or a cache that the first call sets is harmless."""
        return [
            name
            for (name, table, key), old in zip(self._places, self._values, strict=True)
            if type(old) in (int, float)
            and (type(table.get(key)) is not type(old) or table[key] != old)
        ]

"""The numbers of a trace, some of which follow from the batch's sizes, and when it holds."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBERS = (bool, int, float, *SYMBOLIC)


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


class Sizes:
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self.fake_mode = inputs[0].fake_mode
        self._environment = self.fake_mode.shape_env
        self._inputs = inputs
        self._symbols = {
            symbol for size in self._input_sizes() for symbol in getattr(size, "free_symbols", ())
        }
        self._indices: dict[object, int] = {}
        self._table: list[Any] = []

    def index_of(self, number: Any) -> int:
        entry = expression_of(number)
        key = entry if isinstance(entry, sympy.Basic) else repr(entry)  # -0.0 is not 0.
        if key not in self._indices:
            self._indices[key] = len(self._table)
            self._table.append(entry)
        return self._indices[key]

    def depends_on_data(self, number: Any) -> bool:
        return not self._symbols.issuperset(getattr(expression_of(number), "free_symbols", ()))

    def is_open(self, index: int, axis: int) -> bool:
        """Whether the trace holds for other sizes of that input."""
        return bool(getattr(expression_of(self._inputs[index].shape[axis]), "free_symbols", ()))

    def numbers_for(self, shapes: Sequence[torch.Size]) -> list[float] | None:
        """None if the trace does not hold for inputs of these shapes."""
        given = [sympy.Integer(size) for shape in shapes for size in shape]
        pairs = list(zip(map(sympy.sympify, self._input_sizes()), given, strict=True))
        values = {traced: size for traced, size in pairs if traced.is_Symbol}
        if any(traced.xreplace(values) != size for traced, size in pairs) or not self._allows(
            values
        ):
            return None
        return [self._evaluate(entry, values) for entry in self._table]

    def _input_sizes(self) -> list[Any]:
        return [expression_of(size) for tensor in self._inputs for size in tensor.shape]

    def _allows(self, values: dict[Any, Any]) -> bool:
        environment = self._environment
        # The trace takes every open size to be more than 1.
        if any(size < 2 or size not in environment.var_to_range[s] for s, size in values.items()):
            return False
        deferred = [each for some in environment.deferred_runtime_asserts.values() for each in some]
        conditions = {environment.replace(each.expr) for each in [*environment.guards, *deferred]}
        return all(condition.xreplace(values) is not sympy.false for condition in conditions)

    def _evaluate(self, entry: Any, values: dict[Any, Any]) -> float:
        if isinstance(entry, sympy.Basic):
            entry = self._environment.replace(entry).xreplace(values)
            if entry.free_symbols:
                return math.nan
            if entry in (sympy.true, sympy.false):
                return float(bool(entry))
        return float(entry)

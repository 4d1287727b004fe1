"""Exports a function of a model and a batch, with dynamic shapes."""

import contextlib
import gc
import linecache
import pickle
import random
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from pipeshard.batch import FlatBatch
from pipeshard.errors import UnsupportedError
from pipeshard.state import ModelState, Slot
from pipeshard.tracing.gradients import tracing_functions
from pipeshard.tracing.leftovers import Leftover, carried_over
from pipeshard.tracing.patches import exporting
from pipeshard.tracing.python_values import HOOKS, PythonValues
from pipeshard.tracing.watcher import NOT_THE_USERS, Watcher

# Gives the outputs by name, and whatever its caller needs to make sense of them.
Function = Callable[[torch.nn.Module, Any], tuple[dict[str, torch.Tensor], Any]]
OpenSizes = set[tuple[str, int]]  # By the input's name and the axis.


@dataclass
class Export:
    program: torch.export.ExportedProgram
    output_names: list[str]
    remark: Any
    refusals: list[str]
    updated: list[Slot]  # Batch norm's statistics are not among them.


def describe_line(line: tuple[str, int]) -> str:
    path, number = line
    return f"{path}:{number}: {linecache.getline(path, number).strip()}" if path else ""


def with_line(reason: str, line: tuple[str, int]) -> str:
    return f"{reason}\n    {describe_line(line)}" if line[0] else reason


class Wrapper(torch.nn.Module):
    def __init__(self, state: ModelState, run: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        self.model = state.model
        self.anchor = torch.nn.Parameter(torch.zeros((), device="cpu"))
        self.run = run

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.run(self.anchor, tensors)


class Exporter:
    def __init__(self, state: ModelState, function: Function, loss: Any, batch: FlatBatch) -> None:
        self._loss = loss
        self._state, self._function, self._batch = state, function, batch
        self._originals = {slot: slot.tensor for slot in state.slots}
        self._refusals: list[str] = []
        self._output_names: list[str] = []
        self._remark: Any = None
        self._updated: list[Slot] = []
        self._adds_hooks = False
        self._leftovers: list[Leftover] = []
        self._carried: list[str] = []

    def export(self, open_sizes: OpenSizes) -> Export:
        """A first call may install hooks, as for transformers' hidden states. A second must not."""
        exported = self._export(open_sizes, self._run)
        if self._adds_hooks:
            exported = self._export(open_sizes, self._run)
        if self._leftovers and not exported.refusals:
            self._export(set(), self._run_twice)
            exported.refusals.extend(
                f"forward leaves a value in '{name}' for its next call, which a step cannot do;"
                " update a registered buffer in place"
                for name in self._carried
            )
        return exported

    def _export(self, open_sizes: OpenSizes, run: Callable[..., Any]) -> Export:
        # One tensor under two names would become one input.
        examples = tuple(tensor.clone() for tensor in self._batch.tensors.values())
        sizes = tuple(
            {
                axis: torch.export.Dim.AUTO
                for axis in range(tensor.dim())
                if (name, axis) in open_sizes
            }
            for name, tensor in self._batch.tensors.items()
        )
        wrapper = Wrapper(self._state, run)
        try:
            with exporting():
                program = torch.export.export(
                    wrapper, examples, dynamic_shapes=(sizes,), strict=False
                )
        except GuardOnDataDependentSymNode as error:
            reason = "the control flow or a shape depends on the data; use torch.where or a mask"
            raise UnsupportedError([*self._refusals, with_line(reason, line_of(error))]) from None
        return Export(program, self._output_names, self._remark, self._refusals, self._updated)

    def _watcher(self, anchor: torch.Tensor, example: torch.Tensor) -> Watcher:
        watcher = Watcher(self._state, example, anchor)
        for slot, original in self._originals.items():
            if slot.places[0][1]:  # Those outside the model are met on the way.
                watcher.add_stand_in(slot, original)
        return watcher

    def _run_twice(self, anchor: torch.Tensor, tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """Only to learn what one call passes on to the next."""
        watcher = self._watcher(anchor, tensors[0])
        stand_ins = dict(watcher.stand_ins)
        named = dict(zip(self._batch.tensors, tensors, strict=True))
        holders = PythonValues(self._state.model, self._loss).holders()
        try:
            with self._state.swapped(stand_ins), tracing_functions(watcher), watcher:
                self._carried = carried_over(
                    lambda: self._function(self._state.model, self._batch.rebuilt(named)),
                    self._leftovers,
                    tensors,
                    stand_ins.values(),
                )
        finally:
            holders.take_back()
        return anchor.clone()

    def _run(
        self, anchor: torch.Tensor, tensors: tuple[torch.Tensor, ...]
    ) -> tuple[torch.Tensor, ...]:
        watcher = self._watcher(anchor, tensors[0])
        stand_ins = dict(watcher.stand_ins)
        batch = self._batch.rebuilt(dict(zip(self._batch.tensors, tensors, strict=True)))
        values, chance = PythonValues(self._state.model, self._loss), states_of_chance()
        holders = values.holders()
        try:
            with self._state.swapped(stand_ins), tracing_functions(watcher), watcher:
                outputs, self._remark = self._function(self._state.model, batch)
                outputs = {name: tensor.clone() for name, tensor in outputs.items()}
                new = {s: s.tensor for s, tensor in stand_ins.items() if s.tensor is not tensor}
                replaced = [slot.name for slot in watcher.write_back(new)]
                self._updated = [s for s, tensor in watcher.stand_ins.items() if tensor._version]
        finally:
            self._refusals = [with_line(*refusal) for refusal in watcher.refusals]
            self._refusals += [
                f"forward appends to '{name}', which a step cannot do; return a metric instead"
                for name in values.take_back_appends()
            ]
            numbers = values.changed_numbers()
            self._leftovers = holders.take_back()
        changed = replaced + numbers
        self._adds_hooks = any(name.endswith(HOOKS) for name in changed)
        self._refusals += [
            f"forward assigns to '{name}', which a step cannot do" for name in changed
        ]
        now = states_of_chance()
        if any(each not in now for each in chance):
            self._refusals.append(
                "forward draws from Python's or NumPy's random, which workers cannot; use"
                " torch's, or put the draw in the batch"
            )
        self._output_names = list(outputs)
        return tuple(outputs.values())


def line_of(error: BaseException) -> tuple[str, int]:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*NOT_THE_USERS, "<string>"))]
    return (own[-1].filename, own[-1].lineno or 0) if own else ("", 0)


def states_of_chance() -> list[object]:
    """Of Python's generator and all of NumPy's. An export would keep one draw for every step."""
    generators = [
        each for each in gc.get_objects() if issubclass(type(each), numpy.random.BitGenerator)
    ]
    return [random.getstate(), *((each, pickle.dumps(each.state)) for each in generators)]


def export(
    state: ModelState, function: Function, loss: Any, batch: FlatBatch, open_sizes: OpenSizes
) -> Export:
    """`function` calls `loss`. What cannot be traced with open sizes is traced with the batch's."""
    if open_sizes:
        with contextlib.suppress(Exception):
            return Exporter(state, function, loss, batch).export(open_sizes)
    try:
        return Exporter(state, function, loss, batch).export(set())
    except ValueError:
        raise
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        reason = f"PyTorch cannot export it: {type(error).__name__}: {summary}"
        if loss is None and isinstance(error, TypeError):
            reason += (
                "\nThe model gets the whole batch, unless loss=lambda model, batch: ... is given."
            )
        raise UnsupportedError([with_line(reason, line_of(error))]) from error

"""Exports a function of a model and a batch, with dynamic shapes."""

import contextlib
import io
import linecache
import logging
import random
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from pipeshard.batch import FlatBatch
from pipeshard.errors import UnsupportedError
from pipeshard.state import ModelState
from pipeshard.tracing.gradients import tracing_functions
from pipeshard.tracing.python_values import PythonValues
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
    def __init__(self, state: ModelState, function: Function, batch: FlatBatch) -> None:
        self._state, self._function, self._batch = state, function, batch
        self._originals = {slot: slot.tensor for slot in state.slots}
        self._refusals: list[str] = []
        self._output_names: list[str] = []
        self._remark: Any = None

    def export(self, open_sizes: OpenSizes) -> Export:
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
        wrapper = Wrapper(self._state, self._run)
        try:
            with quietly(), flat_graphs(), torch.inference_mode(False), torch.enable_grad():
                program = torch.export.export(
                    wrapper, examples, dynamic_shapes=(sizes,), strict=False
                )
        except GuardOnDataDependentSymNode as error:
            reason = "the control flow or a shape depends on the data; use torch.where or a mask"
            raise UnsupportedError([*self._refusals, with_line(reason, line_of(error))]) from None
        return Export(program, self._output_names, self._remark, self._refusals)

    def _run(
        self, anchor: torch.Tensor, tensors: tuple[torch.Tensor, ...]
    ) -> tuple[torch.Tensor, ...]:
        watcher = Watcher(self._state, tensors[0], anchor)
        for slot, original in self._originals.items():
            if slot.places[0][1]:  # Those outside the model are met on the way.
                watcher.add_stand_in(slot, original)
        stand_ins = dict(watcher.stand_ins)
        batch = self._batch.rebuilt(dict(zip(self._batch.tensors, tensors, strict=True)))
        values, chance = PythonValues(self._state.model), random.getstate()
        try:
            with self._state.swapped(stand_ins), tracing_functions(watcher.refuse), watcher:
                outputs, self._remark = self._function(self._state.model, batch)
                outputs = {name: tensor.clone() for name, tensor in outputs.items()}
                replaced = [s.name for s, tensor in stand_ins.items() if s.tensor is not tensor]
        finally:
            self._refusals = [with_line(*refusal) for refusal in watcher.refusals]
        changed = replaced + values.changed_numbers()
        self._refusals += [
            f"forward assigns to '{name}', which a step cannot do" for name in changed
        ]
        if random.getstate() != chance:
            self._refusals.append(
                "forward draws from Python's random, which workers cannot; use torch"
            )
        self._output_names = list(outputs)
        return tuple(outputs.values())


def line_of(error: BaseException) -> tuple[str, int]:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(NOT_THE_USERS)]
    return (own[-1].filename, own[-1].lineno or 0) if own else ("", 0)


def flat_graphs() -> contextlib.AbstractContextManager[object]:
    """Making a subgraph of each no_grad block takes time in the square of their number."""
    name = "replace_set_grad_with_hop_pass"
    return mock.patch(f"torch._export.passes.{name}.{name}", lambda *graph: graph)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The export prints whole graphs and advice on its own API, which our messages replace."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            with torch.fx.traceback.preserve_node_meta():
                yield
    finally:
        logging.disable(disabled)


def export(
    state: ModelState, function: Function, batch: FlatBatch, open_sizes: OpenSizes
) -> Export:
    """Code that cannot be traced with open sizes is traced with this batch's."""
    if open_sizes:
        with contextlib.suppress(Exception):
            return Exporter(state, function, batch).export(open_sizes)
    try:
        return Exporter(state, function, batch).export(set())
    except ValueError:
        raise
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        reason = f"PyTorch cannot export it: {type(error).__name__}: {summary}"
        raise UnsupportedError([with_line(reason, line_of(error))]) from error

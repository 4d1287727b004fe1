"""The graphs of one function of a model, for each batch that it is given."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from pipeshard import _core
from pipeshard.batch import FlatBatch
from pipeshard.calls import call_once
from pipeshard.errors import UnsupportedError, log
from pipeshard.guards import as_usual
from pipeshard.state import Mark, ModelState
from pipeshard.tracing.export import Function, OpenSizes, export
from pipeshard.tracing.padding import Padding, Shapes, find_padding
from pipeshard.tracing.program import ProgramWriter
from pipeshard.tracing.python_values import PythonValues

T = TypeVar("T")

MOST_PADDINGS = 4096
MOST_SHAPES = 32  # As many as a job keeps programs for.
MOST_TRACES = 16
QUIET_EXPORTS = 4


class Recent(Generic[T]):
    """Remembers a value for each of the latest shapes."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._values: dict[Shapes, T] = {}

    def get(self, shapes: Shapes, make: Callable[[], T]) -> T:
        self._values[shapes] = self._values.pop(shapes) if shapes in self._values else make()
        if len(self._values) > self._most:
            del self._values[next(iter(self._values))]
        return self._values[shapes]


class Trace:
    """One export, which serves batches of its form for as long as its guards hold."""

    def __init__(self, traces: "Traces", batch: FlatBatch, open_sizes: OpenSizes) -> None:
        with as_usual(slot.tensor for slot in traces.state.slots):
            exported = export(traces.state, traces.function, traces.loss, batch, open_sizes)
        for slot in exported.updated if traces.trains else ():
            slot.is_updated = True
        self._may_pad = not exported.updated  # The proof is only of the outputs.
        writer = ProgramWriter(exported, traces.state, batch, traces.constants)
        if writer.has_doubles:
            log.warning("the model has float64 tensors, which devices compute in float32")
        self.form, self.values, self.shapes = batch.form, batch.values, batch.shapes
        self._refusals, self.remark = exported.refusals, exported.remark
        self._program, self.sizes = writer.program, writer.sizes
        self._python = PythonValues(traces.state.model, traces.loss)
        self._marks = [Mark(slot) for slot in writer.constants]
        self._paddings: Recent[Padding | None] = Recent(MOST_PADDINGS)
        self._variants: Recent[_core.Variant] = Recent(MOST_SHAPES)

    def first_change(self, batch: FlatBatch) -> str | None:
        """What is other than it was at the export, apart from the tensors of the batch."""
        if batch.values != self.values:
            return "a Python value in the batch"
        changed = (mark.slot.name for mark in self._marks if mark.has_changed())
        return self._python.first_change() or next(changed, None)

    def graph_for(self, shapes: Shapes) -> _core.Graph:
        numbers = self.sizes.numbers_for(shapes)
        assert numbers is not None
        try:
            graph = call_once(self._program.graph, numbers)
        except ValueError as error:
            raise UnsupportedError([*self._refusals, str(error)]) from None
        if self._refusals:
            raise UnsupportedError(self._refusals)
        return graph

    def padding_for(self, batch: FlatBatch, planned: Shapes) -> Padding | None:
        """None if it does not hold for the batch's sizes."""
        find = functools.partial(
            find_padding, self._program, self.sizes, batch, planned if self._may_pad else None
        )
        return self._paddings.get(batch.shapes, find)

    def variant_for(self, shapes: Shapes, trains: bool) -> _core.Variant:
        return self._variants.get(shapes, lambda: self.graph_for(shapes).variant(trains))


class Traces:
    def __init__(
        self,
        state: ModelState,
        function: Function,
        loss: Callable[..., Any] | None,
        trains: bool,
        constants: frozenset[str] = frozenset(),
    ) -> None:
        self.state, self.function, self.loss = state, function, loss
        self.constants, self.trains = constants, trains
        self._traces: list[Trace] = []  # The one that was used last comes first.
        self._planned_trace: Trace | None = None
        self._planned_shapes: Shapes = ()
        self._exports = 0

    def for_plan(self, batch: FlatBatch) -> _core.Graph:
        """Call it first."""
        self._planned_trace, self._planned_shapes = self._export(batch), batch.shapes
        self._traces = [self._planned_trace]
        return self._planned_trace.graph_for(batch.shapes)

    def prepare(self, batch: FlatBatch) -> tuple["_core.Batch", Any]:
        """The batch as a job takes it, and the remark of its trace."""
        trace, padding = self._find(batch)
        is_planned = trace is self._planned_trace and padding.shapes == self._planned_shapes
        variant = None if is_planned else trace.variant_for(padding.shapes, self.trains)
        self._traces = [trace, *(each for each in self._traces if each is not trace)][:MOST_TRACES]
        return (padding.applied_to(batch), variant), trace.remark

    def _find(self, batch: FlatBatch) -> tuple[Trace, Padding]:
        def candidates() -> Iterator[Trace]:
            for trace in self._traces:
                if trace.form == batch.form and trace.first_change(batch) is None:
                    yield trace
            yield self._export(batch)

        found = ((each, each.padding_for(batch, self._planned_shapes)) for each in candidates())
        return next((trace, padding) for trace, padding in found if padding is not None)

    def _export(self, batch: FlatBatch) -> Trace:
        self._exports += 1
        if self._exports == QUIET_EXPORTS + 1 and self._traces:
            cause = self._traces[0].first_change(batch) or "the form of the batch"
            log.warning(
                "the model is exported again and again, which is slow, now for a change of %s;"
                " a number that changes belongs in the batch, as a tensor of no dimensions",
                cause,
            )
        trace = Trace(self, batch, self._open_sizes(batch))
        if trace.sizes.numbers_for(batch.shapes) is None:
            return Trace(self, batch, set())  # Its sizes follow from each other in no solvable way.
        return trace

    def _open_sizes(self, batch: FlatBatch) -> OpenSizes:
        """The sizes of images seldom change, and are slow to trace, so they open once they have."""
        earlier = [trace.shapes for trace in self._traces if trace.form == batch.form]
        return {
            (name, axis)
            for index, (name, tensor) in enumerate(batch.tensors.items())
            for axis, size in enumerate(tensor.shape)
            if axis == 0
            or tensor.dim() < 4
            or not tensor.is_floating_point()
            or any(shapes[index][axis] != size for shapes in earlier)
        }

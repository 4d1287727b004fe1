"""What a job has done since its last checkpoint, so that a restart can do it again."""

from dataclasses import dataclass

import torch

from pipeshard import _core

Numbers = dict[int, dict[str, float]]  # Of each group.

MOST_BYTES = 1 << 30  # Past this, a checkpoint is due.


@dataclass(frozen=True)
class Entry:
    steps_before: int
    batches: list["_core.Batch"]  # Of a step, with its numbers; or else
    numbers: Numbers
    written: dict[str, torch.Tensor]  # the state that the script has changed.

    def size(self) -> int:
        tables = [self.written, *(tensors for tensors, _ in self.batches)]
        return sum(tensor.nbytes for table in tables for tensor in table.values())

    def repeat(self, core: _core.Job) -> None:
        if self.written:
            flat = self.written
            core.write_state(list(flat), lambda name, first, count: flat[name][first:][:count])
            return
        for group, numbers in self.numbers.items():
            core.set_numbers(group, numbers)
        core.step(self.batches)


class Journal:
    def __init__(self, steps: int) -> None:
        self._start, self._bytes = steps, 0
        self._entries: list[Entry] = []

    def add_step(self, steps_before: int, batches: list["_core.Batch"], numbers: Numbers) -> None:
        kept = [
            ({n: t.clone() for n, t in tensors.items()}, variant) for tensors, variant in batches
        ]
        self._add(Entry(steps_before, kept, numbers, {}))

    def add_write(self, steps_before: int, values: dict[str, torch.Tensor]) -> None:
        self._add(
            Entry(steps_before, [], {}, {n: t.clone().reshape(-1) for n, t in values.items()})
        )

    def _add(self, entry: Entry) -> None:
        self._entries.append(entry)
        self._bytes += entry.size()

    def note_checkpoint(self) -> None:
        self._bytes = 0

    def wants_checkpoint(self) -> bool:
        return self._bytes > MOST_BYTES

    def forget_before(self, steps: int) -> None:
        if steps > self._start:
            self._start = steps
            self._entries = [entry for entry in self._entries if entry.steps_before >= steps]

    def reaches(self, steps: int) -> bool:
        return steps >= self._start

    def replay(self, core: _core.Job) -> None:
        self.forget_before(core.steps())
        for entry in self._entries:
            entry.repeat(core)

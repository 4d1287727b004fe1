"""The workers of a job, and the state that they hold: loaded, saved, recovered and brought back."""

import atexit
import contextlib
import functools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from pipeshard import _core, position
from pipeshard.calls import PROGRAM, CallThread, Progress, with_keywords
from pipeshard.errors import RestartedError, log
from pipeshard.folders import check_writable, write_folder
from pipeshard.journal import Journal, Numbers
from pipeshard.mirror import Mirror
from pipeshard.optimizers import Optimizers
from pipeshard.state import ModelState

T = TypeVar("T")

_running: dict[int, "Workers"] = {}  # By the id of the model, which they keep alive.


@dataclass(frozen=True)
class JobOptions:
    weights: Path | None
    save: Path | None
    keep_dtypes: bool
    stateful: dict[str, Any]
    checkpoint: Path | None
    checkpoint_every: int | None
    autosave: float
    max_restarts: int
    replay: bool
    earlier_steps: int
    precision: str


def refresh(model: torch.nn.Module) -> None:
    """Gives a model, and its optimizers, the state of the job that it may be in."""
    if id(model) in _running:
        _running[id(model)].refresh_optimizers()


def end_job_of(model: torch.nn.Module) -> None:
    if id(model) in _running:
        log.warning("the model's earlier job was still open, and ends now")
        _running[id(model)].close()


@atexit.register
def _end_all_jobs() -> None:
    for workers in list(_running.values()):
        workers.close(needs_model=False)


def tell(is_warning: bool, text: str) -> None:
    (log.warning if is_warning else log.info)("%s", with_keywords(text).rstrip())


class Workers:
    def __init__(
        self,
        core: _core.Job,
        plan: _core.Plan,
        state: ModelState,
        optimizers: Optimizers,
        options: JobOptions,
    ) -> None:
        self.core, self._options, self._process = core, options, os.getpid()
        self.mirror = Mirror(state, optimizers, plan, options.weights, options.keep_dtypes)
        self.fits = self.mirror.fits_this_process()
        if not self.fits and optimizers.groups and not (options.save or options.checkpoint):
            raise ValueError(
                "the trained model will not fit this process, or is on the meta device, so its"
                " weights need a place: launch with save=FOLDER or checkpoint=FOLDER"
            )
        if options.save:
            check_writable(options.save)
        held = [state.model, *optimizers.optimizers]  # Checkpoints have these anyway.
        others = {n: v for n, v in options.stateful.items() if not any(v is each for each in held)}
        self.position = position.Position(
            {"@optimizers": optimizers, **others}, is_stored=options.checkpoint is not None
        )
        self.steps = self._steps_in_model = self._restarts = 0
        self._numbers: Numbers = {}  # As the workers have them.
        self._saved_step = 0  # Of the latest checkpoint, which may not be whole yet.
        self._positions: dict[int, bytes] = {}  # By the steps to which a restart may lead.
        self._journal: Journal | None = None
        self._saved_at = time.monotonic()
        self._is_closing = self._is_closed = False
        self._thread = CallThread()
        try:
            self._start(plan)
        except BaseException:
            self._end()
            raise
        _running[id(state.model)] = self
        self.mirror.guard(self.refresh_model, self.refresh_optimizers)

    def _start(self, plan: _core.Plan) -> None:
        total = sum(slot.shape.numel() for slot in self.mirror.slots.values())
        with Progress("Loading the weights", total) as progress:

            def supply(name: str, first: int, count: int) -> torch.Tensor:
                progress.advance(count)
                return self.mirror.supply(name, first, count)

            names = self.mirror.supplied_names()
            earlier = self._options.earlier_steps
            self._thread.call(self.core.start, plan, PROGRAM, names, supply, tell, earlier)
        for note in self.core.notes():
            tell("damaged" in note, note)
        self.steps = self._saved_step = self.core.steps()
        self._positions = {self.steps: self.core.attachment() or self.position.encode()}
        if self._options.replay and self._options.max_restarts:
            self._journal = Journal(self.steps)
        if self.steps > 0:
            self._go_back()

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        meanwhile: Callable[[], None] | None = None,
    ) -> T:
        """Raises RestartedError if a worker was lost, and the job has gone back."""
        if self._is_closed or os.getpid() != self._process:
            raise RuntimeError("the job has ended, or belongs to another process")
        while True:
            try:
                return self._thread.call(function, *arguments, meanwhile=meanwhile)
            except RuntimeError as error:
                if not self.core.can_recover():
                    raise
                self._restart(error)

    def step(self, numbers: Numbers, batches: list["_core.Batch"]) -> _core.StepResult:
        """Only within a `call`."""
        for group, own in numbers.items():
            if self._numbers.get(group) != own:
                self.core.set_numbers(group, own)
                self._numbers[group] = own
        result = self.core.step(batches)
        if self._journal is not None:
            self._journal.add_step(self.steps, batches, numbers)
            self._journal.forget_before(self.core.saved_step())
        self.steps = result.step
        return result

    def send_changes(self) -> None:
        if changed := self.mirror.take_changes():
            self.call(self.core.write_state, changed, self.mirror.supply)
            if self._journal is not None:
                slots = self.mirror.slots
                self._journal.add_write(self.steps, {n: slots[n].values.cpu() for n in changed})

    def _read(self, names: list[str], write: "_core.Write") -> None:
        self.call(self.core.read_state, names, write)

    def save_if_due(self) -> None:
        """Also restarts a job whose worker has been told to end."""
        options = self._options
        if options.checkpoint is None:
            return
        drains = self.core.can_recover()
        if every := options.checkpoint_every:
            is_due = self.steps // every > self._saved_step // every
        else:
            is_due = 0 < options.autosave < time.monotonic() - self._saved_at
        if is_due or drains or (self._journal is not None and self._journal.wants_checkpoint()):
            self._try_checkpoint(waits=drains)
        if drains:
            self._restart(RuntimeError("a worker has been told to end"))

    def _try_checkpoint(self, waits: bool) -> None:
        """A full disk does not end the training."""
        try:
            self._save(self.core.save_checkpoint if waits else self.core.start_checkpoint)
        except RuntimeError as error:
            if isinstance(error, RestartedError) or self.core.has_failed():
                raise
            self._saved_at = time.monotonic()
            log.warning("no checkpoint of step %d was written: %s", self.steps, error)

    def save_checkpoint(self) -> Path:
        path = self._options.checkpoint
        if path is None:
            raise ValueError("the job was launched without checkpoint=FOLDER")
        return Path(self._save(self.core.save_checkpoint) or path)

    def _save(self, save: Callable[[bytes], T]) -> T | None:
        self.send_changes()
        is_there = self.position.resuming is None
        attachment = self.position.encode() if is_there else self._positions[self._saved_step]
        result = self.call(save, attachment) if self.steps > 0 else None
        whole = self.core.saved_step()
        self._positions = {step: p for step, p in self._positions.items() if step >= whole}
        self._saved_step, self._positions[self.steps] = self.steps, attachment
        self._saved_at = time.monotonic()
        if self._journal is not None:
            self._journal.note_checkpoint()
        return result

    def save_pretrained(self, folder: Path) -> None:
        self.send_changes()
        mirror = self.mirror
        dtypes = {slot: mirror.saved_dtype(slot) for slot in mirror.slots.values() if slot.is_saved}
        write_folder(folder, mirror.state, dtypes, functools.partial(mirror.fetch, self._read))

    def _may_restart(self) -> bool:
        return self._restarts < self._options.max_restarts and not self._is_closing

    def _restart(self, cause: RuntimeError) -> None:
        """Returns once the lost steps are repeated.

        Raises RestartedError if the job runs again without them, or else the last failure.
        """
        while self._may_restart() and self.core.can_recover():
            self._restarts += 1
            log.warning("%s\nrestart %d of %d", cause, self._restarts, self._options.max_restarts)
            try:
                if self._thread.call(self._recover):
                    return
            except (RuntimeError, ValueError) as error:
                cause = RuntimeError(f"the restart failed: {error}")
                continue
            self.steps = self._saved_step
            if self._journal is not None:
                self._journal = Journal(self.steps)
            self._go_back()
            raise RestartedError(self.steps) from cause
        raise cause

    def _recover(self) -> bool:
        """Returns whether the job is where it was."""
        self.core.recover()
        step = self._saved_step = self.core.steps()
        self._numbers = {}
        self._positions = {step: self._positions.get(step) or self.core.attachment()}
        if self._journal is None or not self._journal.reaches(step):
            return False
        self._journal.replay(self.core)
        return True

    def _go_back(self) -> None:
        if self.steps > 0:
            self.mirror.note_restore()
        self.position.go_back(self._positions[self._saved_step])

    def refresh_model(self, only: str | None = None) -> None:
        self._thread.call(lambda: None)  # A step that was interrupted may still be running.
        if not self.fits:
            raise RuntimeError(self._why_stale("goes to {} when the job ends"))
        if self.mirror.stale and self._may_restart() and self.core.saved_step() == 0:
            self.save_checkpoint()  # Without one, a restart would read the model again.
        if self.core.has_failed() and not (self._may_restart() and self.core.can_recover()):
            return self._fall_back()
        self.mirror.pull_weights(self._read, only)
        if not self.mirror.stale:
            self._steps_in_model = self.steps

    def refresh_optimizers(self) -> None:
        self.refresh_model()
        if not self.core.has_failed():
            self.mirror.pull_optimizer(self._read)

    def _why_stale(self, wording: str) -> str:
        places = " and ".join(str(p) for p in (self._options.save, self._options.checkpoint) if p)
        where = wording.format(places) if places else "is on its workers"
        return f"this object is stale: the job's state does not fit this process, and {where}"

    def _fall_back(self) -> None:
        """The workers are gone, so the newest state is the model's own or a checkpoint's."""
        mirror, newest = self.mirror, self.core.newest_checkpoint()
        if not mirror.stale and not mirror.is_optimizer_stale:
            return
        if newest is not None and newest[0] >= self._steps_in_model:
            step, path = newest

            def read(_: list[str], write: "_core.Write") -> None:
                self._thread.call(_core.read_checkpoint, path, write)

            mirror.note_restore()
            mirror.pull_weights(read)
            mirror.pull_optimizer(read)
            self._steps_in_model = step
            if step in self._positions:
                self.position.go_back(self._positions[step])
        mirror.give_up()
        log.warning(
            "the job has failed, and the model has the weights of step %d", self._steps_in_model
        )

    def close(self, needs_model: bool = True, takes_checkpoint: bool = True) -> None:
        if self._is_closed or os.getpid() != self._process:
            return
        self._is_closing = True
        # The last runs first, and each runs also if one before it has failed.
        with contextlib.ExitStack() as stack:
            stack.callback(self._leave)
            self._thread.call(lambda: None)
            stack.callback(self._thread.call, self.core.save_trace)
            if needs_model and self.fits:
                stack.callback(self._bring_back)
            if not self.core.has_failed():
                self.mirror.forget_lost_changes()
                if self._options.save:
                    stack.callback(self.save_pretrained, self._options.save)
                if self._options.checkpoint and takes_checkpoint:
                    stack.callback(self.save_checkpoint)

    def _bring_back(self) -> None:
        try:
            self.refresh_optimizers()
        except RuntimeError:
            if self.core.has_failed():
                self._fall_back()
            raise

    def _leave(self) -> None:
        del _running[id(self.mirror.state.model)]
        self.mirror.unguard()
        if not self.fits and self.steps > 0:
            self.mirror.forbid(self._why_stale("is in {}"))
        self._end()

    def _end(self) -> None:
        self._is_closed = True
        self.core.cancel()
        try:
            self._thread.call(self.core.close)
        finally:
            self._thread.end()

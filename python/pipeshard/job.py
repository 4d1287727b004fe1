"""A running plan."""

import dataclasses
import math
import os
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from pipeshard import _core
from pipeshard.batch import map_leaves
from pipeshard.calls import deferring_interrupts
from pipeshard.check import Comparison, eager_gradients
from pipeshard.errors import RestartedError, log
from pipeshard.optimizers import Optimizers
from pipeshard.workers import JobOptions, Workers, tell
from pipeshard.workload import LOSS, Workload

T = TypeVar("T")


@dataclass(frozen=True)
class StepResult:
    """
    Attributes:
        step: From 1.
        loss: Before the update. Over several batches it is their sum, as the metrics are.
        grad_norm: Before clipping.
        skipped: No weight changed, since there was no label or the gradients were not finite.
        restarted: A worker was lost. This is the result of the step that the job has gone back to.
        expert_load: With `expert_load=True`, how many tokens chose each expert, by module.
    """

    step: int
    loss: float
    grad_norm: float
    metrics: dict[str, float] = field(default_factory=dict)
    skipped: bool = False
    restarted: bool = False
    expert_load: dict[str, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    loss: float
    metrics: dict[str, float]


class Job:
    """Workers that hold a model's state. `Plan.launch` starts them; use it as a context manager.

    However the block is left, the model and its optimizers then have the newest state there is.
    """

    def __init__(
        self,
        core: _core.Job,
        plan: _core.Plan,
        workload: Workload,
        optimizers: Optimizers,
        options: JobOptions,
    ) -> None:
        self._workload, self._optimizers, self._options = workload, optimizers, options
        changing = plan.changing_state()
        self._groups = [
            (number, group)
            for number, group in enumerate(optimizers.groups)
            if any(slot.name in changing for slot in group.slots)
        ]
        self._workers = Workers(core, plan, workload.state, optimizers, options)
        self._position = self._workers.position
        self._interrupts: list[int] = []  # That wait for the end of an iteration.
        workload.take_as_constants(self._workers.mirror.given_by_model(plan.unused_state()))

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is not None:
                self._position.catch_up_schedulers()
        finally:
            self.close()

    def close(self, *, checkpoint: bool = True) -> None:
        """Saves what is due and a last checkpoint, brings the state back, and ends the workers."""
        self._workers.close(takes_checkpoint=checkpoint)

    @property
    def steps_done(self) -> int:
        """With those of the checkpoint that it has resumed from."""
        return self._workers.steps

    def step(self, *batches: Any) -> StepResult:
        """One update. With several batches, of any shapes, their losses are added."""
        if not batches or not self._groups:
            raise ValueError("a step needs a batch, and a plan that was compiled with an optimizer")
        if self._position.is_rewinding():  # The rest of a lost iteration.
            return self._result_of_restart()
        try:
            return self._step([self._workload.training_batch(batch) for batch in batches])
        except RestartedError:
            if not self._position.is_rewinding():
                raise
            return self._result_of_restart()

    def _step(self, batches: list["_core.Batch"]) -> StepResult:
        workers = self._workers
        workers.send_changes()
        if not self._position.is_iterating:
            self._raise_if_interrupted()
            workers.save_if_due()
        self._position.resuming = None
        workers.mirror.check_can_follow()
        self._optimizers.check_unchanged()
        numbers = {number: group.numbers() for number, group in self._groups}
        result = workers.call(self._run_step, numbers, batches, meanwhile=self._position.read_ahead)
        if result.skipped:
            log.warning(
                "step %d was skipped: it had no label, or a gradient that is not finite",
                result.step,
            )
        return result

    def _run_step(
        self, numbers: dict[int, dict[str, float]], batches: list["_core.Batch"]
    ) -> StepResult:
        """It runs on the job's thread, so that a step is counted also if its caller has left."""
        workers = self._workers
        done = workers.step(numbers, batches)
        result = StepResult(
            done.step,
            done.loss,
            done.grad_norm,
            done.metrics,
            done.skipped,
            expert_load=done.expert_load,
        )
        workers.mirror.note_step()
        self._optimizers.note_step()
        self._position.latest_result = vars(result)
        self._position.note_step()
        for warning in workers.core.take_warnings():
            tell(True, warning)
        return result

    def _result_of_restart(self) -> StepResult:
        latest = self._position.latest_result
        result = StepResult(**latest) if latest else StepResult(self.steps_done, math.nan, math.nan)
        return dataclasses.replace(result, restarted=True)

    def evaluate(self, batch: Any) -> Evaluation:
        """The loss and the metrics, in evaluation mode."""
        prepared, _ = self._workload.batch_to_infer(self._workload.evaluation, batch)
        numbers = {name: float(value) for name, value in self._infer(prepared).items()}
        return Evaluation(numbers.pop(LOSS), numbers)

    def forward(self, batch: Any) -> Any:
        """What the model returns for the batch, in evaluation mode. A cache in it is None."""
        prepared, skeleton = self._workload.batch_to_infer(self._workload.inference, batch)
        outputs = self._infer(prepared)
        return map_leaves(
            skeleton, lambda name, leaf: outputs[name].to(leaf) if name in outputs else leaf
        )

    def _infer(self, batch: "_core.Batch") -> dict[str, torch.Tensor]:
        try:
            self._workers.send_changes()
            return self._workers.call(self._workers.core.infer, batch)
        except RestartedError:
            if not self._position.is_rewinding():
                raise
            return self._infer(batch)

    def check(self, batch: Any) -> None:
        """Compares the loss and every gradient with eager PyTorch's, without dropout.

        It updates nothing, and raises a RuntimeError with the first parameter that differs.
        """
        workers = self._workers
        if not workers.fits or workers.mirror.is_rounded():
            raise ValueError(
                "job.check needs the job's exact weights in the model, which cannot hold them"
            )
        workers.refresh_model()
        workers.send_changes()
        prepared = self._workload.training_batch(batch)
        comparison = Comparison(*eager_gradients(self._workload, batch), self._options.precision)
        comparison.finish(workers.call(workers.core.read_gradients, prepared, comparison.add))

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """Yields the loader's batches, reads the next during a step, and takes due checkpoints.

        On resuming it skips what is done, whole calls of it too, and after a restart it rewinds
        the loader and the `stateful` objects. With checkpoints, Ctrl-C lets the iteration end.
        """
        if not self._position.enter_pass(loader):
            return
        try:
            with deferring_interrupts(self._options.checkpoint is not None, self._interrupts):
                while not (yield from self._one_pass(loader)):
                    pass
        finally:
            self._position.leave_pass()

    def _raise_if_interrupted(self) -> None:
        if self._interrupts:
            self._interrupts.clear()
            raise KeyboardInterrupt

    def _one_pass(self, loader: Iterable[T]) -> Generator[T, None, bool]:
        """Returns whether it has come to the end, and not to a restart."""
        position = self._position
        try:
            if position.must_begin():
                position.begin(loader)
                if self._options.max_restarts:  # No restart can then lead to an earlier pass.
                    self.save_checkpoint()
            self._raise_if_interrupted()  # In an iteration that ended with `break`.
            for batch in position.remaining(loader):
                yield batch
                if position.is_rewinding():
                    return False
                self._raise_if_interrupted()
                self._workers.save_if_due()
        except RestartedError:
            if not position.is_rewinding():
                raise
            return False
        return True

    def save_checkpoint(self) -> Path:
        """Writes a checkpoint of the steps that are done, and returns its folder once it is whole.

        Those that fall due are written while the steps go on.
        """
        return self._workers.save_checkpoint()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Streams the weights to a Hugging Face folder. A peft model gets its adapter's."""
        self._workers.save_pretrained(Path(folder))

"""What a call returns, and the threads that act when it ends."""

import concurrent.futures
import inspect
import math
import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Job = concurrent.futures.Future[Any]
THREAD_NAME = "pipeshard"
Class = TypeVar("Class", bound=type)


def not_compiled(cls: Class) -> Class:
    """torch.compile would trace these methods where C++ calls them, as DDP does.

    Unlike torch.compiler.disable, this imports nothing and costs a call nothing.
    """
    frames = torch._C._dynamo.eval_frame
    with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in filter(inspect.isfunction, vars(cls).values()):
        frames.set_code_exec_strategy(method.__code__, with_callees)
    return cls


class Progress(Protocol):
    def wait(self, seconds: float, is_urgent: bool, /) -> bool: ...
    def error(self) -> str:
        """Empty after success. Before the end, it says what is awaited."""

    def source(self) -> int: ...


class Runner:
    """Runs functions in order, on a thread that starts with the first."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Job, Callable[[], object]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._starting = threading.Lock()

    def submit(self, function: Callable[[], object]) -> Job:
        job: Job = concurrent.futures.Future()
        self._jobs.put((job, function))
        with self._starting:
            if not self.has_started():
                self._thread.start()
        return job

    def has_started(self) -> bool:
        return self._thread.ident is not None

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def end(self) -> None:
        """The thread ends after the functions so far."""
        self._jobs.put(None)

    def join(self, seconds: float | None = None) -> None:
        if self.has_started() and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _run(self) -> None:
        while entry := self._jobs.get():
            try:
                entry[0].set_result(entry[1]())
            except Exception as error:
                entry[0].set_exception(error)
            del entry  # It holds tensors.


class JobProgress:
    """Of a job, and then of the work that it gives, if any."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def wait(self, seconds: float, is_urgent: bool) -> bool:
        if not concurrent.futures.wait([self._job], min(seconds, threading.TIMEOUT_MAX)).done:
            return False
        work = None if self._job.exception() else self._job.result()
        return work is None or bool(work.settle(seconds, is_urgent))

    def error(self) -> str:
        if not self._job.done():
            return "the work is unfinished"
        failure = self._job.exception() or (self._job.result() and self._job.result().exception())
        return str(failure or "")

    def source(self) -> int:
        raise ValueError("only a receive has a source")


class Ledger:
    """A group's unfinished work, which must outlive the caller's interest in it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._works: dict[int, Work] = {}
        self._sweep_at = 1
        self._in_order = Runner()
        self._others: list[Runner] = []

    def add(self, work: "Work") -> None:
        if len(self._works) >= self._sweep_at:
            self.sweep()
        self._works[id(work)] = work

    def remove(self, work: "Work") -> None:
        self._works.pop(id(work), None)
        self._sweep_at = min(self._sweep_at, 2 * len(self._works) + 1)

    def sweep(self) -> None:
        for work in list(self._works.values()):
            work.is_completed()
        self._sweep_at = 2 * len(self._works) + 1

    def in_background(self, function: Callable[[], object], is_in_order: bool) -> None:
        """Collectives end in order, so one thread can wait for them all.

        But a future's callback may start another, and wait for it on that very thread.
        """
        if is_in_order and threading.current_thread().name != THREAD_NAME:
            self._in_order.submit(function)
            return
        runner = Runner()
        runner.submit(function)
        runner.end()
        with self.lock:
            self._others = [*filter(Runner.is_alive, self._others), runner]

    def close(self) -> None:
        """All work must have ended, or be about to."""
        self._in_order.end()
        for runner in (self._in_order, *self._others):
            runner.join()
        self.sweep()


class Work(dist.Work):
    def __init__(self, result: list[Tensor]) -> None:
        super().__init__()
        self._result = result

    def is_completed(self) -> bool:
        raise NotImplementedError

    def exception(self) -> Exception | None:
        raise NotImplementedError

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return self._result

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        return int(self._source_rank())


@not_compiled
class HostWork(Work):
    """`finish` runs once, after success, and holds what must stay alive until then."""

    def __init__(
        self,
        progress: Progress,
        result: list[Tensor],
        finish: Callable[[], None],
        ledger: Ledger,
        is_in_order: bool = True,
    ) -> None:
        super().__init__(result)
        self._progress, self._ledger, self._is_in_order = progress, ledger, is_in_order
        self._finish: Callable[[], None] | None = finish
        self._error = ""
        ledger.add(self)

    def settle(self, seconds: float, is_urgent: bool) -> bool:
        """Returns whether it has ended in that time."""
        if self._finish is None:
            return True
        if not self._progress.wait(seconds, is_urgent):
            return False
        with self._ledger.lock:
            if self._finish is not None:
                self._error = self._progress.error()
                try:
                    if not self._error:
                        self._finish()
                except RuntimeError as error:
                    self._error = str(error)
                self._finish = None
                self._ledger.remove(self)
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = (timeout or timedelta()).total_seconds() or math.inf
        if not self.settle(seconds, is_urgent=True):
            awaited = self._progress.error().partition("; ")[2]
            raise dist.DistBackendError(f"the wait timed out after {seconds:g} s; {awaited}")
        if self._error:
            raise dist.DistBackendError(self._error)
        return True

    def is_completed(self) -> bool:
        return self.settle(0, is_urgent=False)

    def exception(self) -> Exception | None:
        return dist.DistBackendError(self._error) if self.is_completed() and self._error else None

    def then(self, function: Callable[[], object]) -> None:
        """Calls it when this has ended, on another thread unless that is now."""

        def follow() -> None:
            self.settle(math.inf, is_urgent=False)
            function()

        if self.is_completed():
            function()
        else:
            self._ledger.in_background(follow, self._is_in_order)

    def get_future(self) -> Any:
        def outcome(_: object) -> list[Tensor]:
            self.wait()
            return self._result

        # C++ sees a future's error only if a callback has raised it.
        ended = torch.futures.Future()
        future = ended.then(outcome)
        self.then(lambda: ended.set_result(None))
        return future

    def _source_rank(self) -> int:
        self.wait()
        return self._progress.source()


@not_compiled
class Works(Work):
    """Several as one."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__([tensor for work in works for tensor in work.result()])
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._works:
            work.wait(timeout)
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> Exception | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def get_future(self) -> Any:
        def outcome(futures: Any) -> list[Tensor]:
            return [tensor for future in futures.value() for tensor in future.wait()]

        return torch.futures.collect_all([work.get_future() for work in self._works]).then(outcome)

"""Calls of the C++ library, made so that Ctrl-C is answered at once and loses nothing."""

import contextlib
import os
import queue
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from pipeshard.errors import log

T = TypeVar("T")

PROGRAM = os.environ.get("PIPESHARD_WORKER") or str(Path(__file__).parent / "bin/pipeshard")

# What gRPC would log also comes back as an error that names the cause.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def flags_of(**options: Any) -> list[str]:
    """The program's flags for keyword arguments. A list repeats its flag."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [f"{flag}={each}" for each in (value if isinstance(value, list) else [value])]
    return words


def with_keywords(message: str) -> str:
    """Names the program's flags as Python's callers know them."""
    return re.sub(r"(?<![\w=-])--([a-z][a-z-]*)", lambda flag: flag[1].replace("-", "_"), message)


class CallThread:
    """Runs calls one after another. An interrupted caller leaves, and its call goes on."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="pipeshard", daemon=True).start()

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        meanwhile: Callable[[], None] | None = None,
    ) -> T:
        outcome: Future[T] = Future()
        self._calls.put((outcome, lambda: function(*arguments)))
        if meanwhile is not None:
            meanwhile()
        return outcome.result()

    def end(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            try:
                call[0].set_result(call[1]())
            except Exception as error:
                call[0].set_exception(reworded(error))
            del call


def reworded(error: Exception) -> Exception:
    if type(error) in (ValueError, RuntimeError):
        error.args = (with_keywords(str(error)),)
    return error


def call_once(function: Callable[..., T], *arguments: Any) -> T:
    thread = CallThread()
    try:
        return thread.call(function, *arguments)
    finally:
        thread.end()


@contextlib.contextmanager
def deferring_interrupts(is_wanted: bool, noted: list[int]) -> Iterator[None]:
    """The first Ctrl-C is only noted, unless the script handles the signal itself."""

    def note(number: int, _: object) -> None:
        signal.signal(number, signal.default_int_handler)
        noted.append(number)
        log.warning("stopping at the end of this iteration; press Ctrl-C again to stop now")

    is_main = threading.current_thread() is threading.main_thread()
    if is_wanted and is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        if is_main and signal.getsignal(signal.SIGINT) is note:
            signal.signal(signal.SIGINT, signal.default_int_handler)


class Progress:
    """Shows the share of some long work that is done, on a terminal."""

    QUIET_SECONDS = 1.0

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done = title, max(total, 1), 0
        self._shown_at = time.monotonic()
        self._is_shown = False

    def __enter__(self) -> "Progress":
        return self

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() - self._shown_at > self.QUIET_SECONDS and sys.stderr.isatty():
            share = min(self._done / self._total, 1)
            print(f"\r{self._title}: {share:.0%}", end="", file=sys.stderr, flush=True)
            self._shown_at, self._is_shown = time.monotonic(), True

    def __exit__(self, *_: object) -> None:
        self._shown_at = float("inf")
        if self._is_shown:
            print("\r\033[K", end="", file=sys.stderr, flush=True)

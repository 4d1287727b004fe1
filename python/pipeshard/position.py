"""Where a script is in its data, and the objects that go into a checkpoint with that."""

import copy
import io
import itertools
import pickle
import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy
import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from pipeshard.batch import map_leaves
from pipeshard.errors import log

T = TypeVar("T")
FORMAT = 1


def generators_of(loader: object) -> list[torch.Generator]:
    batches = getattr(loader, "batch_sampler", None)
    owners = [loader, getattr(loader, "sampler", None), getattr(batches, "sampler", None)]
    found = [getattr(owner, "generator", None) for owner in owners]
    return [each for each in found if isinstance(each, torch.Generator)]


def random_state(loader: object) -> dict[str, Any]:
    kind, keys, *rest = numpy.random.get_state()
    return {
        "torch": [each.get_state() for each in [torch.default_generator, *generators_of(loader)]],
        "python": random.getstate(),
        "numpy": (kind, keys.tolist(), *rest),
    }


def set_random_state(loader: object, state: dict[str, Any]) -> None:
    generators = [torch.default_generator, *generators_of(loader)]
    for generator, stored in zip(generators, state["torch"], strict=False):
        generator.set_state(stored)
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])


def encode(contents: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(contents | {"format": FORMAT}, buffer)
    return buffer.getvalue()


def decode(attachment: bytes) -> dict[str, Any]:
    """A checkpoint's bytes cannot run code."""
    contents: dict[str, Any] = torch.load(io.BytesIO(attachment), weights_only=True)
    if contents["format"] > FORMAT:
        raise ValueError("the checkpoint was written by a later version of Pipeshard")
    return contents


def fingerprint_of(batch: Any) -> int:
    sums = []

    def add(_: str, leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor) and not leaf.is_floating_point():
            sums.append(zlib.crc32(leaf.cpu().numpy().tobytes()))

    map_leaves(batch, add)
    return sum(sums)


class Reader:
    """One iteration over a loader, whose next batch may be read before it is asked for."""

    def __init__(self, loader: Iterable[Any], is_replayable: bool) -> None:
        self._loader, self._batches = loader, iter(loader)
        # These keep their own place, and would lose that batch if the script stopped before it.
        self._may_read_ahead = self._batches is not loader and not hasattr(loader, "state_dict")
        self._is_replayable = is_replayable
        self._ahead: Future[Any] | None = None
        self.random_ahead: dict[str, Any] | None = None  # As that read has found it.

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> Any:
        ahead, self._ahead, self.random_ahead = self._ahead, None, None
        return next(self._batches) if ahead is None else ahead.result()

    def read_ahead(self) -> None:
        """An error of the loader waits for its turn too."""
        if self._ahead is not None or not self._may_read_ahead:
            return
        self.random_ahead = random_state(self._loader) if self._is_replayable else None
        ahead: Future[Any] = Future()
        try:
            ahead.set_result(next(self._batches))
        except Exception as error:
            ahead.set_exception(error)
        self._ahead = ahead


class Position:
    """Each call of Job.batches is a pass. It stores the end of the last step's iteration."""

    def __init__(self, stateful: Mapping[str, Any], is_stored: bool) -> None:
        self.is_iterating = False
        self.resuming: dict[str, Any] | None = None  # A stored position to return to.
        self.latest_result: dict[str, Any] | None = None
        self._stateful, self._is_stored = stateful, is_stored
        self._loader: object = None
        self._reader: Reader | None = None
        self._pass = -1
        self._done = 0, 0  # The count of this pass's batches, and the last one's fingerprint.
        self._in_hand: tuple[int, int] | None = None  # The same, with the one that the script has.
        self._random_at_start: dict[str, Any] | None = None
        self._random_at_step: dict[str, Any] | None = None  # Once a later batch has been taken.
        self._as_left: bytes | None = None  # A resumed script runs the code after a pass again.
        # The batches after which the script has left this pass, and an earlier one to go on.
        self._left_at = self._cap = 0
        self._epochs_at_step: dict[str, int] = {}  # Of the schedulers, until its iteration ends.
        self._follows_steps: dict[str, bool] = {}  # Whether one has stepped after every step.
        for name, each in stateful.items():
            check_stateful(name, each)

    def is_rewinding(self) -> bool:
        """Whether a restart has led to a point of this pass, which the pass will return to."""
        return self.is_iterating and not self.must_begin()

    def must_begin(self) -> bool:
        return self.resuming is None or self.resuming["pass"] != self._pass

    def enter_pass(self, loader: Iterable[Any]) -> bool:
        """False for a pass that an earlier run has done."""
        self._pass += 1
        self._cap = self._left_at or self._cap
        self.is_iterating = self.resuming is None or self._pass >= self.resuming["pass"]
        if not self.is_iterating and getattr(loader, "persistent_workers", False):
            iter(loader)  # Only its first pass draws a seed for them.
        return self.is_iterating

    def leave_pass(self) -> None:
        self._left_at = self._done[0] if self._in_hand else 0
        self._as_left = self.encode() if self._is_stored else None
        self.is_iterating, self._in_hand, self._reader = False, None, None

    def begin(self, loader: object) -> None:
        self._loader, self._reader, self._done, self.resuming = loader, None, (0, 0), None
        self._random_at_start = random_state(loader)
        self._random_at_step = self._as_left = None
        self._epochs_at_step = {}

    def remaining(self, loader: Iterable[T]) -> Iterator[T]:
        stored = self.resuming
        self._reader = self._replay(loader, stored) if stored else Reader(loader, self._is_stored)
        count = self._done[0]
        # A script that counts the batches of a pass would begin again at 0.
        cap = self._cap if 0 < count <= self._cap else None
        while count != cap:
            if self._is_stored and self._random_at_step is None:
                self._random_at_step = self._random_now()
            try:
                batch = next(self._reader)
            except StopIteration:
                self.count_batch()
                break
            count += 1
            self._in_hand = count, fingerprint_of(batch) if self._is_stored else 0
            yield batch
            self._end_iteration()
        else:
            log.info("this pass ends after %d batches, as the script has ended the last", count)
        self._in_hand = None

    def note_step(self) -> None:
        self._epochs_at_step = {
            name: each.last_epoch
            for name, each in self._stateful.items()
            if isinstance(each, LRScheduler) and not isinstance(each, ReduceLROnPlateau)
        }
        self.count_batch()

    def _end_iteration(self) -> None:
        for name, epoch in self._epochs_at_step.items():
            has_stepped = self._stateful[name].last_epoch == epoch + 1
            self._follows_steps[name] = self._follows_steps.get(name, True) and has_stepped
        self._epochs_at_step = {}

    def catch_up_schedulers(self) -> None:
        """After an exception between a step and its scheduler's, which a resume would skip."""
        for name, epoch in self._epochs_at_step.items():
            scheduler = self._stateful[name]
            if self._follows_steps.get(name) and scheduler.last_epoch == epoch and self._is_stored:
                scheduler.step()
                left = decode(self.encode())
                left["stateful"] = {key: each.state_dict() for key, each in self._stateful.items()}
                self._as_left = encode(left)

    def read_ahead(self) -> None:
        if self._reader is not None:
            self._reader.read_ahead()

    def count_batch(self) -> None:
        self._done = self._in_hand or self._done
        self._random_at_step = self._as_left = None

    def _random_now(self) -> dict[str, Any]:
        ahead = self._reader.random_ahead if self._reader else None
        return {"random": random_state(self._loader), "random ahead": ahead}

    def _replay(self, loader: Iterable[Any], stored: dict[str, Any]) -> Reader:
        set_random_state(loader, stored["random at start"])
        self.begin(loader)
        self._done = count, fingerprint = stored["batches"], stored["fingerprint"]
        self._restore_objects(stored)  # The script's code for earlier passes has run.
        reader = Reader(loader, is_replayable=True)
        if count == 0:
            return reader
        if not any(loader is each for each in self._stateful.values()):  # That finds its place.
            last = itertools.islice(reader, count - 1, count)
            if [*map(fingerprint_of, last)] != [fingerprint]:
                log.warning("the loader gives other batches than before, so rows may repeat")
        if stored["random ahead"] is not None:
            set_random_state(loader, stored["random ahead"])
            reader.read_ahead()
        set_random_state(loader, stored["random"])
        return reader

    def encode(self) -> bytes:
        return self._as_left or encode(
            {
                "stateful": {name: each.state_dict() for name, each in self._stateful.items()},
                "pass": self._pass,
                "batches": self._done[0],
                "fingerprint": self._done[1],
                "cap": self._cap,
                "random at start": self._random_at_start,
                **(self._random_at_step or self._random_now()),
                "result": self.latest_result,
            }
        )

    def go_back(self, attachment: bytes) -> None:
        """The program's checkpoints have no attachment, and so no position."""
        self._in_hand = self._as_left = None
        self.resuming = decode(attachment) if attachment else None
        if self.resuming is not None:
            self._cap = self.resuming["cap"]
            self._restore_objects(self.resuming)

    def _restore_objects(self, stored: dict[str, Any]) -> None:
        missing = sorted(self._stateful.keys() - stored["stateful"].keys())
        if missing:
            raise ValueError(f"the checkpoint has no state for stateful['{missing[0]}']")
        for name, each in self._stateful.items():
            each.load_state_dict(copy.deepcopy(stored["stateful"][name]))
        self.latest_result = stored["result"]


def check_stateful(name: str, given: Any) -> None:
    if not hasattr(given, "state_dict") or not hasattr(given, "load_state_dict"):
        raise ValueError(f"stateful['{name}'] lacks state_dict or load_state_dict")
    try:
        decode(encode({name: given.state_dict()}))
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ValueError(
            f"the state of stateful['{name}'] has more than tensors and plain values"
        ) from error

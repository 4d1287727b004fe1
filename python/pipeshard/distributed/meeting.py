"""How a group's ranks find each other through PyTorch's store."""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

LONGEST_PAUSE_SECONDS = 0.05
MOST_NAMED = 16


class Process(NamedTuple):
    name: str
    loopback: str  # Equal for processes that share that interface.
    has_gpu: bool
    id: int = 0
    ids: str = ""  # Equal for processes that see each other's.

    @staticmethod
    def own(global_rank: int | None) -> "Process":
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        in_world = "" if global_rank is None else f"global rank {global_rank}, "
        return Process(
            f"{in_world}process {os.getpid()} on {socket.gethostname()}",
            f"{boot} {os.readlink('/proc/self/ns/net')}",
            torch.cuda.device_count() > 0,
            os.getpid(),
            f"{boot} {os.readlink('/proc/self/ns/pid')}",
        )


class Meeting:
    """Rounds in which each rank gives a value and gets those of all.

    A store may hold the keys of an earlier group of this name, as after a restart. So rank 0 names
    a new session, and a rank trusts only a session that lists its own random ticket.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self._store, self._session, self._rounds = store, "", 0
        self._deadline = time.monotonic() + timeout.total_seconds()
        ticket = secrets.token_hex(16)
        if rank == 0:
            self._session = ticket
            store.set("session", ticket)
            self.exchange(ticket)
        else:
            self._join(ticket)

    def store(self, name: str) -> Any:
        """A part of the store that only this session has."""
        return dist.PrefixStore(f"{self._session}/{name}", self._store)

    def exchange(self, value: Any) -> list[Any]:
        """The values must suit JSON."""
        self._store.set(self._key(self.rank), json.dumps(value))
        if self.rank == 0:
            keys = [self._key(rank) for rank in range(self.size)]
            self._await(lambda: self._store.check(keys))
            values = [json.loads(self._store.get(key)) for key in keys]
            self._store.set(self._key("all"), json.dumps(values))
        self._await(self._is_complete)
        return self._end_round()

    def _key(self, whose: int | str) -> str:
        return f"{self._session}/{self._rounds}/{whose}"

    def _is_complete(self) -> bool:
        return bool(self._store.check([self._key("all")]))

    def _end_round(self) -> list[Any]:
        values: list[Any] = json.loads(self._store.get(self._key("all")))
        self._rounds += 1
        return values

    def _join(self, ticket: str) -> None:
        def is_listed() -> bool:
            if not self._store.check(["session"]):
                return False
            if (session := self._store.get("session").decode()) != self._session:
                self._session = session
                self._store.set(self._key(self.rank), json.dumps(ticket))
            return self._is_complete() and ticket in self._store.get(self._key("all")).decode()

        self._await(is_listed)
        if (size := len(self._end_round())) != self.size:
            raise ValueError(f"rank 0 expects {size} ranks, but rank {self.rank} {self.size}")

    def _await(self, condition: Callable[[], bool]) -> None:
        pause = LONGEST_PAUSE_SECONDS / 100
        while not condition():
            if time.monotonic() > self._deadline:
                seconds = self.timeout.total_seconds()
                raise dist.DistStoreError(f"{self._absent()} did not come in {seconds:g} s")
            time.sleep(pause)
            pause = min(1.2 * pause, LONGEST_PAUSE_SECONDS)

    def _absent(self) -> str:
        ranks = range(self.size if self._session else 0)
        absent = [rank for rank in ranks if not self._store.check([self._key(rank)])] or [0]
        names = " and ".join(f"rank {rank}" for rank in absent[:MOST_NAMED])
        return names + (" and others" if len(absent) > MOST_NAMED else "")

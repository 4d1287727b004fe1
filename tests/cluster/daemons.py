"""Starts and stops `pipeshard worker` daemons, and names them in a cluster file."""

import os
import re
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

START_SECONDS = 60


def environment_with(token: str | None) -> dict[str, str]:
    """This process's environment, with `token` as the only token."""
    others = {name: value for name, value in os.environ.items() if name != "PIPESHARD_TOKEN"}
    return others if token is None else others | {"PIPESHARD_TOKEN": token}


class Daemon:
    """Runs inside a `with` block. `command` is all but --listen, and all its output goes to `log`.

    `address` is where it listens. After `kill`, `start` brings it back there.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path,
        environment: Mapping[str, str],
        address: str = "127.0.0.1:0",
    ) -> None:
        self.address = address
        self.log = log
        self._command = command
        self._environment = environment

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        with self.log.open("ab") as log:
            earlier = log.tell()
            self.process = subprocess.Popen(
                [*self._command, "--listen", self.address],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            self.address = self._wait_for_address(earlier)
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait_for(self, text: str, times: int = 1) -> None:
        """Returns once the log has said it that often."""
        deadline = time.monotonic() + START_SECONDS
        while self.output().count(text) < times:
            if time.monotonic() > deadline:
                raise RuntimeError(f"the daemon has not logged '{text}':\n{self.output()}")
            time.sleep(0.02)

    def _wait_for_address(self, offset: int) -> str:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            if found := re.search(rb"^listening on (\S+)\n", self.log.read_bytes()[offset:], re.M):
                return found[1].decode()
            time.sleep(0.02)
        raise RuntimeError(f"the daemon did not listen on {self.address}:\n{self.output()}")


def write_cluster(path: Path, addresses: Iterable[str], devices: int = 1) -> Path:
    hosts = [f'hosts {{ address: "{address}"  devices: {devices} }}\n' for address in addresses]
    path.write_text("".join(hosts))
    return path

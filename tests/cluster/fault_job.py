"""A small training job on a network of its own, and what can be seen of it from outside."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

from daemons import Daemon, environment_with, write_cluster
from fault_checks import saved_steps, whole_lines
from network import Network

MODEL = "gpt:layers=4,hidden=16,heads=2,seq=8"
STEPS = 50
SAVE_EVERY = 5
RESTARTS = 2
HANG_SECONDS = 120


class Reference:
    """An unbroken run on one device, and the files of a run that stopped at its first save."""

    def __init__(self, program: Path, folder: Path) -> None:
        self.program = program.resolve()
        data = folder / "squares.txt"
        data.write_text(" ".join(str(number**2) for number in range(1000)))
        self.train = [str(self.program), "train", MODEL, "--data", str(data), "--shuffle"]
        self.begun = folder / "begun"
        self.begun.mkdir()
        self._run(folder, f"--steps {STEPS}")
        self._run(self.begun, f"--steps {SAVE_EVERY} --checkpoint saved")
        self.losses = [json.loads(line)["loss"] for line in whole_lines(folder / "metrics.jsonl")]

    def _run(self, folder: Path, flags: str) -> None:
        words = [*self.train, "--mesh", "1x1", "--metrics", "metrics.jsonl", *flags.split()]
        subprocess.run(words, cwd=folder, capture_output=True, check=True)


class WatchedJob:
    """Its hosts are daemons on nodes of their own, or else local workers of the launcher."""

    def __init__(
        self,
        stack: ExitStack,
        reference: Reference,
        folder: Path,
        mesh: tuple[int, int],
        layout: str,
        has_daemons: bool,
    ) -> None:
        self._stack = stack
        self._reference = reference
        self._folder = folder
        self._environment = environment_with(secrets.token_hex(16))
        self.metrics = folder / "metrics.jsonl"
        self.checkpoints = folder / "saved"
        self.log = folder / "launcher.log"
        hosts, devices = mesh
        self.network = stack.enter_context(Network(hosts if has_daemons else 0))
        self.daemons = []
        for host, node in enumerate(self.network.hosts):
            command = [*node.enter, str(reference.program), "worker", "--folder", str(folder)]
            log = folder / f"daemon-{host}.log"
            daemon = Daemon(command, log, self._environment, f"{node.ip}:7000")
            self.daemons.append(stack.enter_context(daemon))
        hardware = f"--mesh {hosts}x{devices}"
        if has_daemons:
            addresses = [daemon.address for daemon in self.daemons]
            hardware = f"--cluster {write_cluster(folder / 'hosts', addresses, devices).name}"
        self._train = [*self.network.launcher.enter, *reference.train]
        self._train += f"{hardware} {layout}".split()

    def take_over_begun_run(self) -> None:
        shutil.copytree(self._reference.begun, self._folder, dirs_exist_ok=True)

    def launch(self) -> None:
        flags = (
            f"--steps {STEPS} --metrics {self.metrics.name} --max-restarts {RESTARTS} --resume"
            f" --checkpoint {self.checkpoints.name} --checkpoint-every {SAVE_EVERY}"
            " --checkpoint-keep 2"
        )
        self._steps_at_launch = self.steps()
        with self.log.open("ab") as log:
            self.launcher = subprocess.Popen(
                [*self._train, *flags.split()],
                cwd=self._folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._stack.enter_context(self.launcher)
        self._stack.callback(self.launcher.kill)

    def run_next_job(self) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self._train, "--steps", "1"],
            cwd=self._folder,
            env=self._environment,
            capture_output=True,
            text=True,
            timeout=HANG_SECONDS,
        )

    def has_ended(self) -> bool:
        return self.launcher.poll() is not None

    def steps(self) -> int:
        return len(whole_lines(self.metrics))

    def newest_checkpoint(self) -> int:
        return max(saved_steps(self.checkpoints), default=0)

    def moment(self) -> str:
        """The launch lasts until the first step has ended, and a save while its draft exists."""
        steps = self.steps()
        if steps == self._steps_at_launch:
            return "launch"
        if (self.checkpoints / f"step-{steps:08}.partial").exists():
            return "save"
        return "step" if steps < STEPS else "end"

    def worker(self, host: int) -> int | None:
        """Its process, once the launcher has turned to it."""
        if self.daemons:
            pid = self.daemons[host].process.pid
            tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
            rows = [row for table in tables for row in whole_lines(table)[1:]]
            return pid if any(row.split()[3] == "01" for row in rows) else None  # Established.
        children = sorted(set(self.network.launcher.processes()) - {self.launcher.pid})
        return children[host] if host < len(children) else None

    def complaints(self) -> list[str]:
        return [line for line in whole_lines(self.log) if line.startswith(("warning:", "error:"))]

    def link_newest_checkpoint(self, folder: Path) -> int:
        """Keeps its files after it is superseded, and shows any later write to them."""
        step = self.newest_checkpoint()
        if step > 0:
            name = f"step-{step:08}"
            shutil.copytree(self.checkpoints / name, folder / name, copy_function=os.link)
        return step

"""A real sshd and a real two-node Slurm on loopback, each with a configuration of its own."""

import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

PATIENCE_SECONDS = 60
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
NODES = ("n1", "n2")
LIVE_STATES = "PENDING,RUNNING,SIGNALING"


def why_missing(*programs: str) -> str | None:
    missing = [name for name in programs if not shutil.which(name, path=SEARCH_PATH)]
    if missing:
        return f"not installed: {', '.join(missing)}"
    return None if os.geteuid() == 0 else f"{programs[0]} needs root"


def free_ports(count: int) -> list[int]:
    """From below the range that the kernel deals out, where other tests would soon take them."""
    ports: set[int] = set()
    while len(ports) < count:
        port = 10_000 + secrets.randbelow(20_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


class Server:
    """Runs in the foreground until `stack` closes. All its output goes to `log`."""

    def __init__(
        self,
        stack: ExitStack,
        command: Sequence[str | Path],
        log: Path,
        variables: dict[str, str] | None = None,
    ) -> None:
        self._command = [shutil.which(command[0], path=SEARCH_PATH) or command[0], *command[1:]]
        self._environment = {"PATH": SEARCH_PATH} | (variables or {})
        self.log = log
        self.start()
        stack.callback(self.kill)

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def wait_until(self, is_ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self._command[0]} is not ready:\n{self.log.read_text()}")
            time.sleep(0.05)


class Sshd(Server):
    """Listens at `address`, and admits the key that `client_options` name."""

    @staticmethod
    def why_not() -> str | None:
        return why_missing("sshd", "ssh", "ssh-keygen")

    def __init__(
        self, stack: ExitStack, folder: Path, ip: str, variable: str, enter: Sequence[str] = ()
    ) -> None:
        """Sessions get `variable`, which is NAME=VALUE. `enter` is that of a Network's node."""
        port = free_ports(1)[0]
        self.ip = ip
        self.address = f"{ip}:{port}"
        for name in ("host_key", "key"):
            if not (folder / name).exists():
                keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(folder / name)]
                subprocess.run(keygen, check=True)
        known_hosts = folder / "known_hosts"
        known_hosts.write_text(f"* {(folder / 'host_key.pub').read_text()}")
        self.client_options = [
            "-Fnone",
            "-oIdentitiesOnly=yes",
            "-oKexAlgorithms=curve25519-sha256",
            f"-oUserKnownHostsFile={known_hosts}",
            f"-i{folder / 'key'}",
        ]
        configuration = folder / f"sshd-{port}.conf"
        # A home of its own keeps the user's shell scripts out.
        configuration.write_text(
            f"ListenAddress {self.address}\nHostKey {folder / 'host_key'}\nPidFile none\n"
            f"AuthorizedKeysFile {folder / 'key.pub'}\nStrictModes no\nUsePAM no\n"
            f"PermitUserRC no\nSetEnv HOME={folder} {variable}\n"
        )
        Path("/run/sshd").mkdir(exist_ok=True)  # Its service would make it.
        sshd = shutil.which("sshd", path=SEARCH_PATH) or "sshd"  # It insists on its whole path.
        command: list[str | Path] = [*enter, sshd, "-De", "-f", configuration]
        super().__init__(stack, command, folder / f"sshd-{port}.log")
        self.wait_until(lambda: "Server listening" in self.log.read_text())


class Slurm:
    """Each node has four CPUs and two GPUs, by its own word. Clients need `variables`."""

    @staticmethod
    def why_not() -> str | None:
        return why_missing("slurmctld", "slurmd", "munged", "salloc", "srun", "sbatch")

    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        self._configure(folder)
        self._start_munge(stack, folder)
        controller = Server(stack, ["slurmctld", "-D"], folder / "slurmctld.log", self.variables)
        controller.wait_until(lambda: "Running as primary" in controller.log.read_text())
        self.nodes = {
            name: Server(stack, ["slurmd", "-DN", name], folder / f"{name}.log", self.variables)
            for name in NODES
        }
        self._controller = controller
        self.wait_until_idle()
        stack.callback(self.cancel_all)

    def run(self, *words: str | Path, cwd: Path | None = None) -> str:
        done = subprocess.run(
            words,
            env={"PATH": SEARCH_PATH} | self.variables,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        if done.returncode != 0:
            raise RuntimeError(f"{words} failed: {done.stderr}")
        return done.stdout.strip()

    def jobs(self, columns: str = "%i", states: str = LIVE_STATES) -> list[str]:
        return self.run("squeue", "-h", f"--states={states}", f"--format={columns}").splitlines()

    def wait_until_idle(self) -> None:
        self._controller.wait_until(lambda: self.run("sinfo", "-h", "-pmain", "-o%T") == "idle")

    def cancel_all(self) -> None:
        if jobs := self.jobs():
            self.run("scancel", *jobs)
        # A node that a test has killed never reports the end.
        if all(node.process.poll() is None for node in self.nodes.values()):
            self._controller.wait_until(lambda: not self.jobs(states=f"{LIVE_STATES},COMPLETING"))

    def _start_munge(self, stack: ExitStack, folder: Path) -> None:
        key = folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(secrets.token_bytes(128))
        files = [f"--{kind}-file={folder / 'munge'}.{kind}" for kind in ("key", "pid", "seed")]
        command = ["munged", "--foreground", "--force", f"--socket={folder / 'munge'}", *files]
        Server(stack, command, folder / "munged.log").wait_until((folder / "munge").exists)

    def _configure(self, folder: Path) -> None:
        controller_port, *ports = free_ports(1 + len(NODES))
        nodes = "".join(
            f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=4"
            " RealMemory=16384 Gres=gpu:fake:2\n"
            for name, port in zip(NODES, ports, strict=True)
        )
        (folder / "gres.conf").write_text(
            "Name=gpu Type=fake File=/dev/null\nName=gpu Type=fake File=/dev/zero\n"
        )
        (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller_port}
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/spool-%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
DefMemPerNode=2048
GresTypes=gpu
ReturnToService=2
{nodes}
PartitionName=main Nodes=ALL Default=YES
PartitionName=other Nodes=ALL
PartitionName=closed Nodes=ALL State=DOWN
""")

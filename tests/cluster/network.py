"""A network of namespaces on one bridge, whose links can be cut.

The namespaces have no names: each lasts as long as a process that waits for the end of its input.
So they go away with the program that made them, and the machine's own network is never touched.
"""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

INTERFACE = "eth0"
NOBODY = "02:00:00:00:00:00"  # A link address that no interface has.
# Hosts share no System V memory, or UCX would pass the network by. UCX finds interfaces in /sys.
KINDS = ["--net", "--ipc", "--uts", "--mount"]
HOLD = "mount -t sysfs sysfs /sys && ip link set lo up && echo ready && exec cat"


def why_no_namespaces() -> str | None:
    """What keeps this process from making a Network, if anything does."""
    for program in ("ip", "nsenter", "unshare"):
        if not shutil.which(program):
            return f"network namespaces need the program {program}"
    try:
        with Network(1):
            return None
    except RuntimeError as error:
        return f"network namespaces need root, veth and bridge: {error}"


class Node:
    """A machine of the network. `enter` goes before a command that is to run on it."""

    def __init__(self, number: int, stack: ExitStack) -> None:
        self.ip = f"192.0.2.{number}"  # Reserved for examples, so it is nobody's.
        self.port = f"port{number}"
        pipe = subprocess.PIPE
        holder = subprocess.Popen(
            ["unshare", *KINDS, "sh", "-c", HOLD],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
            start_new_session=True,  # It outlasts Ctrl-C, so that the node can be emptied.
        )
        stack.enter_context(holder)
        stack.callback(holder.kill)
        assert holder.stdout and holder.stderr
        if holder.stdout.readline() != "ready\n":
            raise RuntimeError(holder.stderr.read().strip())
        self.pid = holder.pid
        stack.callback(self._kill_processes)
        self.enter = ["nsenter", f"--target={self.pid}", *KINDS, "--wd=."]

    def configure(self, *commands: str) -> None:
        """Runs commands of `ip`."""
        words = [*self.enter, "ip", "-batch", "-"]
        done = subprocess.run(words, input="\n".join(commands), capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(done.stderr.strip())

    def sent_bytes(self) -> int:
        statistics = Path(f"/proc/{self.pid}/root/sys/class/net/{INTERFACE}/statistics")
        return int((statistics / "tx_bytes").read_text())

    def processes(self) -> list[int]:
        """Those that were started through `enter`, and all their descendants."""
        own = os.readlink(f"/proc/{self.pid}/ns/net")
        found = []
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            with suppress(OSError):  # It has ended.
                if pid != self.pid and os.readlink(f"/proc/{pid}/ns/net") == own:
                    found.append(pid)
        return found

    def _kill_processes(self) -> None:
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


class Network:
    """Inside a `with` block it has `hosts`, and one more node for the `launcher`.

    A cut drops packets without a word, both ways, as a failed switch does.
    """

    def __init__(self, hosts: int) -> None:
        self._count = hosts
        self._cut_pairs: list[tuple[Node, Node]] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._switch = Node(0, stack)
            self._switch.configure("link add name switch up type bridge")
            nodes = [Node(number + 1, stack) for number in range(self._count + 1)]
            for node in nodes:
                self._plug_in(node)
            *self.hosts, self.launcher = nodes
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def cut(self, node: Node, other: Node | None = None) -> None:
        """Parts `node` from `other`, or else from all."""
        if other is None:
            self._switch.configure(f"link set dev {node.port} nomaster")
            return
        for source, target in ((node, other), (other, node)):
            source.configure(f"neighbor replace {target.ip} lladdr {NOBODY} dev {INTERFACE}")
            self._cut_pairs.append((source, target))

    def heal(self) -> None:
        """Undoes all cuts."""
        nodes = [*self.hosts, self.launcher]
        self._switch.configure(*(f"link set dev {node.port} master switch" for node in nodes))
        while self._cut_pairs:
            source, target = self._cut_pairs.pop()
            source.configure(f"neighbor flush to {target.ip} dev {INTERFACE} nud all")

    def _plug_in(self, node: Node) -> None:
        self._switch.configure(
            f"link add name {node.port} type veth peer name {INTERFACE} netns {node.pid}",
            f"link set dev {node.port} master switch up",
        )
        node.configure(f"address add {node.ip}/24 dev {INTERFACE}", f"link set dev {INTERFACE} up")

"""With no flag, gRPC's traffic between machines shows no secret."""

import re
import struct
import subprocess
from contextlib import ExitStack

from cluster_support import ClusterTest, skip_or_fail
from daemons import environment_with, write_cluster
from servers import Sshd
from support import TINY_GPT, command_line, read_tensors
from wire import Capture

TLS_HANDSHAKE = b"\x16\x03"


class EncryptionTest(ClusterTest):
    def setUp(self):
        super().setUp()
        self.network = self.start_network(2)

    def record(self, *flags):
        """Trains, and returns its messages and a capture on each machine."""
        words = ["train", TINY_GPT, "--data", self.book, "--stages", 2, "--steps", 40]
        command = command_line([*words, "--save", self.weights, *flags])
        nodes = [self.network.launcher, *self.network.hosts]
        with ExitStack() as stack:
            taps = [stack.enter_context(Capture(n.enter, self.logs / n.port)) for n in nodes]
            done = subprocess.run(
                [*nodes[0].enter, *command], capture_output=True, text=True, timeout=120
            )
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stderr, taps

    def secrets_in(self, streams):
        weights = max((values for _, _, values in read_tensors(self.weights).values()), key=len)
        secrets = {
            "token": b"Bearer ",
            "weights": struct.pack("<4f", *weights[:4]),
            "data": struct.pack("<5q", *b"quick"),
        }
        return {name for name, raw in secrets.items() if any(raw in each for each in streams)}

    def assert_only_ucx_is_in_the_clear(self, taps, addresses):
        ports = [int(address.rpartition(":")[2]) for address in addresses]
        streams = [stream for tap in taps for stream in tap.streams(ports)]
        self.assertGreater(sum(map(len, streams)), 2 * self.weights.stat().st_size)
        self.assertEqual({stream[:2] for stream in streams}, {TLS_HANDSHAKE})
        self.assertEqual(self.secrets_in(streams), set())
        everything = [stream for tap in taps for stream in tap.streams()]
        self.assertFalse(any(self.token.encode() in stream for stream in everything))
        self.assertGreater(sum(map(len, everything)) - sum(map(len, streams)), 200_000)

    def test_a_capture_shows_the_secrets_of_workers_that_never_leave_loopback(self):
        _, taps = self.record("--mesh", "2x1")
        self.assertEqual(self.secrets_in(taps[0].streams()), {"token", "weights", "data"})

    def test_daemons_that_have_only_a_token(self):
        daemons = [self.start_daemon(node=node) for node in self.network.hosts]
        _, taps = self.record("--cluster", self.cluster_file(daemons))
        self.assert_only_ucx_is_in_the_clear(taps, [daemon.address for daemon in daemons])

    def test_workers_of_ssh(self):
        if reason := Sshd.why_not():
            skip_or_fail(reason)
        servers = self.enterContext(ExitStack())
        hosts = [Sshd(servers, self.logs, n.ip, "MARK=1", n.enter) for n in self.network.hosts]
        cluster = write_cluster(self.logs / "cluster", [host.address for host in hosts])
        options = [f"--ssh-option={word}" for word in hosts[0].client_options]
        errors, taps = self.record("--cluster", cluster, "--ssh", *options)
        workers = re.findall(r"\(([\d.]+:\d+)\)", errors)
        self.assertEqual(len(workers), 2)
        self.assert_only_ucx_is_in_the_clear(taps, workers)

    def test_a_short_token_is_refused_beyond_loopback(self):
        words = ["worker", "--listen", "192.0.2.1:0"]
        self.assert_refused(words, "too short", "20", env=environment_with("x" * 19))

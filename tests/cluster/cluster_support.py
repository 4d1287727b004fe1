"""What the tests of clusters share. To run one file without ctest:

PIPESHARD=build/bin/pipeshard PYTHONPATH=tests/cli:tests/cluster python3 -m unittest test_NAME
"""

import os
import secrets
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from daemons import Daemon, environment_with, write_cluster
from network import Network, why_no_namespaces
from support import PROGRAM, ProgramTest


def skip_or_fail(reason):
    """For a test that cannot run here. Where all of them must run, that is a failure."""
    if os.environ.get("PIPESHARD_REQUIRE_CLUSTER_TESTS"):
        raise AssertionError(f"{reason}, and $PIPESHARD_REQUIRE_CLUSTER_TESTS is set")
    raise unittest.SkipTest(reason)


def require_namespaces():
    if reason := why_no_namespaces():
        skip_or_fail(reason)


class ClusterTest(ProgramTest):
    """Every program that a test starts finds `self.token` in $PIPESHARD_TOKEN."""

    def setUp(self):
        super().setUp()
        self.token = secrets.token_hex(16)
        self.enterContext(mock.patch.dict(os.environ, PIPESHARD_TOKEN=self.token))
        # Outside self.folder, which a refused command must leave as it was.
        self.logs = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def start_daemon(self, *flags, node=None, folder=None, token=True):
        """On loopback or on a node of a Network, until the test ends.

        `folder` is by default the test's. `token` may be another one, or None.
        """
        enter, ip = (node.enter, node.ip) if node else ([], "127.0.0.1")
        command = [*enter, PROGRAM, "worker", "--folder", folder or self.folder, *map(str, flags)]
        log = self.logs / f"daemon-{len(list(self.logs.iterdir()))}.log"
        environment = environment_with(self.token if token is True else token)
        return self.enterContext(Daemon(command, log, environment, f"{ip}:0"))

    def cluster_file(self, daemons, devices=1):
        addresses = [daemon.address for daemon in daemons]
        return write_cluster(self.folder / "hosts.cluster", addresses, devices)

    def start_network(self, hosts):
        require_namespaces()
        return self.enterContext(Network(hosts))

    def assert_same_losses(self, actual, expected):
        """Layouts differ in the order of their sums."""
        self.assertEqual(len(actual), len(expected))
        for step, (loss, wanted) in enumerate(zip(actual, expected, strict=True), 1):
            self.assertAlmostEqual(loss, wanted, delta=1e-4 * abs(wanted), msg=f"step {step}")

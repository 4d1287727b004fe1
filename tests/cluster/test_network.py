"""The network that the other tests cut: a cut that cut nothing would let them all pass."""

import subprocess
import sys

from cluster_support import ClusterTest

# Nothing listens, so a refusal is an answer.
KNOCK = """
import socket, sys
try:
    socket.create_connection((sys.argv[1], 9), timeout=float(sys.argv[2]))
except OSError as error:
    print(isinstance(error, ConnectionRefusedError))
"""


class NetworkTest(ClusterTest):
    def assert_reaches(self, source, target, expected):
        seconds = "30" if expected else "0.3"
        words = [*source.enter, sys.executable, "-S", "-c", KNOCK, target.ip, seconds]
        self.assertEqual(subprocess.check_output(words, text=True), f"{expected}\n")

    def test_cuts_part_only_the_nodes_that_they_name_until_they_heal(self):
        network = self.start_network(2)
        first, second = network.hosts
        for other in (second, None):
            network.cut(first, other)
            self.assert_reaches(second, first, False)
            self.assert_reaches(network.launcher, first, other is not None)
            self.assert_reaches(network.launcher, second, True)
            network.heal()
            self.assert_reaches(second, first, True)

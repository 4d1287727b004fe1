"""Daemons on hosts of their own, which share only a network."""

import json
import re
import shlex
import subprocess
from pathlib import Path

from cluster_support import ClusterTest
from daemons import environment_with, write_cluster
from support import PROGRAM, read_metrics, read_tensors, wait_until

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/cluster"
MODEL = "gpt:layers=4,hidden=16,heads=2,seq=8"
PATIENCE = 120


class NamespaceTest(ClusterTest):
    def start_on(self, node, *words, **options):
        command = [*node.enter, PROGRAM, *map(str, words)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(command, cwd=self.folder, text=True, **streams, **options)
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def call_on(self, node, *words, status=0):
        process = self.start_on(node, *words)
        output, errors = process.communicate(timeout=PATIENCE)
        self.assertEqual(process.returncode, status, errors)
        return output + errors

    def training(self, *words):
        words = ["--optimizer", "sgd", "--lr", 0.5, "--metrics", self.metrics, *words]
        return ["train", MODEL, "--data", self.book, *words]

    def result(self):
        return [step["loss"] for step in read_metrics(self.metrics)], read_tensors(self.weights)

    def test_four_daemons_train_a_sharded_pipeline_as_one_device_does(self):
        network = self.start_network(4)
        daemons = [self.start_daemon(node=node) for node in network.hosts]
        train = self.training("--steps", 4, "--save", self.weights)
        self.call(*train, "--mesh", "1x1")
        expected_losses, expected_weights = self.result()

        train += ["--cluster", self.cluster_file(daemons), "--stages", 2, "--microbatches", 2]
        for shard, transport in (("tensor", "auto"), ("zero3", "grpc")):
            self.weights.unlink()
            before = [node.sent_bytes() for node in network.hosts]
            self.call_on(network.launcher, *train, "--shard", shard, "--transport", transport)
            losses, weights = self.result()
            self.assert_same_losses(losses, expected_losses)
            self.assertEqual(weights.keys(), expected_weights.keys())
            for name, (_, _, values) in weights.items():
                pairs = zip(values, expected_weights[name][2], strict=True)
                self.assertLess(max(abs(a - b) for a, b in pairs), 1e-4, name)
            for node, sent in zip(network.hosts, before, strict=True):
                self.assertGreater(node.sent_bytes() - sent, 50_000)

    def test_a_launcher_that_is_cut_off_frees_the_daemons(self):
        network = self.start_network(2)
        daemons = [self.start_daemon(node=node) for node in network.hosts]
        train = self.training("--cluster", self.cluster_file(daemons), "--stages", 2)
        job = self.start_on(network.launcher, *train, "--steps", 10**8)
        wait_until(self.steps_taken, PATIENCE)
        network.cut(network.launcher)
        for daemon in daemons:
            daemon.wait_for("freed from")
        self.assertEqual(job.wait(PATIENCE), 1)
        self.call_on(network.hosts[0], *train, "--steps", 1)

    def test_tensors_take_the_interface_that_is_named(self):
        network = self.start_network(2)
        for number, node in enumerate(network.hosts):
            # It leads nowhere, and UCX would prefer it.
            node.configure(
                "link add name dead0 type veth peer name dead1",
                f"address add 198.51.100.{number + 1}/24 dev dead0",
                "link set dev dead0 up",
                "link set dev dead1 up",
            )
            choice = ["--listen", f"{node.ip}:7117"] if number else ["--interface", "eth0"]
            daemon = self.start_on(node, "worker", *choice)
            self.assertEqual(daemon.stdout.readline(), f"listening on {node.ip}:7117\n")
        cluster = write_cluster(self.folder / "hosts", [f"{n.ip}:7117" for n in network.hosts])
        self.call_on(network.launcher, *self.training("--cluster", cluster, "--stages", 2))
        error = self.call_on(network.launcher, "worker", "--interface", "ib0", status=2)
        self.assertIn(f"eth0 at {network.launcher.ip}", error)

    def test_an_address_on_loopback_among_others_is_refused(self):
        network = self.start_network(1)
        addresses = ["127.0.0.1:7117", f"{network.hosts[0].ip}:7117"]
        train = self.training("--cluster", write_cluster(self.folder / "hosts", addresses))
        self.assertIn("only one is on loopback", self.call_on(network.launcher, *train, status=2))

    def test_the_examples_command_lines_start_daemons(self):
        def find(name, pattern):
            return re.search(pattern, (EXAMPLES / name).read_text(), re.M)[1]

        commands = [
            shlex.split(find("pipeshard-worker.service", r"^ExecStart=\S+ (.*)")),
            json.loads(find("statefulset.yaml", r"args: (.*)")),
            [*json.loads(find("Containerfile", r"^CMD (.*)")), "--token-file", "/token"],
        ]
        (self.folder / "token").write_text(self.token + "\n")
        network = self.start_network(len(commands))
        for node, command in zip(network.hosts, commands, strict=True):
            words = ["token" if word.endswith("/token") else word for word in command]
            daemon = self.start_on(node, *words, env=environment_with(None))
            self.assertIn("listening on", daemon.stdout.readline())
        cluster = write_cluster(self.folder / "hosts", [f"{n.ip}:7117" for n in network.hosts])
        self.call_on(network.launcher, *self.training("--cluster", cluster, "--stages", 3))
        self.call("compile", MODEL, "--cluster", EXAMPLES / "kubernetes.cluster", "-o", "plan")

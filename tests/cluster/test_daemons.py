"""Jobs on running daemons: leases, the checks before loading, draining and `status`."""

import json
import os
import re
import signal
import socket
import time
from unittest import mock

from cluster_support import ClusterTest
from daemons import write_cluster
from support import TINY_GPT, wait_until

PATIENCE = 90
SGD = ["--optimizer", "sgd", "--lr", 0.5]


class DaemonTest(ClusterTest):
    def training(self, *words):
        return ["train", TINY_GPT, "--data", self.book, *SGD, *words]

    def on(self, cluster, *words):
        return self.training("--cluster", cluster, "--shard", "data", *words)

    def start_long_job(self, cluster, *words):
        job = self.start(*self.on(cluster, "--steps", 10**8, "--metrics", self.metrics, *words))
        wait_until(lambda: self.steps_taken() > 0 or job.poll() is not None, PATIENCE)
        if job.poll() is not None:
            self.fail(job.stderr.read())
        return job

    def hosts(self, cluster, status=0):
        done = self.call("status", "--cluster", cluster, "--json", status=status)
        return json.loads(done.stdout)["hosts"]

    def address_without_a_daemon(self):
        port = self.enterContext(socket.socket())
        port.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{port.getsockname()[1]}"


class JobTest(DaemonTest):
    def test_job_after_job_trains_as_one_device_does(self):
        daemons = [self.start_daemon(), self.start_daemon()]
        cluster = self.cluster_file(daemons, devices=2)
        expected = self.losses(*self.training("--mesh", "1x1", "--steps", 3))
        for transport in ("auto", "tcp", "grpc"):
            words = self.on(cluster, "--steps", 3, "--stages", 2, "--transport", transport)
            self.assert_same_losses(self.losses(*words), expected)
        self.assertEqual([host["jobs_served"] for host in self.hosts(cluster)], [3, 3])

        daemons[0].wait_for("freed from", times=3)
        lines = daemons[0].output().splitlines()[1:]
        self.assertEqual(len(lines), 7, lines)
        for line in lines:
            self.assertRegex(line, r"\A\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z \w")
        self.assertNotIn(self.token, daemons[0].output())

    def test_a_plan_runs_on_as_many_daemons_as_it_has_hosts(self):
        daemons = [self.start_daemon(), self.start_daemon()]
        self.call("compile", TINY_GPT, "--mesh", "2x1", "--stages", 2, "-o", "plan")
        run = ["run", "plan", "--data", self.book, "--steps", 1, "--cluster"]
        self.call(*run, self.cluster_file(daemons))
        self.assert_refused([*run, self.cluster_file(daemons[:1])], "2 hosts", "1 daemon")

    def test_a_second_job_is_told_who_holds_the_daemon(self):
        cluster = self.cluster_file([self.start_daemon()])
        first = self.start_long_job(cluster)
        error = self.call(*self.on(cluster, "--steps", 1), status=1).stderr
        self.assertRegex(error, rf"host 0 .* leased .*{socket.gethostname()}, process {first.pid}")
        steps = self.steps_taken()
        wait_until(lambda: self.steps_taken() > steps + 2, PATIENCE)

    def test_a_killed_launcher_frees_the_daemons(self):
        cluster = self.cluster_file([self.start_daemon(), self.start_daemon()])
        job = self.start_long_job(cluster)
        job.kill()
        job.wait()
        self.call(*self.on(cluster, "--steps", 1))

    def test_a_frozen_launcher_frees_the_daemons_and_is_rejected_when_it_wakes(self):
        daemons = [self.start_daemon(), self.start_daemon()]
        cluster = self.cluster_file(daemons)
        frozen = self.start_long_job(cluster)
        frozen.send_signal(signal.SIGSTOP)
        for daemon in daemons:
            daemon.wait_for("freed from")
        self.metrics = self.folder / "second.jsonl"
        second = self.start_long_job(cluster)
        frozen.send_signal(signal.SIGCONT)
        self.assertEqual(frozen.wait(PATIENCE), 1)
        steps = self.steps_taken()
        wait_until(lambda: self.steps_taken() > steps + 2, PATIENCE)
        self.assertIsNone(second.poll())


class CheckTest(DaemonTest):
    def test_every_mismatch_is_reported_at_once(self):
        addresses = [
            self.start_daemon().address,
            self.start_daemon("--cpu-devices", 1).address,
            self.address_without_a_daemon(),
            self.start_daemon(token="another").address,
        ]
        cluster = write_cluster(self.folder / "hosts", addresses, devices=2)
        lines = self.call(*self.on(cluster, "--steps", 1), status=1).stderr.splitlines()
        expected = ["needs 2 CPU devices, and it offers 1", "nothing listens", "--token-file"]
        self.assertEqual(len(lines), 4, lines)
        for host, words in enumerate(expected, 1):
            self.assertIn(f"host {host} ({addresses[host]})", lines[host])
            self.assertIn(words, lines[host])

    def test_missing_gpus_and_memory_are_refused(self):
        self.enterContext(mock.patch.dict(os.environ, PIPESHARD_CUDA_MODULE="/no/such/module"))
        cpus, gpus = self.start_daemon(), self.start_daemon()
        cluster = self.folder / "hosts"
        cluster.write_text(
            f'hosts {{ address: "{cpus.address}" devices: 1 }}'
            f'hosts {{ address: "{gpus.address}" devices: 1 kind: "cuda" memory_gib: 0 }}'
        )
        model = "gpt:layers=2,hidden=131072,heads=64,seq=8"
        words = ["train", model, "--data", self.book, "--cluster", cluster]
        words += ["--stages", 1, "--shard", "data"]
        self.assert_refused(words, "TiB of memory", "needs 1 GPU", "/no/such/module")

    def test_one_daemon_is_one_host(self):
        address = self.start_daemon().address
        for other, words in (
            (address, "both have the address"),
            (address.replace("127.0.0.1", "localhost"), "under another address"),
        ):
            cluster = write_cluster(self.folder / "hosts", [address, other])
            self.assert_refused(self.on(cluster), words)

    def test_a_bad_address_is_named(self):
        for address, words in (
            ("localhost", "has no port"),
            ("localhost:70000", "from 1 to 65535"),
            ("ada@localhost:1", "--ssh"),
            ("::1:7117", "brackets"),
            ("http://localhost:1", "HOST:PORT"),
        ):
            cluster = write_cluster(self.folder / "hosts", [address])
            self.assert_refused(self.on(cluster), address, words)
            self.assert_refused(["status", "--cluster", cluster], address, words)


class DrainTest(DaemonTest):
    def test_the_other_daemons_serve_the_next_job(self):
        daemons = [self.start_daemon(), self.start_daemon()]
        job = self.start_long_job(self.cluster_file(daemons))
        daemons[1].process.terminate()
        self.assertEqual(job.wait(PATIENCE), 1)
        self.assertEqual(daemons[1].process.wait(PATIENCE), 0)
        self.assertIn("stopping: the job has left", daemons[1].output())
        self.call(*self.on(self.cluster_file(daemons[:1]), "--steps", 1))

    def test_the_wait_for_a_job_is_bounded(self):
        for flags, signals, words in (
            (["--drain-timeout", 0.2], 1, "has not left in time"),
            ([], 2, "a second signal"),
        ):
            daemon = self.start_daemon(*flags)
            self.metrics.unlink(missing_ok=True)
            self.start_long_job(self.cluster_file([daemon])).send_signal(signal.SIGSTOP)
            daemon.process.terminate()
            daemon.wait_for("draining")
            if signals == 2:
                time.sleep(0.5)  # A signal right after the first is its echo.
                daemon.process.terminate()
            self.assertEqual(daemon.process.wait(PATIENCE), 0)
            self.assertIn(words, daemon.output())


class StatusTest(DaemonTest):
    def test_it_shows_the_job_and_its_open_series(self):
        busy, idle = (self.start_daemon("--cpu-devices", 3) for _ in range(2))
        job = self.start_long_job(self.cluster_file([busy]))
        cluster = write_cluster(self.folder / "both", [busy.address, idle.address])
        first, second = self.hosts(cluster)
        self.assertEqual((first["state"], second["state"], second["job"]), ("busy", "idle", None))
        self.assertEqual((second["address"], second["cpu_devices"]), (idle.address, 3))
        self.assertGreater(second["free_bytes"], 0)
        self.assertIn(f"process {job.pid}", first["job"]["launcher"])
        self.assertGreater(first["job"]["runs"], 1)

        def json_has_a_step():
            series = self.hosts(cluster)[0]["job"]["open_series"]
            return any(re.fullmatch(r"step \d+", each["name"]) for each in series)

        def text_has_a_step():
            text = self.call("status", "--cluster", cluster).stdout
            self.assertIn(f"Host 1 at {idle.address}: idle", text)
            return re.search(r"Series +step \d+: RunProgram, open for ", text)

        wait_until(json_has_a_step, PATIENCE)  # Between two steps, none is open.
        wait_until(text_has_a_step, PATIENCE)

    def test_hosts_that_are_gone_or_silent_hold_up_no_other(self):
        frozen = self.start_daemon()
        frozen.process.send_signal(signal.SIGSTOP)
        addresses = [frozen.address, self.address_without_a_daemon()]
        addresses += [self.start_daemon(token="another").address, self.start_daemon().address]
        hosts = self.hosts(write_cluster(self.folder / "hosts", addresses), status=1)
        states = [host["state"] for host in hosts]
        self.assertEqual(states, ["unreachable", "unreachable", "refused", "idle"])
        self.assertIn("token", hosts[2]["error"])

    def test_a_daemon_counts_only_the_cores_that_it_may_use(self):
        cores = os.sched_getaffinity(0)
        self.addCleanup(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, [min(cores)])
        daemon = self.start_daemon()
        os.sched_setaffinity(0, cores)
        self.assertEqual(self.hosts(self.cluster_file([daemon]))[0]["cores"], 1)

    def test_a_file_without_addresses_is_refused(self):
        (self.folder / "hosts").write_text("hosts { devices: 1 }")
        self.assert_refused(["status", "--cluster", "hosts"], "no address")

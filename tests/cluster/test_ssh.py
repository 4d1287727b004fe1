"""Jobs that start their workers through a real sshd."""

import os
import signal
import subprocess
from pathlib import Path
from unittest import mock

from cluster_support import require_namespaces, skip_or_fail
from daemons import write_cluster
from network import Network
from servers import Sshd, free_ports
from started_jobs import StartedJobTest, variables_of, words_of
from support import PROGRAM, TINY_GPT, TWO_WORKERS, live_processes, read_tensors


class SshCase(StartedJobTest):
    def setUp(self):
        if reason := Sshd.why_not():
            skip_or_fail(reason)
        super().setUp()

    def start_hosts(self, places=(("127.0.0.1", ()), ("127.0.0.2", ()))):
        self.hosts = [Sshd(self.servers, self.private, ip, self.mark, e) for ip, e in places]
        self.cluster = self.folder / "hosts.cluster"
        write_cluster(self.cluster, [f"root@{self.hosts[0].address}", self.hosts[1].address])
        options = [f"--ssh-option={word}" for word in self.hosts[0].client_options]
        self.ssh = ["--cluster", self.cluster, "--ssh", *options]
        self.pipeline = [*self.ssh, "--shard", "data"]

    def worker_on(self, host):
        listen = f"--listen={self.hosts[host].ip}:0"
        (pid,) = [pid for pid in self.workers() if listen in words_of(pid, "cmdline")]
        return pid


class SshTest(SshCase):
    def setUp(self):
        super().setUp()
        self.start_hosts()

    def test_a_pipeline_trains_as_one_device_and_leaves_nothing(self):
        self.losses("train", *self.model, *self.ssh, "--stages", 2, "--steps", 5)
        self.assertEqual(self.workers(), [])
        self.assertEqual([h.log.read_text().count("Accepted") for h in self.hosts], [1, 1])
        self.assert_nothing_is_left()
        self.assertEqual(self.steps_taken(), 5)
        self.assert_trained_as_one_device()

    def test_run_and_infer(self):
        self.call("compile", TINY_GPT, *self.optimizer, *TWO_WORKERS, "-o", "plan")
        self.losses("run", "plan", *self.data, *self.ssh, "--steps", 3)
        self.assert_trained_as_one_device()
        infer = ["infer", TINY_GPT, "--data", self.book]
        self.call(*infer, *self.ssh, "--stages", 2, "--save", "far")
        self.call(*infer, *TWO_WORKERS, "--save", "near")
        self.assertEqual(read_tensors(self.folder / "far"), read_tensors(self.folder / "near"))
        self.assertEqual([h.log.read_text().count("Accepted") for h in self.hosts], [2, 2])

    def test_each_worker_has_its_own_key_which_is_on_no_command_line_and_in_no_log(self):
        self.train(*self.pipeline)
        secrets = [variables_of(pid)["PIPESHARD_JOB_SECRETS"] for pid in self.workers()]
        keys = {secret.partition("PRIVATE KEY-----")[2].split("\\n")[2] for secret in secrets}
        self.assertEqual(len(keys), 2)
        texts = [" ".join(words_of(pid, "cmdline")) for pid in self.processes()]
        for text in [*texts, *(log.read_text() for log in self.private.glob("*.log"))]:
            self.assertFalse(any(key in text for key in keys))

    def test_paths_stay_plain_words(self):
        odd = "-a b'c\"d $(touch made) `touch made`;\\!\t\n*"
        program = self.folder / odd
        program.symlink_to(PROGRAM)
        saved = self.folder / f"{odd}.saved"
        flags = ["--remote-program", program, "--checkpoint", saved]
        self.train(*self.pipeline, *flags)
        self.assertIn(f"--folder={saved.resolve()}", words_of(self.worker_on(0), "cmdline"))
        self.assertFalse((Path.home() / "made").exists() or (self.folder / "made").exists())

    def test_a_login_script_may_talk(self):
        program = self.folder / "greeting"
        program.write_text(f"#!/bin/sh\nprintf 'Hello,\\nand welcome'\nexec '{PROGRAM}' \"$@\"\n")
        program.chmod(0o755)
        done = self.call("train", *self.model, *self.ssh, "--remote-program", program, "--steps", 1)
        self.assertIn(f"{self.hosts[1].address}: and welcome\n", done.stderr)

    def test_an_address_that_is_no_name_is_refused_before_ssh_runs(self):
        for address in ("-oProxyCommand=true", "a;b", "$(true)", "-l@localhost", "localhost:0"):
            write_cluster(self.cluster, [self.hosts[0].address, address])
            self.assert_refused(["train", *self.model, *self.ssh], address)
        self.assertNotIn("Accepted", self.hosts[0].log.read_text())

    def test_flags_that_do_not_fit_are_refused(self):
        train = ["train", *self.model]
        self.assert_refused([*train, *self.ssh, "--ssh-option=localhost"], "not an option of ssh")
        self.assert_refused([*train, "--ssh"], "--ssh needs --cluster")
        self.assert_refused([*train, "--interface", "lo"], "--interface needs")
        self.call("compile", TINY_GPT, "--mesh", "3x1", "-o", "plan")
        self.assert_refused(["run", "plan", "--data", self.book, *self.ssh], "3 hosts", "has 2")

    def test_every_failure_is_reported_in_the_words_of_ssh(self):
        closed = f"127.0.0.1:{free_ports(1)[0]}"
        addresses = [self.hosts[0].address, closed, f"nobody-here@{self.hosts[1].address}"]
        write_cluster(self.cluster, addresses)
        job = self.launch("train", *self.model, *self.ssh)
        self.assert_ends(job, 1, f"host 1 ({closed})", "Connection refused", "Permission denied")

    def test_a_host_that_stays_silent_is_named(self):
        program = self.folder / "silent"
        program.write_text("#!/bin/sh\nexec cat >/dev/null\n")
        program.chmod(0o755)
        flags = ["--remote-program", program, "--timeout", 3]
        job = self.launch("train", *self.model, *self.ssh, *flags)
        self.assert_ends(job, 1, f"({self.hosts[1].address}) did not start", "within 3")

    def test_a_missing_program_is_named(self):
        job = self.launch("train", *self.model, *self.ssh, "--remote-program", "/no/pipeshard")
        self.assert_ends(job, 1, "status 127", "/no/pipeshard")

    def test_the_interface_chooses_the_address(self):
        done = self.call("train", *self.model, *self.pipeline, "--interface", "lo", "--steps", 1)
        self.assertIn(f"{self.hosts[1].address} (127.0.0.1:", done.stderr)
        job = self.launch("train", *self.model, *self.ssh, "--interface", "absent0")
        self.assert_ends(job, 1, "absent0")

    def test_tls_passes_through(self):
        key, certificate = self.folder / "key.pem", self.folder / "certificate.pem"
        subprocess.run(
            ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
            + ["-nodes", "-subj", "/CN=test", "-keyout", key, "-out", certificate]
            + ["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.2"],
            check=True,
            capture_output=True,
        )
        by_name = self.hosts[0].address.replace("127.0.0.1", "localhost")
        write_cluster(self.cluster, [by_name, self.hosts[1].address])
        tls = ["--tls-ca", certificate.name, "--tls-cert", certificate.name, "--tls-key", key.name]
        self.train(*self.pipeline, *tls)
        self.assertIn(f"--tls-key={key.resolve()}", words_of(self.worker_on(0), "cmdline"))


class SshFailureTest(SshCase):
    def setUp(self):
        super().setUp()
        self.start_hosts()
        self.restarts = ["--checkpoint", self.saved, "--checkpoint-every", 3, "--max-restarts", 1]

    def test_a_killed_launcher_leaves_not_even_a_frozen_worker(self):
        job = self.train(*self.pipeline)
        os.kill(self.worker_on(1), signal.SIGSTOP)
        job.kill()
        self.assert_ends(job, -signal.SIGKILL)

    def test_a_killed_worker_is_named(self):
        job = self.train(*self.pipeline)
        os.kill(self.worker_on(1), signal.SIGKILL)
        self.assert_ends(job, 1, "the worker of host 1 ")

    def test_a_killed_worker_is_started_again(self):
        job = self.train(*self.pipeline, *self.restarts)
        old = self.workers()
        os.kill(self.worker_on(1), signal.SIGKILL)
        self.wait_for_new_workers(job, old, 2)
        job.terminate()
        self.assert_ends(job, -signal.SIGTERM)
        self.assert_trained_as_one_device()

    def test_a_host_out_of_reach_is_forgotten(self):
        job = self.train(*self.pipeline, *self.restarts)
        old = self.workers()
        self.hosts[0].kill()
        os.kill(self.worker_on(0), signal.SIGKILL)
        self.wait_for_new_workers(job, old, 1)
        self.assertEqual(self.workers(), [self.worker_on(1)])
        job.terminate()
        self.assert_ends(job, -signal.SIGTERM, "Connection refused")
        self.assert_trained_as_one_device()

    def test_a_host_that_shuts_down_is_left_after_a_save(self):
        job = self.train(*self.pipeline, "--checkpoint", self.saved, "--max-restarts", 1)
        old = self.workers()
        os.kill(live_processes()[self.worker_on(1)], signal.SIGTERM)
        self.wait_for_new_workers(job, old, 1)
        self.assertEqual(self.workers(), [self.worker_on(0)])
        self.assertIn("going on from the checkpoint", self.log.read_text())


class SshNetworkTest(SshCase):
    def test_workers_end_when_the_launcher_is_cut_off(self):
        require_namespaces()
        with mock.patch.dict(os.environ, PIPESHARD_TEST_MARK="no part of the job"):
            network = self.servers.enter_context(Network(2))
        self.start_hosts([(node.ip, node.enter) for node in network.hosts])
        job = self.train(*self.pipeline, enter=network.launcher.enter)
        self.assertEqual(len(self.workers()), 2)
        network.cut(network.launcher)
        self.assert_ends(job, 1)

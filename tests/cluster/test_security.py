"""Tokens and mutual TLS, and where secrets may not appear."""

import os
import re
import shutil
import socket
import ssl
import struct
import subprocess
from contextlib import suppress
from pathlib import Path
from unittest import mock

from cluster_support import ClusterTest, skip_or_fail
from daemons import environment_with, write_cluster
from support import (
    PROGRAM,
    TINY_GPT,
    TWO_WORKERS,
    command_line,
    live_processes,
    read_tensors,
    wait_until,
)
from wire import Authority, Relay, openssl

FOREVER = 10**9
TLS_HANDSHAKE = b"\x16\x03"


class SecurityTest(ClusterTest):
    def train(self, daemons, *flags, steps=3):
        cluster = write_cluster(self.logs / "cluster", [daemon.address for daemon in daemons])
        layout = ["--cluster", cluster, "--stages", len(daemons), "--microbatches", 2]
        return ["train", TINY_GPT, "--data", self.book, *layout, "--steps", steps, *flags]

    def assert_turned_away(self, words, *parts, **options):
        job = self.start(*words, "--metrics", self.metrics, **options)
        errors = job.communicate(timeout=120)[1]
        self.assertIn(job.returncode, (1, 2), errors)
        for part in parts:
            self.assertIn(part, errors)
        self.assertEqual(self.steps_taken(), 0)
        return errors

    def start_training(self, words):
        self.metrics.unlink(missing_ok=True)
        job = self.start(*words, "--metrics", self.metrics)
        wait_until(lambda: job.poll() is not None or self.steps_taken() > 2, 120)
        self.assertIsNone(job.poll(), job.returncode and job.stderr.read())
        return job


class TokenTest(SecurityTest):
    def test_an_address_beyond_loopback_needs_a_secret(self):
        for address in ("0.0.0.0:0", "[::]:0", "192.0.2.1:0"):
            words = ["worker", "--listen", address]
            self.assert_refused(words, "token or mutual TLS", env=environment_with(None))

    def test_a_worker_listens_on_loopback_unless_it_is_told_otherwise(self):
        node = self.start_network(1).hosts[0]
        words = [*node.enter, PROGRAM, "worker"]
        options = {"env": environment_with(None), "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(words, stderr=subprocess.DEVNULL, **options) as worker:
            line = worker.stdout.readline()
            worker.kill()
        self.assertRegex(line, r"^listening on 127\.0\.0\.1:\d+$")

    def test_a_launcher_needs_the_token(self):
        daemon = self.start_daemon()
        for token in (None, "another-token"):
            environment = environment_with(token)
            errors = self.assert_turned_away(self.train([daemon]), "token", env=environment)
            self.assertNotIn("another-token", errors + daemon.output())
        self.call(*self.train([daemon]))

    def test_workers_need_each_others_token(self):
        daemons = [self.start_daemon(), self.start_daemon(token=None)]
        self.assert_turned_away(self.train(daemons, "--transport", "grpc"), "token")

    def test_a_token_file_works_as_editors_save_it_and_goes_before_the_variable(self):
        file = self.logs / "token"
        file.write_bytes(b"\xef\xbb\xbfin-a-file\r\n")
        daemon = self.start_daemon("--token-file", file)
        self.call(*self.train([daemon]), env=environment_with("in-a-file"))
        self.call(*self.train([daemon], "--token-file", file))
        self.assert_turned_away(self.train([daemon]), "token")

    def test_a_bad_token_file_is_named_and_never_quoted(self):
        file = self.logs / "token"
        words = ["worker", "--listen", "127.0.0.1:0", "--token-file", file]
        self.assert_refused(words, f"cannot open {file}")
        for text, cause in [("\n", "holds no token"), ("hush\nhush", "line breaks")]:
            file.write_text(text)
            self.assert_refused(words, str(file), cause)
            self.assertNotIn("hush", self.call(*words, status=2).stderr)

    def test_the_token_of_local_workers_is_in_no_command_line(self):
        job = self.start_training(
            ["train", TINY_GPT, "--data", self.book, *TWO_WORKERS, "--steps", FOREVER]
        )
        workers = [pid for pid, parent in live_processes().items() if parent == job.pid]
        self.assertEqual(len(workers), 2)
        for pid in workers:
            variables = Path(f"/proc/{pid}/environ").read_bytes()
            token = re.search(rb"(?:^|\0)PIPESHARD_TOKEN=([^\0]{32,})", variables)[1]
            self.assertNotIn(token, Path(f"/proc/{pid}/cmdline").read_bytes())


class TlsTest(SecurityTest):
    def setUp(self):
        super().setUp()
        if not shutil.which("openssl"):
            skip_or_fail("it needs the program openssl")
        self.authority = Authority(self.logs)
        self.worker_tls = self.authority.flags("worker")
        self.launcher_tls = self.authority.flags("launcher", "192.0.2.9")

    def start_pair(self, *flags, **options):
        return [self.start_daemon(*flags, **options) for _ in range(2)]

    def record(self, daemons, *flags):
        """Trains through relays. Returns the losses, and the bytes that passed."""
        relays = [self.enterContext(Relay(daemon.address)) for daemon in daemons]
        losses = self.losses(*self.train(relays, "--save", self.weights, *flags, steps=40))
        return losses, [bytes(stream) for relay in relays for stream in relay.streams if stream]

    def secrets_in(self, streams):
        weights = max((values for _, _, values in read_tensors(self.weights).values()), key=len)
        secrets = {
            "token": self.token.encode(),
            "weights": struct.pack("<4f", *weights[:4]),
            "data": struct.pack("<5q", *b"quick"),
        }
        return {name for name, raw in secrets.items() if any(raw in each for each in streams)}

    def test_nothing_shows_on_the_wire_and_no_tensor_goes_around_it(self):
        with mock.patch.dict(os.environ, environment_with(None), clear=True):
            plain = self.start_pair(token=None)
            expected, with_ucx = self.record(plain)
            self.assertEqual(self.secrets_in(with_ucx), {"weights", "data"})
            _, with_tensors = self.record(plain, "--transport", "grpc")
        tensor_bytes = sum(map(len, with_tensors)) - sum(map(len, with_ucx))
        self.assertGreater(tensor_bytes, 100_000)

        losses, streams = self.record(self.start_pair(*self.worker_tls), *self.launcher_tls)
        self.assertEqual(losses, expected)
        self.assertEqual(self.secrets_in(streams), set())
        self.assertEqual({stream[:2] for stream in streams}, {TLS_HANDSHAKE})
        self.assertGreater(sum(map(len, streams)), sum(map(len, with_tensors)) - tensor_bytes / 4)

    def test_workers_share_no_memory(self):
        def shares_memory(daemons, *flags):
            job = self.start_training(self.train(daemons, *flags, steps=FOREVER))
            maps = Path(f"/proc/{daemons[0].process.pid}/maps").read_text()
            job.kill()
            return "/SYSV" in maps or "/dev/shm" in maps

        self.assertTrue(shares_memory(self.start_pair()))
        self.assertFalse(shares_memory(self.start_pair(*self.worker_tls), *self.launcher_tls))

    def test_a_transport_without_encryption_is_refused(self):
        words = self.train(self.start_pair(*self.worker_tls), *self.launcher_tls)
        self.assert_turned_away([*words, "--transport", "tcp"], "not encrypted")

    def test_certificates_suffice_between_machines(self):
        network = self.start_network(2)
        daemons = [
            self.start_daemon(*self.authority.flags(node.port, node.ip), node=node, token=None)
            for node in network.hosts
        ]
        words = command_line(self.train(daemons, *self.launcher_tls, "--metrics", self.metrics))
        options = {"env": environment_with(None), "capture_output": True, "timeout": 120}
        done = subprocess.run([*network.launcher.enter, *words], check=False, **options)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertEqual(self.steps_taken(), 3)

    def test_local_workers_use_the_launchers_files(self):
        train = ["train", TINY_GPT, "--data", self.book, *TWO_WORKERS, "--steps", 3]
        self.assert_turned_away([*train, *self.worker_tls, "--transport", "tcp"], "not encrypted")
        self.assertEqual(self.losses(*train, *self.worker_tls), self.losses(*train))

    def test_each_side_checks_the_other(self):
        daemon = self.start_daemon(*self.worker_tls)
        stranger = Authority(self.logs, "other").flags("stranger")
        unknown_client = self.launcher_tls[:2] + stranger[2:]
        unknown_server = stranger[:2] + self.launcher_tls[2:]
        for flags in ([], unknown_client, unknown_server):
            self.assert_turned_away(self.train([daemon], *flags), daemon.address)
        good = self.train([daemon], *self.launcher_tls)
        self.assert_turned_away(good, "token", env=environment_with(None))
        for other in (self.start_daemon(*self.launcher_tls), self.start_daemon()):
            self.assert_turned_away(self.train([other], *self.launcher_tls), other.address)
        self.call(*self.train([daemon], *self.launcher_tls))

    def test_a_client_without_a_certificate_gets_no_answer(self):
        host, _, port = self.start_daemon(*self.worker_tls).address.rpartition(":")

        def first_bytes(*own):
            context = ssl.create_default_context(cafile=self.authority.certificate)
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            context.set_alpn_protocols(["h2"])
            if own:
                context.load_cert_chain(*own)
            with suppress(ssl.SSLError, ConnectionError):
                plain = socket.create_connection((host, port), timeout=60)
                with context.wrap_socket(plain, server_hostname=host) as connection:
                    return connection.recv(9)
            return b""

        self.assertNotEqual(first_bytes(self.launcher_tls[3], self.launcher_tls[5]), b"")
        self.assertEqual(first_bytes(), b"")

    def test_files_work_as_windows_saves_them(self):
        for path in {*self.worker_tls[1::2], *self.launcher_tls[1::2]}:
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
        self.call(*self.train([self.start_daemon(*self.worker_tls)], *self.launcher_tls))

    def test_unusable_files_are_named(self):
        _, authority, _, certificate, _, key = self.worker_tls
        locked = self.logs / "locked.key"
        openssl("pkey", "-in", key, "-aes128", "-passout", "pass:test", "-out", locked)
        for flags, cause in [
            (self.worker_tls[:4], "all three"),
            ([*self.worker_tls[:5], self.launcher_tls[5]], f"is not the key of {certificate}"),
            ([*self.worker_tls[:5], locked], "locked.key needs a passphrase"),
            ([*self.worker_tls[:5], authority], f"{authority} holds no private key"),
            (["--tls-ca", key, *self.worker_tls[2:]], f"{key} holds no certificate"),
            (self.authority.flags("old", days=0), "old.pem has expired"),
        ]:
            with self.subTest(cause):
                self.assert_refused(["worker", "--listen", "127.0.0.1:0", *flags], cause)

    def test_no_secret_is_in_any_output(self):
        daemons = self.start_pair(*self.worker_tls)
        outputs = ["--checkpoint", "saved", "--metrics", self.metrics, "--trace", "trace.json"]
        cluster = ["--cluster", self.cluster_file(daemons)]
        runs = [
            self.call(*self.train(daemons, *self.launcher_tls, *outputs, "--save", self.weights)),
            self.call("compile", TINY_GPT, *cluster, "-o", "plan"),
            self.call("explain", "plan", "--json"),
            self.call("status", *cluster, *self.launcher_tls, "--json"),
            self.call("train", "--help"),
            self.call("worker", "--help"),
        ]
        texts = [run.stdout + run.stderr for run in runs] + [each.output() for each in daemons]
        written = b"".join([*self.files().values(), *map(str.encode, texts)])
        self.assertNotIn(self.token.encode(), written)
        for flags in (self.worker_tls, self.launcher_tls):
            self.assertNotIn(flags[5].read_bytes().splitlines()[2], written)
